"""A pytree as named arrays, the form in which checkpoints and model files store it."""

from typing import Any

import jax
import numpy as np

from rp_jax.core.errors import InputError

_INTO_VARIABLE = tuple(map(jax.tree_util.GetAttrKey, ("value", "raw_value")))
_OTHER_NETWORK = "the stored weights are of another network"


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _key_impl(key: Any) -> Any:
    """`jax.random.key_impl`, also for a key that is only a shape and a type."""
    found = []
    jax.eval_shape(lambda traced: found.append(jax.random.key_impl(traced)), key)
    return found[0]


def _leaves_by_name(tree: Any, prefix: str) -> dict[str, Any]:
    """The step from a variable to its value is left out, since Flax's versions name it apart."""

    def name(path: Any) -> str:
        steps = [jax.tree_util.keystr((s,), simple=True) for s in path if s not in _INTO_VARIABLE]
        return prefix + "/".join(step.lstrip(".") for step in steps)

    return {name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def arrays_by_path(tree: Any, prefix: str = "") -> dict[str, Any]:
    """The arrays of a pytree, such as `nnx.state(model)`, by names like `layers/0/kernel`.

    Each name starts with `prefix`. A PRNG key gives its data.
    """
    leaves = _leaves_by_name(tree, prefix)
    return {name: jax.random.key_data(x) if _is_key(x) else x for name, x in leaves.items()}


def restore_tree(template: Any, arrays: Any, prefix: str = "") -> Any:
    """The inverse of `arrays_by_path`, for a pytree like `template`, which may be abstract."""
    expected = _leaves_by_name(template, prefix)

    def restore(name: str) -> jax.Array:
        array, like = np.array(arrays[name]), expected[name]
        if _is_key(like):
            return jax.random.wrap_key_data(jax.device_put(array), impl=_key_impl(like))
        if (array.shape, array.dtype) != (like.shape, like.dtype):
            raise InputError(f"{_OTHER_NETWORK}: {name} is {array.dtype}{list(array.shape)}")
        return jax.device_put(array)

    differing = set(expected) ^ {name for name in arrays if name.startswith(prefix)}
    if differing:
        raise InputError(f"{_OTHER_NETWORK}: only one of the two has {min(differing)}")
    return jax.tree.unflatten(jax.tree.structure(template), [restore(name) for name in expected])
