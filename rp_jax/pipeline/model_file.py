"""The model file: a NumPy .npz of plain arrays and one JSON header. docs/own-data.md lists them."""

import dataclasses
import json
from collections.abc import Callable
from typing import IO, Any

import jax
import numpy as np
from flax import nnx

from rp_jax.auto.architecture import Architecture
from rp_jax.auto.blend import Blend
from rp_jax.auto.model import Classifier, Linear
from rp_jax.auto.vision import ImageArchitecture, ImageClassifier
from rp_jax.auto.weighting import Weighting
from rp_jax.core.errors import InputError
from rp_jax.data.ids import Vocabulary

FORMAT = 1


def _named_leaves(network: Any) -> tuple[dict[str, Any], Any]:
    """The network's arrays, named by attribute and so independent of Flax's own key paths."""
    state = nnx.to_pure_dict(nnx.state(network))
    leaves, structure = jax.tree.flatten_with_path(state)
    name = lambda path: "network/" + jax.tree_util.keystr(path, simple=True, separator="/")  # noqa: E731
    return {name(path): leaf for path, leaf in leaves}, structure


def write(model: Classifier | ImageClassifier, file: IO[bytes]) -> None:
    """Saves everything that prediction needs."""
    header = {
        "format": FORMAT,
        "classes": model.classes.tolist(),
        "architecture": dataclasses.asdict(model.architecture),
    }
    own, arrays = _parts(model) if isinstance(model, Classifier) else ({"shape": model.shape}, {})
    arrays["header"] = np.frombuffer(json.dumps(header | own).encode(), np.uint8)
    np.savez(file, **arrays, **_named_leaves(model.network)[0])  # type: ignore[arg-type]


def _parts(model: Classifier) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    header = {
        "d": model.d,
        "network_input": model.network_input,
        "weightings": {name: weighting.counts for name, weighting in model.weightings.items()},
        "linear": [[member.weighting, member.C] for member in model.linear],
        "blends": {name: [part.tolist() for part in blend] for name, blend in model.blends.items()},
    }
    arrays = {"ids": model.vocabulary.ids}
    for name, weighting in model.weightings.items():
        arrays |= {f"center/{name}": weighting.center, f"scale/{name}": weighting.scale}
    arrays |= {f"linear/{member.weighting}": member.w for member in model.linear}
    return header, arrays


def read(file: IO[bytes], name: str) -> Classifier | ImageClassifier:
    """The inverse of `write`. The zip's checksums find damage."""
    try:
        with np.lib.npyio.NpzFile(file) as stored:
            header = json.loads(stored["header"].tobytes())
            if header["format"] > FORMAT:
                raise InputError(
                    f"{name}: the model has format {header['format']} and this rp_jax reads up to "
                    f"{FORMAT}; upgrade rp_jax"
                )
            return _assemble(header, stored)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Damage can surface in zipfile, NumPy, JSON or a missing name.
        raise InputError(f"{name}: damaged, or not an rp_jax model ({error})") from None


def _assemble(header: dict[str, Any], stored: Any) -> Classifier | ImageClassifier:
    def array(name: str, dtype: Any, *shapes: tuple[int, ...]) -> np.ndarray:
        """Kernels check no bounds, so every shape is checked here."""
        value = stored[name]
        if value.dtype != dtype or value.shape not in shapes:
            raise ValueError(f"{name} has type {value.dtype} and shape {value.shape}")
        return value

    def restored(build: Callable[[], Any]) -> Any:
        network = nnx.eval_shape(build)
        shapes, structure = _named_leaves(network)
        leaves = jax.device_put([array(name, x.dtype, x.shape) for name, x in shapes.items()])
        nnx.update(network, jax.tree.unflatten(structure, leaves))
        return network

    classes = np.array(header["classes"])
    fields = header["architecture"] | {"hidden": tuple(header["architecture"]["hidden"])}
    if "shape" in header:
        shape, plan = tuple(header["shape"]), ImageArchitecture(**fields)
        network = restored(lambda: plan.build(shape, len(classes), seed=0))
        return ImageClassifier(classes, shape, plan, network)
    ids, architecture = stored["ids"].astype(np.int64).ravel(), Architecture(**fields)
    columns, features = 1 if len(classes) == 2 else len(classes), len(ids)
    network = restored(lambda: architecture.build(header["d"], columns, seed=0))
    weightings = {
        name: Weighting(
            array(f"center/{name}", np.float32, (features,), (0,)),
            array(f"scale/{name}", np.float32, (features,)),
            counts,
        )
        for name, counts in header["weightings"].items()
    }
    linear = [
        Linear(name, C, array(f"linear/{name}", np.float32, (features + 1, columns)))
        for name, C in header["linear"]
    ]
    blends = {name: Blend(*map(np.array, parts)) for name, parts in header["blends"].items()}
    return Classifier(
        classes,
        Vocabulary(ids),
        weightings,
        architecture,
        network,
        header["network_input"],
        linear,
        blends,
    )
