"""Configs and estimators with a scheme, a module, a loss or data of the user's."""

import functools
import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx

import rp_jax as rp
from rp_jax.estimators import RPClassifier
from rp_jax.pipeline.config import updated
from rp_jax.pipeline.loading import load_data
from tests.runs import assert_same_run, stopped
from tests.support import documents, libsvm_text, rp_jax

X, Y = documents(400, d=200)
NEW, TRUTH = documents(100, d=200, seed=1)


class Signs(rp.Projection):
    def rows(self, ids):
        def row(i):
            return jax.random.rademacher(jax.random.fold_in(self.seed, i), (self.k,), jnp.float32)

        return jax.vmap(row)(ids) / self.k**0.5


class Buckets(rp.SparseProjection):
    def entries(self, ids):
        return ids[:, None] % self.k, jnp.ones((len(ids), 1))


def sparse_module(d, outputs, rngs):
    layers = rp.FineTunedProjection(d, 16, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
    return nnx.Sequential(*layers, nnx.Linear(16, outputs, rngs=rngs))


def dense_module(d, outputs, rngs):
    return nnx.Linear(d, outputs, param_dtype=jnp.bfloat16, rngs=rngs)


def hinge(outputs, targets, scale=1):
    return scale * optax.hinge_loss(outputs[:, 0], 2 * targets - 1)


def source():
    return {"train": (X, Y), "test": (NEW, TRUTH)}


def config_of(start, fields):
    common = {"data.source": source, "train.epochs": 8, "train.refit": False, "verbose": False}
    rates = {"train.optimizer": "adam", "train.learning_rate": 0.01}
    return updated(start(), common | rates | fields)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


SIZES = {"projection.dim": 128, "model.hidden": (16,), "init.scheme": Signs}
TUNED = {
    "projection.optimizer": "adagrad",
    "projection.learning_rate": 0.1,
    "projection.init_scale": 0.5,
}
CODE = {
    "fixed scheme": SIZES | {"projection.scheme": Signs, "projection.mode": "fixed"},
    "tuned scheme": SIZES | TUNED | {"projection.scheme": Buckets},
    "module": {"model.module": sparse_module, "projection.learning_rate": 0.1, "train.loss": hinge},
    "dense module": {"model.module": dense_module},
}


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("fixed scheme", rp.paper_config),
        ("tuned scheme", rp.default_config),
        ("module", rp.paper_config),
        ("module", rp.default_config),
        ("dense module", rp.paper_config),
    ],
)
def test_a_run_learns_and_its_model_loads_only_with_the_code(name, start):
    config = config_of(start, CODE[name])
    results = rp.run(config, "w")
    assert results.get("network_test_error", results["test_error"]) < 0.25
    argument = name.split()[-1]
    with pytest.raises(rp.InputError, match=rf"rp_jax\.load\(workdir, {argument}=\.\.\.\)"):
        rp.load("w")
    model = rp.load("w", **{argument: config.model.module or config.projection.scheme})
    log_p = model.predict_log_proba(NEW)[np.arange(100), TRUTH]
    assert -log_p.mean() == pytest.approx(results["test_loss"], rel=1e-4)
    assert rp.run(config, "w") == results


def test_the_loss_is_what_the_default_network_minimises():
    fields = {
        "train.loss": functools.partial(hinge, scale=1000),
        "train.epochs": 1,
        "model.skip": 0,
    }
    rp.run(config_of(rp.default_config, fields), "w")
    assert 300 < float(Path("w/curve.csv").read_text().split()[1].split(",")[1]) < 1200
    with pytest.raises(rp.InputError, match=r"train\.loss was"):
        rp.run(config_of(rp.default_config, fields | {"train.loss": hinge}), "w")


def test_a_module_with_dropout_resumes_exactly(stop_after):
    rp.run(config := config_of(rp.paper_config, CODE["module"]), "whole")
    stop_after(15)
    stopped(config)
    rp.run(config, "w")
    assert_same_run("w", "whole", atol=1e-6)


