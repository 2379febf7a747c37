"""The members beside the network in a model file: weightings, linear models, counts and blends."""

import dataclasses
from typing import Any

import numpy as np

from rp_jax.auto.blend import Blend
from rp_jax.auto.ensemble import CountModel, Ensemble
from rp_jax.auto.label_counts import LabelCounts
from rp_jax.auto.linear import Linear
from rp_jax.auto.rows import bags_of
from rp_jax.auto.weighting import Weighting
from rp_jax.data.features.schema import Schema
from rp_jax.data.ids import Vocabulary
from rp_jax.pipeline.stored_networks import (
    Header,
    StoredArrays,
    boolean,
    check_finite,
    describe_architecture,
    network_arrays,
    positive_number,
    read_architecture,
)
from rp_jax.training.tasks import Task

_BLENDS = "model", "network", "baseline"


def describe_ensemble(ensemble: Ensemble) -> tuple[Header, dict[str, Any]]:
    """Its part of the header, and its arrays by name."""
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
        header["count_model"] = describe_architecture(model.architecture)
        arrays |= {
            f"counts/{f.name}": getattr(model.counts, f.name)
            for f in dataclasses.fields(LabelCounts)
        }
        arrays |= network_arrays(model.network, "count_network")
    return header, arrays


def read_ensemble(
    header: Header, arrays: StoredArrays, task: Task, schema: Schema | None
) -> Ensemble:
    """The inverse of `describe_ensemble`."""
    vocabulary = Vocabulary(arrays.get("ids", np.int64))
    d, outputs, bags = len(vocabulary), task.outputs, bags_of(schema, vocabulary)
    weightings = {
        name: Weighting(
            arrays.optional(f"center/{name}", (d,)),
            arrays.get(f"scale/{name}", np.float32, (d,)),
            boolean("counts", fields["counts"]),
            arrays.optional(f"fences/{name}", (d, 2)),
            np.zeros(0, np.int32) if bags is None else bags,
            positive_number("a bag's length", fields["bag_length"]),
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
    if header["count_model"] is not None:
        if schema is None:
            raise ValueError("it has label counts, but no table's schema")
        count_model = _read_count_model(header["count_model"], arrays, d, outputs)

    def blend(parts: list[Any], members: int) -> Blend:
        weights, bias = (check_finite("a blend", np.array(part, float)) for part in parts)
        if (weights.shape, bias.shape) != ((members,), (outputs,)):
            raise ValueError("a blend does not fit the members")
        return Blend(weights, bias)

    members = 1 + len(linear) + bool(count_model)
    blends = {name: blend(parts, members) for name, parts in header["blends"].items()}
    if not set(blends) <= set(_BLENDS) or (
        header["network_input"] != "raw" and "model" not in blends
    ):
        raise ValueError(f"it has the blends {', '.join(blends)}")
    skip = None if header["skip"] is None else blend(header["skip"], 1)
    if skip and not linear:
        raise ValueError("its skip connection has no linear model")
    return Ensemble(
        vocabulary, weightings, header["network_input"], linear, blends, skip, count_model
    )


def _read_count_model(fields: Header, arrays: StoredArrays, d: int, outputs: int) -> CountModel:
    keys = arrays.get("counts/keys", np.int64)
    counts = LabelCounts(
        arrays.get("counts/columns", np.int8, (d,)),
        keys,
        arrays.get("counts/totals", np.float32, (len(keys) + 1, 1 + outputs)),
        arrays.get("counts/base_rate", np.float32, (outputs,)),
    )
    architecture = read_architecture(fields, {})
    network = arrays.network("count_network", architecture, (counts.width,), outputs)
    return CountModel(counts, architecture, network)
