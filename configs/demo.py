"""Generated ratings with a million features, on which a linear model cannot do well.

python -m rp_jax.main --config=configs/demo.py

Each row has a user, an item and eight features that mean nothing. Whether the user likes the item
depends on how their hidden tastes and traits match, so the two ids matter only together. The run
uses the defaults, needs no network, and takes under a minute on two cores.
"""

from typing import Any

import numpy as np
import scipy.sparse
from ml_collections import ConfigDict

from rp_jax import default_config

FEATURES = 1_000_000
USERS = ITEMS = 500
TASTES = 3
MEANINGLESS = 8


def generated_ratings(rows: int = 125_000) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    tastes, traits = rng.standard_normal((USERS, TASTES)), rng.standard_normal((ITEMS, TASTES))
    appeal = rng.standard_normal(ITEMS)  # A linear model can learn this part.
    user, item = rng.integers(USERS, size=rows), rng.integers(ITEMS, size=rows)
    liking = np.sum(tastes[user] * traits[item], axis=1) + appeal[item]
    y = (liking + 0.2 * rng.standard_normal(rows) > 0).astype(int)

    others = rng.integers(USERS + ITEMS, FEATURES, (rows, MEANINGLESS))
    ids = np.c_[user, USERS + item, others]
    starts = ids.shape[1] * np.arange(rows + 1)
    X = scipy.sparse.csr_array((np.ones(ids.size), ids.ravel(), starts), (rows, FEATURES))
    cut = rows * 4 // 5
    return {"train": (X[:cut], y[:cut]), "test": (X[cut:], y[cut:])}


def get_config() -> ConfigDict:
    config = default_config()
    config.data.source = generated_ratings
    return config
