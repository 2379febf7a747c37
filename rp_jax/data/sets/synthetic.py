"""The synthetic data of section 4.1.1 of Wójcik and Kurdziel (2018)."""

import numpy as np

from rp_jax.core.sparse import Csr
from rp_jax.data.dataset import Dataset, Examples
from rp_jax.data.view import View
from rp_jax.system import resources


def random_pattern(rng: np.random.Generator, n: int, d: int, density: float) -> Csr:
    """`[n, d]` rows whose entries are standard normal with probability `density`, else zero."""
    mean = n * d * density
    cells = np.cumsum(rng.geometric(density, int(mean + 10 * mean**0.5 + 10))) - 1
    indptr = cells.searchsorted(np.arange(n + 1) * d)
    ids = (cells[: indptr[-1]] % d).astype(np.int32 if d < 2**31 else np.int64)
    return Csr(indptr, ids, rng.standard_normal(len(ids), np.float32))


def synthetic(
    *,
    rows: int,
    features: int,
    density: float,
    significant: float,
    noise_mean: float,
    noise_std: float,
    seed: int,
) -> Dataset:
    """Two balanced classes, split 80/20.

    Args:
        rows: n, training and test rows together.
        features: d.
        density: ρ, the share of nonzero entries.
        significant: ψ, the share of features in which the classes differ.
        noise_mean: Class 1 has Gaussian noise added to its nonzeros in those features.
        noise_std: That noise's spread. The paper gives neither value.
        seed: For the data alone.
    """
    size = 16 * (rows * features * density + rows) + 8 * features
    resources.check_memory("the synthetic data", size, "lower synthetic.rows or synthetic.density")
    rng = np.random.default_rng(seed)
    X = random_pattern(rng, rows, features, density)
    y = rng.permutation(rows) % 2
    is_significant = rng.permutation(features) < round(significant * features)
    shifted = is_significant[X.ids] & np.repeat(y == 1, np.diff(X.indptr))
    X.values[shifted] += rng.normal(noise_mean, noise_std, shifted.sum())
    cut = rows * 4 // 5  # The rows are in random order already.
    train = Examples(View(X.between(0, cut)), y[:cut], "synthetic data (training part)")
    test = Examples(View(X.between(cut, rows)), y[cut:], "synthetic data (test part)")
    return Dataset(train, test, features)