def test_a_module_that_was_edited_never_replaces_its_finished_model():
    fields = {"model.module": lambda *sizes: dense_module(*sizes)}
    rp.run(config_of(rp.paper_config, fields), "w")
    before = Path("w/model.npz").read_bytes()
    fields = {"model.module": lambda *sizes: sparse_module(*sizes)}
    with pytest.raises(rp.InputError, match="this module has other weights"):
        rp.run(config_of(rp.paper_config, fields), "w")
    assert Path("w/model.npz").read_bytes() == before


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model.module": dense_module, "projection.l2": 0.1}, "without an rp.SparseParam"),
        ({"model.module": dense_module, "model.hidden": (8,)}, "model.hidden has no effect"),
        ({"model.module": lambda d, _, rngs: nnx.Linear(d, 5, rngs=rngs)}, r"must give \[n, 1\]"),
        ({"model.module": lambda d, outputs, rngs: None}, "must return an NNX module"),
        ({"model.module": "os.getcwd"}, "must be a function"),
        ({"train.loss": lambda outputs, _: outputs.sum()}, "one number a row"),
        ({"data.source": lambda: X}, r"must return \(X, y\)"),
        ({"data.source": lambda: (X, Y[1:])}, "400 rows, but labels of shape"),
        ({"data.ignore": "id"}, "gives no data frame"),
        (
            {
                "data.source": lambda: {"train": (X, Y), "validation": (NEW, TRUTH)},
                "train.validation_share": 0.3,
            },
            "comes with validation rows",
        ),
    ],
)
def test_wrong_code_is_refused_with_the_cause(fields, cause):
    with pytest.raises(rp.InputError, match=cause):
        rp.run(config_of(rp.default_config, fields), "w")


CONFIG_FILE = """
import rp_jax as rp
from tests.test_own_code import CODE, config_of

def get_config():
    return config_of(rp.paper_config, CODE["fixed scheme"])
"""


def test_the_commands_take_the_code_from_the_config_file(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("code").mkdir()
    Path("code/beside_the_config.py").write_text(CONFIG_FILE)
    Path("code/mine.py").write_text("from beside_the_config import get_config")
    Path("new.svm").write_text(libsvm_text(NEW))
    rp.run(config_of(rp.paper_config, CODE["fixed scheme"]), "w")
    with pytest.raises(SystemExit, match=r"Signs.*--config"):
        rp_jax("predict", "w", "new.svm")
    rp_jax("predict", "w", "new.svm", "--config", "code/mine.py", "--output", "p.csv")
    written = np.loadtxt("p.csv", delimiter=",", skiprows=1)[:, 1:]
    np.testing.assert_allclose(written, rp.load("w", scheme=Signs).predict_proba(NEW), atol=1e-6)
    with pytest.raises(rp.InputError, match="gives another matrix"):
        rp.load("w", scheme=Buckets)


def buckets(key, d, k, width=1):
    class Several(rp.SparseProjection):
        def entries(self, ids):
            return (ids[:, None] + jnp.arange(width)[None]) % self.k, jnp.ones((len(ids), width))

    return Several(key, d, k)


def test_a_schemes_forgotten_option_is_named_and_the_model_is_not_called_damaged():
    scheme = {"projection.scheme": functools.partial(buckets, width=2), "train.epochs": 1}
    rp.run(config_of(rp.paper_config, SIZES | scheme), "w")
    with pytest.raises(rp.InputError, match=r"buckets.*width.*2"):
        rp.load("w")
    with pytest.raises(rp.InputError, match="same code with the same options"):
        rp.load("w", scheme=buckets)


def test_an_estimator_takes_a_scheme_and_pickles_with_it():
    options = {"hidden_layer_sizes": (16,), "epochs": 3, "config": {"train.refit": False}}
    estimator = RPClassifier(128, scheme=Signs, **options).fit(X, Y)
    assert estimator.score(NEW, TRUTH) > 0.85
    copy = pickle.loads(pickle.dumps(estimator))
    assert isinstance(copy.model_.network.projection.projection.get_value(), Signs)
    np.testing.assert_array_equal(copy.predict_proba(NEW), estimator.predict_proba(NEW))


def test_a_sources_label_columns_are_matched_by_name():
    labels = pd.DataFrame({"a": Y, "b": 1 - Y})
    parts = {"train": (X, labels), "test": (X, labels[["b", "a"]])}
    data = load_data(config_of(rp.default_config, {"data.source": lambda: parts}))
    np.testing.assert_array_equal(data.test.y, labels)
