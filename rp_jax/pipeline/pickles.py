"""Opening estimators that were pickled when the model file had format 1.

Those pickles name classes and functions that have since moved. Importing this module puts a
stand-in under each old name, which only collects what the pickle holds. The functions below then
build today's objects from those arrays. Later pickles hold a model file, and need none of this.
"""

import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
from flax import nnx

from rp_jax import layers
from rp_jax.pipeline import model_file
from rp_jax.pipeline.model import Model
from rp_jax.projections import schemes


class _Collected:
    """Holds a pickled object's attributes, or in `fields`, a pickled named tuple's."""

    fields: tuple[Any, ...]

    def __new__(cls, *fields: Any) -> "_Collected":
        collected = super().__new__(cls)
        collected.fields = fields
        return collected


_NAMES_IN_REMOVED_MODULES = {
    "rp_jax.classifier": [],
    "rp_jax.classifier.architecture": ["Architecture"],
    "rp_jax.classifier.blend": ["Blend"],
    "rp_jax.classifier.model": ["Classifier", "Linear"],
    "rp_jax.classifier.weighting": ["Weighting"],
    "rp_jax.hashing": ["normal_pair"],
}
_REMOVED_NAMES = {schemes: ["dice", "after_a_gap", "in_own_block"], layers: ["BatchNorm"]}


def _install_stand_ins() -> None:
    names_by_module = dict(_REMOVED_NAMES)
    for path, names in _NAMES_IN_REMOVED_MODULES.items():
        sys.modules[path] = types.ModuleType(path)
        names_by_module[sys.modules[path]] = names
    for module, names in names_by_module.items():
        for name in names:
            if not hasattr(module, name):
                setattr(module, name, _Collected)


_install_stand_ins()


def current_model(old: Any) -> Model:
    """A pickled estimator's `model_` as a `Model`."""
    if not isinstance(old, _Collected):
        return old
    held = vars(old)
    arrays = dict(_arrays_in(held["network"], "network")) | {"ids": held["vocabulary"].ids}
    weightings = {name: weighting.fields for name, weighting in held["weightings"].items()}
    for name, (center, scale, _) in weightings.items():
        arrays |= {f"center/{name}": center, f"scale/{name}": scale}
    linear = [member.fields for member in held["linear"]]
    arrays |= {f"linear/{name}": w for name, _, w in linear}
    architecture = vars(held["architecture"]).items()
    header = {
        "format": 1,
        "classes": held["classes"].tolist(),
        "architecture": {name: value for name, value in architecture if name != "fields"},
        "d": held["network"].projection.projection.get_value().d,
        "network_input": held["network_input"],
        "weightings": {name: fields[2] for name, fields in weightings.items()},
        "linear": [[name, C] for name, C, _ in linear],
        "blends": {name: blend.fields for name, blend in held["blends"].items()},
    }
    return model_file.assemble(header, arrays, {})


def _arrays_in(node: Any, path: str) -> Iterator[tuple[str, np.ndarray]]:
    """The arrays below `node` by their attributes' names, as the model file has them."""
    if isinstance(node, nnx.Variable):
        node = node.get_value()
    if hasattr(node, "dtype") and hasattr(node, "shape") and not isinstance(node, type):
        yield path, np.asarray(node)
    elif hasattr(node, "__dict__") and not isinstance(node, type | types.FunctionType):
        for name, child in vars(node).items():
            if not str(name).startswith("_"):
                yield from _arrays_in(child, f"{path}/{name}")


def projection_parts(state: dict[str, Any]) -> tuple[tuple[Any, dict[str, Any]], list[Any]]:
    """From a pickled `RandomProjection` of any age, its scheme with the options, and its arrays."""
    if "_fitted_scheme" in state:
        return state["_fitted_scheme"], state["projection_"]
    held = vars(state["projection_"])
    arrays = [held[name] for name in ("seed", "positions", "values") if name in held]
    return (state["scheme"], dict(state["scheme_options"] or {})), arrays
