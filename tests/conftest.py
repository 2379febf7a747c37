import os
import signal
import tempfile

import jax
import pytest

# For the workers. Idle BLAS threads spin, on the core that the other worker needs.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
jax.config.update("jax_numpy_rank_promotion", "raise")

# This stands in for the user's cache folder, in the commands that tests start too.
_USER_CACHE = tempfile.TemporaryDirectory(prefix="rp-jax-tests-")
os.environ["XDG_CACHE_HOME"] = _USER_CACHE.name
os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
# A command would turn on JAX's cache for the rest of this process, so all tests have it on.
jax.config.update("jax_compilation_cache_dir", f"{_USER_CACHE.name}/programs")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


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


@pytest.fixture
def stop_after(monkeypatch):
    """Sends a signal during the given step from now. Returns the steps taken, as a list.

    Every call then takes one step, and all work is worth a checkpoint.
    """
    from rp_jax.training import checkpoints, pauses, run_state  # Many tests need no flax.nnx.

    monkeypatch.setattr(checkpoints, "WORTH_SAVING", 0)
    monkeypatch.setattr(pauses, "_PAUSE_EVERY", 0)
    real = run_state.take_steps

    def arrange(count, number=signal.SIGTERM):
        steps = []

        def step(*arguments):
            steps.append(None)
            if len(steps) == count:
                signal.raise_signal(number)
            return real(*arguments)

        monkeypatch.setattr(run_state, "take_steps", step)
        return steps

    # A background job starts with Ctrl-C ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield arrange
    signal.signal(signal.SIGINT, inherited)
