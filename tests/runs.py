"""Stopping runs, comparing their workdirs, and a table for them to train on."""

from pathlib import Path

import numpy as np
import pytest

import rp_jax as rp


def stopped(config, workdir="w", raises=SystemExit):
    with pytest.raises(raises):
        rp.run(config, workdir)


def assert_same_run(a, b, **tolerance):
    with np.load(f"{a}/model.npz") as first, np.load(f"{b}/model.npz") as second:
        for name in set(first) - ({"header"} if tolerance else set()):
            np.testing.assert_allclose(first[name], second[name], **tolerance or {"rtol": 0})


def curve(workdir):
    return np.loadtxt(f"{workdir}/curve.csv", delimiter=",", skiprows=1)[:, :-1]  # without seconds


def write_table_of_ids(path, n=400):
    """Two columns with enough values for label counts. The label depends on both."""
    users, apps = np.random.default_rng(0).integers(0, [[60], [6]], (2, n))
    labels = (users % 2) & (apps > 1)
    rows = (
        f"u{user},a{app},{label}\n" for user, app, label in zip(users, apps, labels, strict=True)
    )
    Path(path).write_text("user,app,label\n" + "".join(rows))
