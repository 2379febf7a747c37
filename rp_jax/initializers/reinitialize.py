"""Giving an existing model new initial weights."""

import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jax import Array

from rp_jax.core.errors import InputError
from rp_jax.initializers.fan_in import Layout, in_tree, of_module
from rp_jax.initializers.initializer import from_matrices
from rp_jax.system.terminal import format_table

_KINDS = "conv", "dense", "einsum"


class Layer(NamedTuple):
    """What became of one kernel. The last three are `None` if its fan-in could not be told.

    Attributes:
        path: Attribute or parameter names, joined by "/".
        kind: "conv", "dense" (attention's projections too), "einsum" or "unknown".
        shape: As stored.
        fan_in: Inputs of one unit.
        spread: The root mean square of the new weights.
        empty_units: How many units have no nonzero weight.
    """

    path: str
    kind: str
    shape: tuple[int, ...]
    fan_in: int | None = None
    spread: float | None = None
    empty_units: int | None = None


class Layers(list[Layer]):
    """A list that prints as a table."""

    def __str__(self) -> str:
        rows = [["layer", "kind", "shape", "fan-in", "spread", "empty units"]]
        for path, kind, shape, fan_in, spread, empty in self:
            found = [str(fan_in), f"{spread:.3g}", str(empty)] if fan_in else None
            rows.append([path, kind, str(shape), *(found or ["cannot tell", "left as it was", ""])])
        return format_table(rows)


_Found = tuple[tuple[Any, ...], str, Layout | None, Array]


def reinitialize(
    key: Array, model: Any, init: Any, *, only: str | Callable[[Layer], bool] | None = None
) -> tuple[Any, Layers]:
    """Draws a model's kernels again, each with its true fan-in, and zeroes their biases.

    Args:
        key: A PRNG key. A layer's weights depend on it and on the layer's path alone.
        model: An NNX module, which is changed in place; or Linen variables or parameters.
        init: Any Flax initializer with default axes, such as `rp_jax.initializers.srht()`.
        only: A kind of layer, as the paper's "conv", or a test of a `Layer`'s path, kind and shape.

    Returns:
        The module or a new tree, and a row for each chosen layer.
    """
    if not (only is None or callable(only) or only in _KINDS):
        raise InputError(f"only must be a function or one of {', '.join(_KINDS)}, got {only!r}")
    is_module = isinstance(model, nnx.Module)
    if not is_module and not isinstance(model, Mapping):
        hint = "; pass its params, and make a new state of the result" * hasattr(model, "params")
        raise InputError(
            f"expected an NNX module or Linen parameters, got {type(model).__name__}{hint}"
        )
    table, kernels = Layers(), {}
    for path, kind, layout, old in _in_module(model) if is_module else _in_tree(model):
        layer = Layer("/".join(map(str, path)), kind, old.shape)
        if not (only(layer) if callable(only) else only is None or kind in (only, "unknown")):
            continue
        if layout is not None:
            own_key = jax.random.fold_in(key, zlib.crc32(layer.path.encode()))
            kernels[path], layer = _drawn(own_key, init, layout, old, layer)
        table.append(layer)
    if not table:
        raise InputError("found no such layer with a kernel")
    if left := [layer.path for layer in table if layer.fan_in is None]:
        advice = "left as they were; give those layers a kernel_init"
        warnings.warn(f"cannot tell the fan-in of {', '.join(left)}, {advice}", stacklevel=2)
    return (_set_in_module if is_module else _set_in_tree)(model, kernels), table


def _drawn(key: Array, init: Any, layout: Layout, old: Array, layer: Layer) -> tuple[Array, Layer]:
    new = from_matrices(lambda key, *shape: init(key, shape, old.dtype), key, old.shape, *layout)
    values = np.asarray(jnp.abs(new), np.float32)
    if getattr(old, "committed", False):
        new = jax.device_put(new, old.sharding)
    return new, layer._replace(
        fan_in=layout.fan_in(old.shape),
        spread=float(np.sqrt(np.square(values).mean())),
        empty_units=int(np.sum(~values.any(axis=layout.inputs(old.ndim)))),
    )


def _in_module(model: nnx.Module) -> Iterator[_Found]:
    for path, module in nnx.iter_modules(model):
        if isinstance(kernel := getattr(module, "kernel", None), nnx.Param):
            yield path, *of_module(module, kernel.shape), kernel[...]


def _set_in_module(model: nnx.Module, kernels: dict[tuple[Any, ...], Array]) -> nnx.Module:
    module: Any
    for path, module in nnx.iter_modules(model):
        if path in kernels:
            module.kernel.set_value(kernels[path])
            if isinstance(module.bias, nnx.Param):
                module.bias.set_value(jnp.zeros_like(module.bias[...]))
    return model


def _names(path: Any) -> tuple[str, ...]:
    """The dictionary keys alone, without the box that a partitioned parameter adds."""
    return tuple(part.key for part in path if isinstance(part, jax.tree_util.DictKey))


def _in_tree(tree: Any) -> Iterator[_Found]:
    leaves = {_names(path): x for path, x in jax.tree.leaves_with_path(linen.meta.unbox(tree))}
    shapes = {path: np.shape(x) for path, x in leaves.items()}
    for path, x in leaves.items():
        is_parameter = "params" not in tree or path[0] == "params"
        if is_parameter and path[-1] == "kernel" and x.ndim > 1:
            yield path[:-1], *in_tree(path[:-1], shapes), x


def _set_in_tree(tree: Any, kernels: dict[tuple[Any, ...], Array]) -> Any:
    def new(path: Any, x: Array) -> Array:
        *layer, name = _names(path)
        if tuple(layer) not in kernels or name not in ("kernel", "bias"):
            return x
        return kernels[tuple(layer)] if name == "kernel" else jnp.zeros_like(x)

    return jax.tree.map_with_path(new, tree)
