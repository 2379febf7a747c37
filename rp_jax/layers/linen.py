"""What the layers must know when `flax.nnx.bridge.to_linen` builds them."""

from flax import errors, linen, nnx

from rp_jax.core.errors import InputError


class _Probe(linen.Module):
    """Linen makes the module that is running the parent of any new one."""


def _wrapper() -> nnx.bridge.ToLinen | None:
    try:
        parent = _Probe().parent
    except errors.AssignSubModuleError:  # Some other Linen method is running, not the bridge's.
        return None
    return parent if isinstance(parent, nnx.bridge.ToLinen) else None


def is_built_by_linen() -> bool:
    return _wrapper() is not None


def check_projection_was_passed() -> None:
    """Refuses an `apply` without the projection, for which the bridge would draw a new one."""
    wrapper = _wrapper()
    if wrapper is not None and not wrapper.is_initializing() and "Fixed" not in wrapper.variables:
        raise InputError('pass the "Fixed" collection to apply; it holds the projection')
