"""The model file: a NumPy .npz of plain arrays and one JSON header. See docs/workdir.md."""

import dataclasses
import io
import json
from collections.abc import Mapping
from typing import IO, Any

import jax
import numpy as np
from flax import nnx

from rp_jax.auto.blend import Blend
from rp_jax.auto.ensemble import CountModel, Ensemble
from rp_jax.auto.label_counts import LabelCounts
from rp_jax.auto.linear import Linear
from rp_jax.auto.rows import bags_of
from rp_jax.auto.weighting import Weighting
from rp_jax.core.errors import InputError
from rp_jax.data.features.schema import Schema
from rp_jax.data.ids import Vocabulary
from rp_jax.models.architectures import ARCHITECTURES, Architecture
from rp_jax.pipeline import migrations
from rp_jax.pipeline.model import Model, make_model
from rp_jax.training.named_arrays import arrays_by_path, restore_tree
from rp_jax.training.tasks import Classes, Labels, Number, Task

FORMAT = 2

Header = dict[str, Any]


def write(model: Model, file: IO[bytes]) -> None:
    """Saves everything that prediction needs, apart from any code of the user's."""
    header = {
        "format": FORMAT,
        "task": {"kind": model.task.kind, **vars(model.task)},
        "architecture": _describe(model.architecture),
        "shape": model.shape,
        "schema": model.schema and json.loads(model.schema.to_json()),
        "width": model.width,
        "is_dense": model.is_dense,
        "scheme_sample": _scheme_sample(model),
        "ensemble": None,
    }
    arrays = _network_arrays(model.network, "network")
    if model.ensemble:
        header["ensemble"], more = _describe_ensemble(model.ensemble)
        arrays |= more
    arrays = {name: _narrowed(np.asarray(array)) for name, array in arrays.items()}
    text = json.dumps(header, default=lambda value: value.tolist())
    np.savez(file, header=np.frombuffer(text.encode(), np.uint8), **arrays)


def read(file: IO[bytes], name: str, code: Mapping[str, Any]) -> Model:
    """The inverse of `write`. `code` has the user's "scheme" or "module", if the model needs it."""
    try:
        with np.lib.npyio.NpzFile(file) as stored:
            header = json.loads(stored["header"].tobytes())
            if header["format"] > FORMAT:
                raise _Refusal(
                    f"the model has format {header['format']} and this rp_jax reads up to "
                    f"{FORMAT}; upgrade rp_jax"
                )
            return assemble(header, stored, code)
    except _Refusal as error:
        raise InputError(f"{name}: {error}") from None
    except MemoryError:
        raise
    except Exception as error:  # Damage can surface in zipfile, NumPy, JSON or a missing name.
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{name}: damaged, or not an rp_jax model ({cause})") from None


def to_bytes(model: Model) -> tuple[bytes, dict[str, Any]]:
    """The arguments of `from_bytes`."""
    write(model, file := io.BytesIO())
    return file.getvalue(), {n: x for n, x in vars(model.architecture).items() if callable(x)}


def from_bytes(content: bytes, code: Mapping[str, Any]) -> Model:
    """Pickles name this function, so it must keep its name and its place."""
    return read(io.BytesIO(content), "the pickled model", code)


def assemble(header: Header, stored: Mapping[str, np.ndarray], code: Mapping[str, Any]) -> Model:
    """The model that a header of any format describes. Kernels check no bounds, so this does."""
    header, arrays = migrations.current_header(header), _Arrays(stored)
    task, shape = _task(header["task"]), tuple(header["shape"])
    architecture = _architecture(header["architecture"], code)
    schema = header["schema"] and Schema.from_json(json.dumps(header["schema"]))
    model = make_model(
        task,
        architecture,
        arrays.network("network", architecture, shape, task.outputs),
        shape,
        ensemble=header["ensemble"] and _ensemble(header["ensemble"], arrays, task, schema),
        schema=schema,
        width=header["width"] and int(header["width"]),
        is_dense=bool(header["is_dense"] and header["width"]),
    )
    if not np.allclose(_scheme_sample(model), header["scheme_sample"], atol=1e-4):
        raise _Refusal(
            "this scheme gives another matrix than the one that the model was trained on"
        )
    return model


class _Refusal(Exception):
    """The file is whole, but cannot be used as it was asked for."""


def _narrowed(array: np.ndarray) -> np.ndarray:
    """The array at half the size, if that loses nothing."""
    half = {"float32": np.float16, "int64": np.uint32}.get(array.dtype.name, array.dtype)
    with np.errstate(over="ignore"):
        narrow = array.astype(half)
    return narrow if np.array_equal(narrow, array) else array


