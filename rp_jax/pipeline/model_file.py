"""The model file: a NumPy .npz of plain arrays and one JSON header. See docs/workdir.md."""

import io
import json
import operator
import types
import typing
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from rp_jax.core.errors import InputError
from rp_jax.data.features.schema import Schema
from rp_jax.pipeline import migrations
from rp_jax.pipeline.model import Model, make_model
from rp_jax.pipeline.stored_ensembles import describe_ensemble, read_ensemble
from rp_jax.pipeline.stored_networks import (
    Header,
    StoredArrays,
    UnusableModelError,
    boolean,
    check_finite,
    describe_architecture,
    narrowed,
    network_arrays,
    positive_number,
    read_architecture,
)
from rp_jax.training.tasks import Classes, Labels, Number, Task

FORMAT = 2


def write(model: Model, file: IO[bytes]) -> None:
    """Saves everything that prediction needs, apart from any code of the user's."""
    header = {
        "format": FORMAT,
        "task": _describe_task(model.task),
        "architecture": describe_architecture(model.architecture),
        "shape": model.shape,
        "schema": model.schema and json.loads(model.schema.to_json()),
        "width": model.width,
        "is_dense": model.is_dense,
        "scheme_sample": _scheme_sample(model),
        "ensemble": None,
    }
    arrays = network_arrays(model.network, "network")
    if model.ensemble:
        header["ensemble"], more = describe_ensemble(model.ensemble)
        arrays |= more
    arrays = {name: narrowed(np.asarray(array)) for name, array in arrays.items()}
    text = json.dumps(header, default=lambda value: value.tolist())
    np.savez(file, header=np.frombuffer(text.encode(), np.uint8), **arrays)


def read(file: IO[bytes], name: str, code: Mapping[str, Any]) -> Model:
    """The inverse of `write`. `code` has the user's "scheme" or "module", if the model needs it."""
    try:
        with np.lib.npyio.NpzFile(file) as stored:
            header = json.loads(stored["header"].tobytes())
            if _read_size("the format", header["format"]) > FORMAT:
                raise UnusableModelError(
                    f"the model has format {header['format']} and this rp_jax reads up to "
                    f"{FORMAT}; upgrade rp_jax"
                )
            return assemble(header, stored, code)
    except UnusableModelError as error:
        raise UnusableModelError(f"{name}: {error}") from None
    except MemoryError:
        raise
    except Exception as error:  # Damage can surface in zipfile, NumPy, JSON or a missing name.
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{name}: damaged, or not an rp_jax model ({cause})") from None


def to_bytes(model: Model) -> tuple[bytes, dict[str, Any]]:
    """The arguments of `from_bytes`."""
    file = io.BytesIO()
    write(model, file)
    code = {name: value for name, value in vars(model.architecture).items() if callable(value)}
    return file.getvalue(), code


def from_bytes(content: bytes, code: Mapping[str, Any]) -> Model:
    """Pickles name this function, so it must keep its name and its place."""
    return read(io.BytesIO(content), "the pickled model", code)


def assemble(header: Header, stored: Mapping[str, np.ndarray], code: Mapping[str, Any]) -> Model:
    """The model that a header of any format describes.

    Everything is checked here, since the CPU kernels that use the arrays check no bounds.
    """
    header, arrays = migrations.current_header(header), StoredArrays(stored)
    task = _read_task(header["task"])
    shape = tuple(_read_size("the input's size", size) for size in header["shape"])
    architecture = read_architecture(header["architecture"], code)
    network = arrays.network("network", architecture, shape, task.outputs)
    schema = ensemble = width = None
    if header["schema"] is not None:
        schema = Schema.from_json(json.dumps(header["schema"]))
        _check_type("the schema", schema, Schema)
    if header["ensemble"] is not None:
        ensemble = read_ensemble(header["ensemble"], arrays, task, schema)
    elif "ids" in stored:
        raise ValueError("its header leaves out the ensemble")
    is_dense = boolean("is_dense", header["is_dense"])
    if is_dense or header["width"] is not None:
        width = _read_size("width", header["width"])
    model = make_model(
        task,
        architecture,
        network,
        shape,
        ensemble=ensemble,
        schema=schema,
        width=width,
        is_dense=is_dense,
    )
    sample, stored_sample = _scheme_sample(model), header["scheme_sample"]
    if len(sample) != len(stored_sample) or not np.allclose(sample, stored_sample, atol=1e-4):
        raise UnusableModelError(
            "this scheme gives another matrix than the one that the model was trained on"
        )
    return model


def _read_size(name: str, value: Any) -> int:
    return operator.index(positive_number(name, value))


def _check_type(name: str, value: Any, hint: Any) -> None:
    """Checks a value from JSON against a type hint, down through tuples and records."""
    if isinstance(hint, types.UnionType):  # `X | None`
        if value is not None:
            _check_type(name, value, typing.get_args(hint)[0])
    elif not isinstance(value, int | float if hint is float else typing.get_origin(hint) or hint):
        raise ValueError(f"{name} is {value!r}")
    elif hint is float:
        check_finite(name, np.array(value))
    elif isinstance(value, tuple) and typing.get_origin(hint) is tuple:
        for item in value:
            _check_type(name, item, typing.get_args(hint)[0])
    elif hint not in (str, bool, int):
        for field, field_hint in typing.get_type_hints(hint).items():
            _check_type(f"the schema's {field}", getattr(value, field), field_hint)


def _describe_task(task: Task) -> Header:
    """JSON has no dates, durations or bytes, so such classes are kept as hex with their dtype."""
    fields = {"kind": task.kind, **vars(task)}
    if isinstance(task, Classes) and task.classes.dtype.kind in "MmS":
        fields |= {"classes": task.classes.tobytes().hex(), "dtype": task.classes.dtype.str}
    return fields


def _read_task(fields: Header) -> Task:
    if fields["kind"] == Number.kind:
        check_finite("the task's center", np.array(fields["center"]))
        return Number(float(fields["center"]), positive_number("the task's scale", fields["scale"]))
    if fields["kind"] == Labels.kind:
        return Labels(tuple(_read_distinct("the labels", fields["names"]).astype(str).tolist()))
    if fields["kind"] != Classes.kind:
        raise ValueError(f"its task is {fields['kind']!r}")
    stored = fields["classes"]
    if "dtype" in fields:
        stored = np.frombuffer(bytes.fromhex(stored), fields["dtype"])
    classes, positive = _read_distinct("the classes", stored), fields["positive"]
    if len(classes) < 2 or operator.index(positive) not in range(len(classes)):
        raise ValueError(f"it has no class number {positive}")
    return Classes(classes, positive, boolean("shares_logit", fields["shares_logit"]))


def _read_distinct(name: str, values: list[Any] | np.ndarray) -> np.ndarray:
    array = np.array(values)
    if array.ndim != 1 or len(np.unique(array)) < len(array):
        raise ValueError(f"{name} are not distinct")
    return array


def _scheme_sample(model: Model) -> list[float]:
    """A few numbers from a user's own matrix, by which loading notices a different scheme."""
    if not callable(getattr(model.architecture, "scheme", None)):
        return []
    p = model.network.projection.projection.get_value()
    rows = np.asarray(p.rows(np.arange(min(p.d, 8))))
    return (rows @ np.cos(np.arange(p.k))).tolist()
