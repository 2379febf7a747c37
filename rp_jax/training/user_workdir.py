"""Making sure that the checkpoints in `fit`'s workdir are those of the same call."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from rp_jax.core.errors import InputError
from rp_jax.system import devices
from rp_jax.system.files import read_json, write_json
from rp_jax.training.checkpoints import Stage
from rp_jax.training.named_arrays import arrays_by_path
from rp_jax.training.optax_rules import sample_updates
from rp_jax.training.user_data import UserData

_RECORD = "fit.json"


def claim_workdir(
    workdir: Path,
    model: nnx.Module,
    data: UserData,
    held: UserData | None,
    loss_sample: np.ndarray,
    optimizer: Any,
    settings: dict[str, Any],
) -> Stage:
    """Records the call in `workdir`, or refuses one that differs from the call recorded there."""
    arrays = arrays_by_path(nnx.state(model))
    exact: dict[str, Any] = {name: int(value) for name, value in settings.items()}
    exact |= {
        "data": data.fingerprint(),
        "validation data": held and held.fingerprint(),
        "model": {name: list(array.shape) for name, array in arrays.items()},
    }
    # A function has no lasting identity, so it is known by what it makes of fixed inputs.
    updates = sample_updates(optimizer, nnx.state(model, nnx.Param))
    samples = {
        "optimizer": np.nan_to_num(updates).tolist(),
        "loss": np.nan_to_num(loss_sample).tolist(),
    }
    devices.check_agreed("model, data or setting", exact)
    recorded = read_json(workdir / _RECORD)
    stage = Stage(workdir, "fit")
    if recorded or stage.folder.exists():
        differing = [name for name in exact if recorded.get(name) != exact[name]]
        differing += [name for name in samples if not _is_close(recorded.get(name), samples[name])]
        if differing:
            raise InputError(
                f"{workdir} holds a run that differs in: {', '.join(differing)}; "
                "choose another workdir"
            )
    devices.wait_for_hosts()
    if devices.is_leader() and not recorded:
        write_json(workdir / _RECORD, exact | samples)
    return stage


def sample_loss(loss: Any, model: nnx.Module, batch: Any) -> np.ndarray:
    """The mean of `loss` on a batch's targets and made-up outputs."""
    if loss is None:
        return np.zeros(0)

    def made_up(like: Any) -> np.ndarray:
        return np.linspace(0.1, 0.9, like.size).reshape(like.shape).astype(like.dtype)

    outputs = jax.tree.map(made_up, nnx.eval_shape(lambda m, x: m(x), nnx.clone(model), batch.x))
    return np.asarray(jax.jit(lambda *a: loss(*a).mean())(outputs, batch.y), float).reshape(1)


def _is_close(recorded: Any, values: list[float]) -> bool:
    return np.shape(recorded) == np.shape(values) and np.allclose(recorded, values, 1e-3, 0)
