"""Reading what earlier releases stored: model files of format 1, and their stopped runs."""

from pathlib import Path
from typing import Any

import numpy as np

from rp_jax.system.files import read_json
from rp_jax.training.checkpoints import has_progress


def current_header(header: dict[str, Any]) -> dict[str, Any]:
    """A model file's header in today's format. The arrays of format 1 need no change."""
    if header["format"] != 1:
        return header
    is_images, ensemble = "shape" in header, None
    if not is_images:
        ensemble = {name: header[name] for name in ("network_input", "linear", "blends")}
        weightings = header["weightings"].items()
        ensemble["weightings"] = {name: {"counts": x, "bag_length": 1.0} for name, x in weightings}
        ensemble |= {"skip": None, "count_model": None}
    task = {"classes": header["classes"], "positive": 1, "shares_logit": not is_images}
    return {
        "task": {"kind": "classes"} | task,
        "architecture": {"name": "image" if is_images else "projection"} | header["architecture"],
        "shape": header["shape"] if is_images else [header["d"]],
        "schema": None,
        "width": None,
        "is_dense": False,
        "scheme_sample": [],
        "ensemble": ensemble,
    }


def holds_first_format_run(folder: Path) -> bool:
    """Whether a release that wrote no "format" into config.json began the run in `folder`.

    Such a run goes on as it began: with the paper's layer, that release's defaults and its folds.
    """
    fields = read_json(folder / "config.json")
    has_work = has_progress(folder) or (folder / "model.npz").exists()
    return "data.fingerprint" in fields and "format" not in fields and has_work


def first_format_folds(
    classes: np.ndarray, *, nonzeros: int, share: float, refit: bool, seed: int
) -> list[np.ndarray]:
    """The rows that such a run held out. Its checkpoints have been trained on the others."""
    count = int(np.clip(2_000_000 // (nonzeros + 20 * len(classes)), 1, 5)) if refit else 1
    stride = round(1 / (max(share, 0.2) if count > 1 else share))
    shuffled = np.random.default_rng([seed, 0]).permutation(len(classes))
    by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
    by_class = by_class[np.bincount(classes)[classes[by_class]] > 1]
    return [np.sort(by_class[i::stride]) for i in range(min(stride, count, len(by_class)))]
