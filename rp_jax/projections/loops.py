"""What lets one JAX program run in blocks, on any mesh and for a batch of unknown size."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

_TYPICAL_BATCH = 128


def fold[T](step: Callable[[T, Any], T], init: T, xs: Any, *, unroll: bool = False) -> T:
    """Folds `step(carry, x)` over the first axis of the pytree `xs`."""
    if jax.sharding.get_abstract_mesh().manual_axes:
        # In `shard_map`, a loop's carry must vary between devices from the start, and zeros do
        # not. After one step outside the loop it varies as the input does.
        init = step(init, jax.tree.map(lambda x: x[0], xs))
        xs = jax.tree.map(lambda x: x[1:], xs)
    return lax.scan(lambda carry, x: (step(carry, x), None), init, xs, unroll=unroll)[0]


def fold_blocks[T](step: Callable[[T, Any, int], T], init: T, n: int, block: int) -> T:
    """Folds `step(carry, start, size)` over `range(n)` in blocks.

    The backward pass recomputes each block. Stored, they would add up to the dense matrix.
    """
    block = max(block, 1)
    whole, rest = divmod(n, block)
    step = jax.checkpoint(step, static_argnums=2, prevent_cse=False)
    if whole:
        starts = block * jnp.arange(whole, dtype=jnp.int32)
        init = fold(lambda carry, start: step(carry, start, block), init, starts)
    return step(init, whole * block, rest) if rest else init


def planning_size(n: Any) -> int:
    """The batch size to choose a method for: `n`, unless `jax.export` has left it symbolic."""
    return _TYPICAL_BATCH if jax.export.is_symbolic_dim(n) else n


def split_of(x: Array) -> tuple[Any, ...]:
    """For each axis of `x`, the axes of an explicit mesh that it is split over, or None."""
    spec = tuple(jax.typeof(x).sharding.spec)
    return spec + (None,) * (x.ndim - len(spec))


def on_any_mesh(function: Callable[..., Array], *args: Any, split: tuple[Any, ...]) -> Array:
    """Calls `function`. On an explicit mesh, its result is split as `split` says.

    There JAX demands a sharding for every gather, scatter and loop, so those are left to XLA.
    """
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*args)
    sharding = jax.NamedSharding(mesh, jax.P(*split))
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=sharding)(*args)


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` at full precision, which is not the default on GPUs and TPUs."""
    return jnp.matmul(a, b.astype(a.dtype), precision=lax.Precision.HIGHEST)
