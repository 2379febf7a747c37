"""A field that is set either has an effect on the run, or is refused."""

import pytest

import rp_jax as rp
from experiments.accuracy import ABLATIONS
from rp_jax.pipeline.config import completed, from_file, updated, validated, with_flags
from rp_jax.pipeline.effects import check_effects, without_leftovers
from tests.support import CONFIG_FILES, documents, libsvm_text, quick_config

STARTS = {
    "default": rp.default_config(),
    **{kind: rp.paper_config(kind) for kind in ("projection", "resnet", "dbn")},
}


def config_of(start, flags):
    return validated(with_flags(STARTS[start], [f"--config.{flag}" for flag in flags.split()]))


@pytest.mark.parametrize(
    ("start", "flags"),
    [
        ("default", "model.depth=20"),
        ("default", "model.visible=binary"),
        ("default", "data.train_days=5"),
        ("default", "synthetic.rows=100"),
        ("default", "pretrain.learning_rate=0.1"),
        ("default", "init.gamma=0.3"),
        ("default", "train.nesterov=True"),
        ("default", "projection.mode=fixed projection.batch_norm=True"),
        ("default", "projection.mode=fixed projection.update_share=0.5"),
        ("default", "projection.mode=fixed features.dropout=0.3"),
        ("default", "projection.scheme=li projection.pairs=4"),
        ("default", "projection.scheme=li projection.nonzeros=2"),
        ("default", "projection.update_share=0 projection.learning_rate=0.5"),
        ("default", "model.hidden=() model.hidden_dropout=0.5"),
        ("default", "data.validation_path=x train.validation_share=0.3"),
        ("default", "data.name=url data.test_path=x"),
        ("default", "data.name=kdda data.path=x data.mirror=y"),
        ("default", "data.name=synthetic data.path=x"),
        ("projection", "model.skip=0.5"),
        ("projection", "features.label_counts=False"),
        ("resnet", "projection.dim=1000"),
        ("resnet", "model.hidden=(8,)"),
        ("resnet", "train.momentum_epochs=3"),
        ("resnet", "data.name=cifar10 data.test_path=x"),
        ("dbn", "linear=baseline"),
        ("dbn", "model.augment=False"),
        ("dbn", "data.group=user"),
    ],
)
def test_the_last_of_these_has_no_effect_and_is_refused(start, flags):
    *others, last = flags.split()
    check_effects(config_of(start, " ".join(others)))
    with pytest.raises(rp.InputError, match=f"^{last.partition('=')[0]} has no effect"):
        check_effects(config_of(start, flags))


@pytest.mark.parametrize(
    ("start", "flags"),
    [
        ("default", "model.hidden=() train.epochs=3 train.learning_rate=0.1"),
        ("default", "projection.mode=fixed projection.dim=1000 features.dropout=0"),
        ("default", "projection.optimizer=sgd train.momentum_end=0.99"),
        ("default", "projection.scheme=li model.skip=0.5 projection.update_share=0.5"),
        ("default", "model.kind=resnet model.depth=20 data.test_path=x data.validation_path=y"),
        ("projection", "projection.mode=fixed projection.scheme=srht projection.density=0.1"),
        ("projection", "model.kind=dbn pretrain.epochs=1 init.scheme=count_sketch init.gamma=0.3"),
        ("projection", "train.optimizer=adam data.name=url data.train_days=3 data.mirror=x"),
    ],
)
def test_fields_with_an_effect_are_accepted(start, flags):
    config = config_of(start, flags)
    assert check_effects(config) is check_effects(completed(config, {})) is None


@pytest.mark.parametrize("path", CONFIG_FILES, ids=lambda path: path.stem)
def test_a_flag_may_turn_off_what_a_shipped_config_tunes(path):
    check_effects(base := from_file(str(path)))
    changes = {"pretrain.epochs": 0, "data.name": "file", "data.source": None}
    changes |= {"projection.mode": "fixed"} if base.model.kind == "projection" else {}
    config = without_leftovers(updated(base, changes), base)
    check_effects(config)
    assert config.train == base.train
    with pytest.raises(rp.InputError, match=r"pretrain\.l2 has no effect"):
        check_effects(without_leftovers(updated(base, changes | {"pretrain.l2": 0.5}), base))


def test_small_data_keeps_a_share_that_was_set_and_a_papers_layer_takes_a_skip(tmp_path):
    (path := tmp_path / "rows.svm").write_text(libsvm_text(*documents(400)))
    config = quick_config(data__path=path, train__epochs=1, train__validation_share=0.05)
    changes = {"projection.scheme": "count_sketch", "model.skip": 1.0}
    results = rp.run(updated(config, changes), tmp_path / "w")
    assert results["validation_rows"] == 5 * 20
    assert results["network_validation_error"] < 0.1  # One epoch alone leaves it near a half.


@pytest.mark.parametrize("title", ABLATIONS)
def test_every_ablation_of_the_accuracy_experiment_has_an_effect(title):
    assert check_effects(config_of("default", " ".join(ABLATIONS[title]))) is None


def test_setting_the_hidden_dropout_brings_a_hidden_layer():
    suggested = {"model.hidden": ()}
    assert completed(config_of("default", ""), suggested).model.hidden == ()
    assert completed(config_of("default", "model.hidden_dropout=0.2"), suggested).model.hidden


def test_a_config_file_must_return_a_config(tmp_path):
    (file := tmp_path / "mine.py").write_text("def get_config():\n    pass\n")
    with pytest.raises(rp.InputError, match="must return a config"):
        from_file(str(file))
