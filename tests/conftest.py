import os

import jax
import pytest

# For the workers. Idle BLAS threads spin, on the core that the other worker needs.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    """No test sees the user's downloads, and none can reach a host other than loopback."""
    monkeypatch.setenv("RP_JAX_DATA", str(tmp_path / "cache"))
    for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.setenv(name, "http://127.0.0.1:9")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")


@pytest.fixture
def full_precision():
    """For tests that compare Flax's dense layers, which a GPU rounds to TF32, with NumPy."""
    with jax.default_matmul_precision("highest"):
        yield
