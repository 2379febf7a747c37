"""Threads and forks: nothing hangs."""

import signal
import threading
import time

import pytest

from rp_jax.cpu.runtime import parallel_map, prefetch_map, raise_if_cancelled
from tests.support import python


@pytest.mark.parametrize("run", [parallel_map, prefetch_map])
def test_ctrl_c_ends_the_running_jobs(run):
    ended, deadline = threading.Event(), time.monotonic() + 60

    def job(item):
        try:
            if item == 0:
                time.sleep(0.05)  # until the main thread waits
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            while time.monotonic() < deadline:
                raise_if_cancelled()
                time.sleep(0.001)
        finally:
            ended.set()

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            list(run(job, range(5)))
    finally:
        signal.signal(signal.SIGINT, handler)
    assert ended.wait(30)
    assert parallel_map(abs, [-1, -2]) == [1, 2]
    assert time.monotonic() < deadline


def test_a_job_may_map_in_its_turn():
    sums = parallel_map(lambda n: sum(parallel_map(abs, range(n))), range(3, 40))
    assert sums == [n * (n - 1) // 2 for n in range(3, 40)]


IN_A_FORK = """
import multiprocessing, jax, numpy as np, scipy.sparse, rp_jax as rp
key, X = jax.random.key(0), np.random.default_rng(0).standard_normal((300, 1024), np.float32)
srht = rp.srht(key, 1024, 512)
rows = scipy.sparse.csr_matrix(X)

def without_xla():
    return rp.project(srht, X), rp.fwht(X), rp.project(rp.sparse_jl(key, 1024, 64), rows)

def with_xla():
    try:
        srht(X)
    except rp.InputError as error:
        return str(error)

expected = without_xla()
with multiprocessing.get_context("fork").Pool(1) as pool:
    for result, right in zip(pool.apply_async(without_xla).get(100), expected, strict=True):
        np.testing.assert_array_equal(result, right)
    assert "spawn" in pool.apply_async(with_xla).get(100)
"""


def test_a_forked_child_projects_or_says_to_use_spawn(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    done = python("-c", IN_A_FORK)
    assert done.returncode == 0, done.stderr
