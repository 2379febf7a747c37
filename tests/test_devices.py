"""Several devices, and several hosts, against one device."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

import rp_jax as rp
from rp_jax.data.batching import Batches
from rp_jax.pipeline.config import flattened
from rp_jax.system import devices
from tests.runs import write_table_of_ids
from tests.support import QUICK_FLAGS, documents, libsvm_text, python, quick_config

X, Y = documents(600)

# Thirty rows do not divide among four devices.
COMMON = {"train.refit": False, "train.batch_size": 30, "train.optimizer": "sgd", "train.epochs": 2}
TUNED = COMMON | {"projection.batch_norm": True, "projection.optimizer": "sgd",
                  "projection.init_scale": 1.0, "projection.learning_rate": 0.01}  # fmt: skip
FIXED = COMMON | {"projection.mode": "fixed", "pretrain.epochs": 1, "linear": "off"}
RESNET = COMMON | {"model.kind": "resnet", "model.depth": 8, "data.path": "images.npz",
                   "train.refit": True, "projection.dim": None, "model.hidden": None}  # fmt: skip
# The default network, and beside it the label counts' network.
DEFAULT = {"data.path": "ids.csv", "train.refit": False, "train.batch_size": 126, "train.epochs": 2}

pytestmark = pytest.mark.usefixtures("full_precision")


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.svm").write_text(libsvm_text(X, Y))
    write_table_of_ids("ids.csv")
    np.savez("images.npz", x_train=X[:100, :192].toarray().reshape(-1, 8, 8, 3), y_train=Y[:100])


def with_devices(count):
    inherited = {name: v for name, v in os.environ.items() if "proxy" not in name.lower()}
    return inherited | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count)}


def assert_as_on_one_device(workdir, fields):
    rp.run(quick_config(**{"data.path": "rows.svm"} | fields), f"{workdir}-alone")
    with np.load(f"{workdir}/model.npz") as ours, np.load(f"{workdir}-alone/model.npz") as alone:
        for name in set(alone) - {"header"}:
            # The default network is saved in half precision.
            np.testing.assert_allclose(ours[name], alone[name], 2e-3, atol=2e-4, err_msg=name)


ON_FOUR = """
import json, sys
import rp_jax as rp
from rp_jax.pipeline.config import updated
from tests.test_training import batches, network, one_step, step
from rp_jax.system import devices
for name, fields in json.loads(sys.argv[1]).items():
    rp.run(updated(rp.default_config(), fields), name)
setup, state, *_ = one_step(network(d=3_000_000), True, d=3_000_000)
batch = next(batches(3_000_000).chunks(range(1)))[0].batches
print(step.lower(setup, devices.replicated(state), batch, True).compile().as_text())
"""


def test_four_devices_train_as_one_and_exchange_nothing_as_large_as_d(pytestconfig):
    runs = {"tuned": TUNED, "fixed": FIXED, "resnet": RESNET, "default": DEFAULT}
    configs = {n: flattened(quick_config(**{"data.path": "rows.svm"} | f))
               for n, f in runs.items()}  # fmt: skip
    # Enough quick steps to fill XLA's queue, where they would deadlock.
    configs["long"] = configs["tuned"] | {"train.epochs": 3, "train.batch_size": 2, "linear": "off"}
    environment = with_devices(4) | {"PYTHONPATH": str(pytestconfig.rootpath)}
    done = python("-c", ON_FOUR, json.dumps(configs), env=environment)
    assert done.returncode == 0, done.stderr
    for name, fields in runs.items():
        assert_as_on_one_device(name, fields)
    exchanged = re.findall(r"= (.*) (?:all-reduce|all-gather|all-to-all)\(", done.stdout)
    sizes = [np.prod(json.loads(shape)) for shape in re.findall(r"\[[\d,]*\]", str(exchanged)[1:])]
    assert 0 < max(sizes) < 1000
    assert "f32[4,8]" in done.stdout  # a quarter of the batch's rows, in the hidden layer


def hosts(fields, *extra):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        where = f"--coordinator=127.0.0.1:{unused.getsockname()[1]}", "--processes=2"
    flags = [*QUICK_FLAGS, *(f"--config.{name}={value}" for name, value in fields.items()), *extra]
    command = [sys.executable, "-m", "rp_jax.cli", "train", "ids.csv", "--workdir=w", *flags]
    options = {"env": with_devices(2), "stderr": subprocess.PIPE, "text": True}
    return [subprocess.Popen([*command, *where, f"--process={i}"], **options) for i in range(2)]


def assert_end_with(code, processes):
    try:
        errors = [process.communicate(timeout=100)[1] for process in processes]
        assert [process.returncode for process in processes] == [code, code], errors
    finally:
        for process in processes:
            process.kill()


def test_two_hosts_stop_together_resume_and_train_as_one(tmp_path):
    fields = DEFAULT | {"train.epochs": 4, "train.patience": 0, "projection.update_share": 0.5}
    processes = hosts(fields)
    while not (tmp_path / "w/tensorboard").exists() and processes[0].poll() is None:
        time.sleep(0.05)
    time.sleep(0.2)  # The first step is compiling.
    processes[0].send_signal(signal.SIGTERM)
    assert_end_with(143, processes)
    assert (tmp_path / "w/checkpoints/fold1.network").exists()
    assert_end_with(0, hosts(fields))
    assert_as_on_one_device("w", fields)


def test_hosts_that_disagree_are_refused(monkeypatch):
    monkeypatch.setattr(devices, "from_all_hosts", lambda x: np.stack([x, x, x + 1]))
    with pytest.raises(rp.InputError, match="process 2 has another config or data"):
        rp.run(quick_config(data__path="rows.svm"), "w")


def test_a_host_reads_only_its_share(monkeypatch):
    class Counted:
        def __len__(self):
            return 600

        def __getitem__(self, rows):
            return rows[:, None]

    batches = Batches(Counted(), Y, np.ones(600), d=1, size=7, seed=0)
    for name, value in (("device_count", 4), ("local_device_count", 2), ("process_count", 2)):
        monkeypatch.setattr(f"jax.{name}", lambda value=value: value)
    shares = []
    for index in range(2):
        monkeypatch.setattr("jax.process_index", lambda index=index: index)
        shares.append(batches._inputs[0].host_share(np.arange(1, 8), 1).ravel().tolist())
    assert shares == [[1, 2, 3, 4], [5, 6, 7, 0]]
