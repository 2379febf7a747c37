"""A network in a model file: its architecture in the header, and its checked arrays."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from rp_jax.core.errors import InputError
from rp_jax.models.architectures import ARCHITECTURES, Architecture
from rp_jax.pipeline.config import code_name
from rp_jax.pipeline.fields import FIELDS
from rp_jax.training.named_arrays import arrays_by_path, restore_tree

Header = dict[str, Any]


class UnusableModelError(InputError):
    """The file is whole, but cannot be used as it was asked for."""


def narrowed(array: np.ndarray) -> np.ndarray:
    """The array at half the size, if that loses nothing."""
    half = {"float32": np.float16, "int64": np.uint32}.get(array.dtype.name, array.dtype)
    with np.errstate(over="ignore"):
        narrow = array.astype(half)
    return narrow if np.array_equal(narrow, array) else array


class StoredArrays:
    """The stored arrays, each checked against what the header implies."""

    def __init__(self, stored: Mapping[str, np.ndarray]) -> None:
        self._stored = stored

    def get(self, name: str, dtype: Any, *shapes: tuple[int, ...]) -> np.ndarray:
        """With no `shapes`, it may be a vector of any length."""
        value = self._stored[name]
        allowed_shapes = shapes or [(value.size,)]
        if not np.can_cast(value.dtype, dtype) or value.shape not in allowed_shapes:
            raise ValueError(f"{name} has type {value.dtype} and shape {value.shape}")
        return check_finite(name, np.ascontiguousarray(value, dtype).reshape(value.shape))

    def optional(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """A float32 array that is empty, or absent, where there is no need of it."""
        empty = (0, *shape[1:])
        is_stored = name in self._stored
        return self.get(name, np.float32, shape, empty) if is_stored else np.zeros(empty, "f4")

    def network(
        self, prefix: str, architecture: Architecture, shape: tuple[int, ...], outputs: int
    ) -> Any:
        """The network whose arrays' names start with `prefix`."""
        network = architecture.outline(shape, outputs)
        state = nnx.state(network)
        expected = jax.eval_shape(lambda state: arrays_by_path(state, f"{prefix}/"), state)
        for kind in ("module", "scheme"):
            if callable(getattr(architecture, kind, None)):
                self._check_same_code(kind, expected, prefix)
        arrays = {}
        for name, like in expected.items():
            stored_as = np.float32 if like.dtype == "bfloat16" else like.dtype
            arrays[name] = self.get(name, stored_as, like.shape).astype(like.dtype, copy=False)
        nnx.update(network, restore_tree(state, arrays, f"{prefix}/"))
        return network

    def _check_same_code(self, kind: str, expected: Mapping[str, Any], prefix: str) -> None:
        stored = {n: self._stored[n].shape for n in self._stored if n.startswith(f"{prefix}/")}
        if stored != {name: like.shape for name, like in expected.items()}:
            raise UnusableModelError(
                f"this {kind} has other weights than the one that the model was trained with; "
                "pass the same code with the same options"
            )


def check_finite(name: str, array: np.ndarray) -> np.ndarray:
    """Returns `array`, unless it has NaN or infinity."""
    if not np.isfinite(array).all():
        raise ValueError(f"{name} holds NaN or infinity")
    return array


def positive_number(name: str, value: Any) -> Any:
    """Returns a header's `value`, if it is one."""
    if type(value) not in (int, float) or not 0 < value < np.inf:
        raise ValueError(f"{name} is {value!r}")
    return value


def boolean(name: str, value: Any) -> bool:
    """Returns a header's `value`, if it is one."""
    if type(value) is not bool:
        raise ValueError(f"{name} is {value!r}")
    return value


def network_arrays(network: Any, prefix: str) -> dict[str, Any]:
    """The network's arrays, under the names by which `StoredArrays.network` finds them."""
    arrays = arrays_by_path(nnx.state(network), f"{prefix}/")
    # NumPy's files have no bfloat16.
    return {name: x.astype("f4") if x.dtype == "bfloat16" else x for name, x in arrays.items()}


def describe_architecture(architecture: Architecture) -> Header:
    """A user's code is recorded by name alone, so that an error can say what to pass."""

    def plain(x: Any) -> Any:
        return {"own": code_name(x)} if callable(x) else x

    return {"name": architecture.name} | {n: plain(x) for n, x in vars(architecture).items()}


def read_architecture(fields: Header, code: Mapping[str, Any]) -> Any:
    """The inverse of `describe_architecture`. `code` has any "scheme" or "module" of the user's."""
    fields = {name: tuple(x) if isinstance(x, list) else x for name, x in fields.items()}
    kind = ARCHITECTURES[fields.pop("name")]
    for name, value in fields.items():
        if name not in ("scheme", "module") or not isinstance(value, dict):
            _check_like_config(name, value)
        elif callable(code.get(name)):
            fields[name] = code[name]
        else:
            raise UnusableModelError(
                f"the model was trained with a {name} of your own, {value['own']}; pass it "
                f"as rp_jax.load(workdir, {name}=...), or give the command its --config file"
            )
    return kind(**fields)


def _check_like_config(name: str, value: Any) -> None:
    """An architecture's fields are the config's, and may have only the values that those may."""
    field = FIELDS.get(f"projection.{name}") or FIELDS[f"model.{name}"]
    if type(value) is not type(field.value) or not field.rule.holds(value):
        raise ValueError(f"the architecture's {name} is {value!r}")
