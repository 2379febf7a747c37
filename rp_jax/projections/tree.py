"""Projecting a pytree of per-example arrays as if it were one long row."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rp_jax.core import hashing
from rp_jax.core.errors import InputError
from rp_jax.projections.base import accumulate, dtypes
from rp_jax.projections.schemes import Scheme, sparse_jl


@functools.partial(jax.jit, static_argnames=("k", "scheme"))
def project_tree(key: Array, tree: Any, k: int, *, scheme: Scheme = sparse_jl) -> Array:
    """Projects a pytree of `[n, ...]` leaves, such as per-example gradients, to `[n, k]`.

    Each leaf has its own independent matrix, chosen by its place among the leaves, and the results
    are summed. That is one projection of the concatenated leaves, without concatenating them.
    """
    leaves = jax.tree.leaves(tree)
    lengths = {leaf.shape[:1] for leaf in leaves}
    if len(lengths) != 1 or () in lengths:
        shapes = [leaf.shape for leaf in leaves]
        raise InputError(f"every leaf needs the same leading axis of examples, got shapes {shapes}")
    working, result = dtypes(functools.reduce(jnp.promote_types, [x.dtype for x in leaves]))
    seed, n = hashing.seed_from(key), len(leaves[0])
    out = jnp.zeros((n, k), working)
    for index, leaf in enumerate(leaves):
        if d := math.prod(leaf.shape[1:]):
            leaf_key = jax.random.wrap_key_data(hashing.fold_in(seed, index), impl="threefry2x32")
            out = accumulate(scheme(leaf_key, d, k), leaf.reshape(n, d), out)
    return out.astype(result)
