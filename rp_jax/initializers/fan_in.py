"""Which axes of a stored kernel are its inputs. Its shape alone does not say."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from flax import nnx


class Layout(NamedTuple):
    """The axes of independent matrices, and of output units. All the others are fan-in."""

    batch: tuple[int, ...]
    out: tuple[int, ...]

    def inputs(self, ndim: int) -> tuple[int, ...]:
        return tuple(axis for axis in range(ndim) if axis not in self.batch + self.out)

    def fan_in(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape[axis] for axis in self.inputs(len(shape)))


def _ends(ndim: int, batch: int, out: int) -> Layout:
    return Layout(tuple(range(batch)), tuple(range(ndim - out, ndim)))


def of_module(module: nnx.Module, shape: tuple[int, ...]) -> tuple[str, Layout | None]:
    """An NNX layer's kind and layout. Scanning or mapping it puts further axes first."""
    own: tuple[int, ...]
    if isinstance(module, nnx.Linear):
        kind, own, layout = "dense", (module.in_features, module.out_features), _ends(2, 0, 1)
    elif isinstance(module, nnx.LinearGeneral):
        kind, own = (
            "dense",
            (*module.batch_axis.values(), *module.in_features, *module.out_features),
        )
        layout = _ends(len(own), len(module.batch_axis), len(module.out_features))
    elif isinstance(module, nnx.Conv | nnx.ConvTranspose):
        kind, own = "conv", tuple(module.kernel_shape)
        layout = Layout((), (len(own) - 1 - getattr(module, "transpose_kernel", False),))
    elif isinstance(module, nnx.Einsum):
        kind, own = "einsum", tuple(module.kernel_shape)
        x, kernel, y = re.split(",|->", module.einsum_str)
        if "." in kernel:
            return kind, None
        kept = [axis for axis, letter in enumerate(kernel) if letter in y]
        batch = tuple(axis for axis in kept if kernel[axis] in x)
        layout = Layout(batch, tuple(axis for axis in kept if axis not in batch))
    else:
        return "unknown", None
    stacked = len(shape) - len(own)
    if shape[stacked:] != own:
        return kind, None
    batch, out = (tuple(stacked + axis for axis in axes) for axes in layout)
    return kind, Layout((*range(stacked), *batch), out)


def in_tree(
    path: tuple[str, ...], shapes: Mapping[tuple[str, ...], tuple[int, ...]]
) -> tuple[str, Layout | None]:
    """The kind and layout of the Linen layer at `path`, from the names and `shapes` around it."""
    shape, bias = shapes[(*path, "kernel")], shapes.get((*path, "bias"))
    ndim, name = len(shape), path[-1] if path else ""
    attention = ("query", "key", "value", "out")
    if ndim == 2:
        return "dense", _ends(2, 0, 1)
    if name in attention and all((*path[:-1], part, "kernel") in shapes for part in attention):
        query, out = (shapes[(*path[:-1], part, "kernel")] for part in ("query", "out"))
        if len(query) == len(out) == ndim and query[-2:] == out[-3:-1]:
            return "dense", _ends(ndim, ndim - 3, 1 if name == "out" else 2)
    if "Einsum" in name:
        return "einsum", None
    is_conv = "conv" in name.lower()
    if bias is None:
        # Stacking a block adds an axis to its normalisation layers' scales too.
        vectors = {len(s) for p, s in shapes.items() if p[:-2] == path[:-1] and p[-1] == "scale"}
        if is_conv and "Transpose" not in name and len(vectors) == 1:
            return "conv", _ends(ndim, vectors.pop() - 1, 1)
        return "conv" if is_conv else "unknown", None
    fitting = _fitting(shape, bias)
    if is_conv:
        fitting = [layout for layout in fitting if len(layout.out) == 1]
    if len({layout.fan_in(shape) for layout in fitting}) != 1:
        return "conv" if is_conv else "unknown", None
    is_conv |= "Dense" not in name and len(fitting[0].inputs(ndim)) > 1
    return "conv" if is_conv else "dense", fitting[0]


def _fitting(shape: tuple[int, ...], bias: Any) -> list[Layout]:
    """The layouts that this bias allows. It has the batch axes, then the output axes."""
    ndim = len(shape)
    layouts = [_ends(ndim, batch, len(bias) - batch) for batch in range(len(bias))]
    if ndim > len(bias) + 1:  # a transposed convolution that stores its units second to last
        layouts.append(Layout(tuple(range(len(bias) - 1)), (ndim - 2,)))
    return [
        layout
        for layout in layouts
        if ndim > len(bias) and tuple(shape[axis] for axis in layout.batch + layout.out) == bias
    ]