class _Arrays:
    """The stored arrays, each checked against what the header implies."""

    def __init__(self, stored: Mapping[str, np.ndarray]) -> None:
        self._stored = stored

    def get(self, name: str, dtype: Any, *shapes: tuple[int, ...]) -> np.ndarray:
        """With no `shapes`, it may be a vector of any length."""
        value = self._stored[name]
        if not np.can_cast(value.dtype, dtype) or value.shape not in (shapes or [(value.size,)]):
            raise ValueError(f"{name} has type {value.dtype} and shape {value.shape}")
        return _finite(name, np.ascontiguousarray(value, dtype).reshape(value.shape))

    def optional(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """A float32 array that is empty, or absent, where there is no need of it."""
        empty = (0, *shape[1:])
        is_stored = name in self._stored
        return self.get(name, np.float32, shape, empty) if is_stored else np.zeros(empty, "f4")

    def network(self, prefix: str, plan: Architecture, shape: tuple[int, ...], outputs: int) -> Any:
        network = plan.outline(shape, outputs)
        state = nnx.state(network)
        expected = jax.eval_shape(lambda state: arrays_by_path(state, f"{prefix}/"), state)
        arrays = {name: self.get(name, x.dtype, x.shape) for name, x in expected.items()}
        nnx.update(network, restore_tree(state, arrays, f"{prefix}/"))
        return network


def _finite(name: str, array: np.ndarray) -> np.ndarray:
    if not np.isfinite(array).all():
        raise ValueError(f"{name} holds NaN or infinity")
    return array


def _network_arrays(network: Any, prefix: str) -> dict[str, Any]:
    return arrays_by_path(nnx.state(network), f"{prefix}/")


def _task(fields: Header) -> Task:
    kind, fields = fields["kind"], {name: x for name, x in fields.items() if name != "kind"}
    if kind == Number.kind:
        return Number(
            *_finite("the task", np.array([fields["center"], fields["scale"]], float)).tolist()
        )
    if kind == Labels.kind:
        return Labels(tuple(map(str, fields["names"])))
    classes = np.array(fields.pop("classes"))
    if classes.ndim != 1 or len(np.unique(classes)) < max(2, len(classes)):
        raise ValueError("the classes are not distinct")
    return Classes(classes, range(len(classes)).index(fields["positive"]), fields["shares_logit"])


def _describe(architecture: Architecture) -> Header:
    """A user's code is recorded by name alone, so that an error can say what to pass."""

    def plain(x: Any) -> Any:
        return {"own": getattr(x, "__qualname__", type(x).__name__)} if callable(x) else x

    return {"name": architecture.name} | {n: plain(x) for n, x in vars(architecture).items()}


def _architecture(fields: Header, code: Mapping[str, Any]) -> Any:
    fields = {name: tuple(x) if isinstance(x, list) else x for name, x in fields.items()}
    for name in [name for name, value in fields.items() if isinstance(value, dict)]:
        if code.get(name) is None:
            raise _Refusal(
                f"the model was trained with a {name} of your own, {fields[name]['own']}; pass it "
                f"as rp_jax.load(workdir, {name}=...), or give the command its --config file"
            )
        fields[name] = code[name]
    return ARCHITECTURES[fields.pop("name")](**fields)


def _scheme_sample(model: Model) -> list[float]:
    """A few numbers from a user's own matrix, by which loading notices a different scheme."""
    if not callable(getattr(model.architecture, "scheme", None)):
        return []
    p = model.network.projection.projection.get_value()
    rows = np.asarray(p.rows(np.arange(min(p.d, 8))))
    return (rows @ np.cos(np.arange(p.k))).tolist()


def _describe_ensemble(ensemble: Ensemble) -> tuple[Header, dict[str, Any]]:
    header = {
        "network_input": ensemble.network_input,
        "weightings": {
            name: {"counts": w.counts, "bag_length": w.bag_length}
            for name, w in ensemble.weightings.items()
        },
        "linear": [[member.weighting, member.C] for member in ensemble.linear],
        "blends": ensemble.blends,
        "skip": ensemble.skip,
        "count_model": None,
    }
    arrays = {"ids": ensemble.vocabulary.ids}
    for name, weighting in ensemble.weightings.items():
        arrays |= {
            f"{part}/{name}": getattr(weighting, part) for part in ("center", "scale", "fences")
        }
    arrays |= {f"linear/{member.weighting}": member.w for member in ensemble.linear}
    if model := ensemble.count_model:
        header["count_model"] = _describe(model.architecture)
        arrays |= {
            f"counts/{f.name}": getattr(model.counts, f.name)
            for f in dataclasses.fields(LabelCounts)
        }
        arrays |= _network_arrays(model.network, "count_network")
    return header, arrays


def _ensemble(header: Header, arrays: _Arrays, task: Task, schema: Schema | None) -> Ensemble:
    vocabulary = Vocabulary(arrays.get("ids", np.int64))
    d, outputs, bags = len(vocabulary), task.outputs, bags_of(schema, vocabulary)
    weightings = {
        name: Weighting(
            arrays.optional(f"center/{name}", (d,)),
            arrays.get(f"scale/{name}", np.float32, (d,)),
            bool(fields["counts"]),
            arrays.optional(f"fences/{name}", (d, 2)),
            np.zeros(0, np.int32) if bags is None else bags,
            float(fields["bag_length"]),
        )
        for name, fields in header["weightings"].items()
    }
    linear = [
        Linear(name, C, arrays.get(f"linear/{name}", np.float32, (d + 1, outputs)))
        for name, C in header["linear"]
    ]
    names = {member.weighting for member in linear} | ({header["network_input"]} - {"raw"})
    if missing := names - set(weightings):
        raise ValueError(f"it lacks the weighting {missing.pop()}")
    count_model = None
    if header["count_model"]:
        keys = arrays.get("counts/keys", np.int64)
        counts = LabelCounts(
            arrays.get("counts/columns", np.int8, (d,)),
            keys,
            arrays.get("counts/totals", np.float32, (len(keys) + 1, 1 + outputs)),
            arrays.get("counts/base_rate", np.float32, (outputs,)),
        )
        plan = _architecture(header["count_model"], {})
        network = arrays.network("count_network", plan, (counts.width,), outputs)
        count_model = CountModel(counts, plan, network)

    def blend(parts: list[Any], members: int) -> Blend:
        weights, bias = (_finite("a blend", np.array(part, float)) for part in parts)
        if (weights.shape, bias.shape) != ((members,), (outputs,)):
            raise ValueError("a blend does not fit the members")
        return Blend(weights, bias)

    members = 1 + len(linear) + bool(count_model)
    blends = {name: blend(parts, members) for name, parts in header["blends"].items()}
    skip = header["skip"] and blend(header["skip"], min(1, len(linear)))
    return Ensemble(
        vocabulary, weightings, header["network_input"], linear, blends, skip, count_model
    )
