"""Projecting a pytree of per-example arrays as if it were one long row."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rp_jax.core import hashing
from rp_jax.core.dtypes import result_dtype, to_jax, working_dtype
from rp_jax.core.errors import InputError
from rp_jax.core.forks import check_not_forked
from rp_jax.projections.base import accumulate
from rp_jax.projections.loops import on_any_mesh, split_of
from rp_jax.projections.schemes import Scheme, resolve_scheme, sparse_jl


def project_tree(key: Array, tree: Any, k: int, *, scheme: Scheme | str = sparse_jl) -> Array:
    """Projects a pytree of `[n, ...]` leaves, such as per-example gradients, to `[n, k]`.

    Each leaf has its own independent matrix, chosen by its place among the leaves, and the results
    are summed. That is one projection of the concatenated leaves, without concatenating them.
    A float0 leaf, which is JAX's gradient for an integer parameter, counts as zero.
    """
    check_not_forked()
    leaves = jax.tree.leaves(tree)
    shapes = [np.shape(leaf) for leaf in leaves]
    if len({shape[:1] for shape in shapes}) != 1 or () in shapes:
        raise InputError(f"every leaf needs the same leading axis of examples, got shapes {shapes}")
    by_place = {i: to_jax(x) for i, x in enumerate(leaves) if x.dtype != jax.dtypes.float0}
    if not by_place:
        return jnp.zeros((shapes[0][0], k), jnp.float32)
    return _project_leaves(key, by_place, k, resolve_scheme(scheme))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _project_leaves(key: Array, leaves: dict[int, Array], k: int, scheme: Scheme) -> Array:
    dtype = functools.reduce(jnp.promote_types, [result_dtype(x.dtype) for x in leaves.values()])
    first = next(iter(leaves.values()))
    n = first.shape[0]

    def total(seed: Array, leaves: dict[int, Array]) -> Array:
        out = jnp.zeros((n, k), working_dtype(dtype))
        for place, leaf in leaves.items():
            if d := math.prod(leaf.shape[1:]):
                own = jax.random.wrap_key_data(hashing.fold_in(seed, place), impl="threefry2x32")
                out = accumulate(scheme(own, d, k), leaf.reshape(n, d), out)
        return out.astype(dtype)

    return on_any_mesh(total, hashing.seed_from(key), leaves, split=split_of(first)[:1])
