"""Training, predicting and evaluating from tables, end to end."""

import contextlib
import csv
import io
import json
import re

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, mean_squared_error

import rp_jax as rp
from rp_jax import cli
from tests.support import QUICK_FLAGS, answers_line_by_line, refused, rp_jax

FLAGS = *QUICK_FLAGS, "--config.train.refit=False"


def claims(n, seed):
    """A claim is fraud if its note says "urgent". Its cost follows its city and its size."""
    rng = np.random.default_rng(seed)
    is_fraud, city = rng.random(n) < 0.3, rng.choice(["Łódź", "NA", "007", "<b>Oslo"], n)
    size = rng.standard_normal(n).round(3)
    words = rng.choice(["roof", "car", "leak", "glass", "door", "fire", "hail", "bike"], (n, 5))
    words = words.astype(object)
    words[is_fraud, 2] = "urgent"
    return pd.DataFrame(
        {
            "id": [f"c{seed}-{i}" for i in range(n)],
            "note": [" ".join(row) for row in words],
            "city": city,
            "size": size,
            "outcome": np.where(is_fraud, "fraud", "honest"),
            "cost": np.round(1000 + 100 * size + 300 * (city == "<b>Oslo")).astype(int),
        }
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has train.csv, test.csv, and in `classes` a model of their outcome."""
    folder = tmp_path_factory.mktemp("tables")
    claims(400, 0).to_csv(folder / "train.csv", index=False)
    claims(100, 1).to_csv(folder / "test.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RP_JAX_DATA", str(folder / "cache"))
        train(folder, folder / "classes", "--label", "outcome", "--ignore", "cost")
    return folder


def train(folder, workdir, *options):
    files = folder / "train.csv", "--test", folder / "test.csv", "--workdir", workdir
    rp_jax("train", *files, *FLAGS, *options)
    return json.loads((workdir / "results.json").read_text())


def printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        rp_jax(*arguments)
    return out.getvalue()


def predicted(*arguments):
    return pd.read_csv(io.StringIO(printed("predict", *arguments)), keep_default_na=False)


def test_classes_and_their_figures_are_those_of_the_saved_model(folder):
    results = json.loads((folder / "classes/results.json").read_text())
    out, test = predicted(folder / "classes", folder / "test.csv"), claims(100, 1)
    assert list(out) == ["label", "p(fraud)", "p(honest)"]
    assert out["label"].tolist() == test["outcome"].tolist()
    assert results["test_loss"] == pytest.approx(log_loss(test["outcome"], out["p(honest)"]), 1e-3)
    assert results["positive_class"] == "fraud"
    assert {"network_test_loss", "baseline_test_loss"} < set(results)
    in_python = rp.load(folder / "classes").predict_proba(test)
    np.testing.assert_allclose(in_python, out.iloc[:, 1:], atol=1e-6)


def test_tomorrows_file_is_matched_by_name(folder, tmp_path):
    test = claims(100, 1)
    other = test[["size", "city", "note"]].rename(columns=str.upper).assign(extra=1)
    other.to_csv(tmp_path / "other.csv", index=False, sep=";", decimal=",", encoding="utf-8-sig")
    other.to_parquet(tmp_path / "other.parquet")
    expected = predicted(folder / "classes", folder / "test.csv")
    for name in ("other.csv", "other.parquet"):
        pd.testing.assert_frame_equal(predicted(folder / "classes", tmp_path / name), expected)
    test.drop(columns="city").to_csv(tmp_path / "short.csv", index=False)
    assert "'city'" in refused("predict", folder / "classes", tmp_path / "short.csv")
    assert "'outcome'" in refused("evaluate", folder / "classes", tmp_path / "other.csv")


def test_a_column_whose_codes_have_changed_is_named(folder, tmp_path, capsys):
    predicted(folder / "classes", folder / "test.csv")
    assert "Column" not in capsys.readouterr().err
    test = claims(100, 1)
    test.loc[:79, "city"] = "C1"
    test.to_csv(tmp_path / "recoded.csv", index=False)
    predicted(folder / "classes", tmp_path / "recoded.csv")
    assert re.search("Column 'city' .* in 80% of the rows", capsys.readouterr().err)


def test_ordinary_mistakes_get_advice(folder, tmp_path):
    output = "--output", tmp_path / "p.xlsx"
    assert ".csv" in refused("predict", folder / "classes", folder / "test.csv", *output)
    options = "--label", "cost", "size", "--task", "regression", "--workdir", tmp_path / "w"
    assert "one model for each" in refused("train", folder / "train.csv", *options)
    with pytest.raises(rp.InputError, match=r"iloc\[\[0\]\]"):
        rp.load(folder / "classes").predict(claims(5, 1).iloc[0])


def test_kept_columns_come_last_and_stay_text(folder, tmp_path):
    ids = ["007", "=SUM(A1)", 'a,"b"\nc', "-5", ""]
    claims(5, 1).assign(id=ids, label="old").to_csv(path := tmp_path / "new.csv", index=False)
    text = printed("predict", folder / "classes", path, "--keep", "ID", "label")
    header, *rows = csv.reader(io.StringIO(text))
    assert header[3:] == ["ID", "input_label"]
    assert [row[3] for row in rows] == ["007", "'=SUM(A1)", 'a,"b"\nc', "-5", ""]
    assert "'absent'" in refused("predict", folder / "classes", path, "--keep", "absent")


def test_a_test_label_that_training_lacks_is_an_error_and_is_named(folder, tmp_path):
    test = claims(100, 1)
    test.loc[:1, "outcome"] = "withdrawn"
    test.to_csv(tmp_path / "odd.csv", index=False)
    results = json.loads(printed("evaluate", folder / "classes", tmp_path / "odd.csv", "--json"))
    assert (results["test_error"], results["unseen_labels"]) == (0.02, ["withdrawn"])
    assert "withdrawn" in printed("evaluate", folder / "classes", tmp_path / "odd.csv")


def test_whole_numbers_by_regression_with_features_named_in_the_report(folder, tmp_path):
    results = train(folder, tmp_path, "--label", "cost", "--task", "regression")
    out = predicted(tmp_path, folder / "test.csv")
    assert list(out) == ["label"]
    error = mean_squared_error(claims(100, 1)["cost"], out["label"])
    assert results["test_loss"] == pytest.approx(error, rel=1e-3)
    assert results["test_r2"] > 0.95
    report = (tmp_path / "report.html").read_text()
    assert "city = &lt;b&gt;Oslo" in report
    assert "projection of all those features" in report
    assert "<b>" not in report
    assert "note: &#34;urgent&#34;" in (folder / "classes/report.html").read_text()


def test_several_labels_with_some_unknown(tmp_path):
    for name, table in (("train", claims(400, 0)), ("test", claims(100, 1))):
        truth = np.c_[table.pop("outcome") == "fraud", table.pop("cost") > 1100].astype(float)
        truth[::4, 0] = truth[1::5, 1] = np.nan
        table[["fraud", "dear"]] = truth
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    results = train(tmp_path, tmp_path / "w", "--label", "fraud", "--label", "dear")
    out, is_known = predicted(tmp_path / "w", tmp_path / "test.csv"), ~np.isnan(truth)
    assert list(out) == ["p(fraud)", "p(dear)"]
    loss = log_loss(truth[is_known], out.to_numpy()[is_known])
    assert results["test_loss"] == pytest.approx(loss, rel=1e-3)
    assert results["test_auc"] > 0.95
    assert "yes rows" in printed("evaluate", tmp_path / "w", tmp_path / "test.csv")


def test_training_says_what_it_made_of_whole_numbers(tmp_path, capsys):
    table = claims(60, 0)[["size"]].assign(label=np.arange(60) % 3)
    table.to_csv(tmp_path / "train.csv", index=False)
    table.assign(label=[7] + [1] * 59).to_csv(tmp_path / "test.csv", index=False)
    train(tmp_path, tmp_path / "w", "--validation", tmp_path / "test.csv", "--config.verbose=True")
    said = capsys.readouterr().err
    assert "taken as 3 classes. If they are amounts, add --task regression" in said
    assert "Left out: 1 of the rows" in said


def test_groups_and_own_validation_rows_show_what_new_customers_would_give(tmp_path):
    for name, n, seed in (("train", 400, 0), ("test", 200, 1)):
        customer = 1000 * seed + np.arange(n) // 4
        table = claims(n, seed).drop(columns="cost").assign(customer=customer)
        table["outcome"] = np.random.default_rng(seed).choice(["+1", "-1"], n // 4).repeat(4)
        table["address"] = [f"a{number}" for number in customer]
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    label = "--label", "outcome"
    grouped = train(tmp_path, tmp_path / "a", *label, "--group", "customer", "--positive", "-1")
    assert grouped["validation_error"] > 0.25  # A random split would say nearly 0.
    assert grouped["positive_class"] == "-1"
    rows = printed("predict", tmp_path / "a", tmp_path / "train.csv").split()
    assert rows[0] == "label,p(+1),p(-1)"
    assert {row.split(",")[0] for row in rows[1:]} <= {"+1", "-1"}
    own = train(tmp_path, tmp_path / "b", *label, "--validation", tmp_path / "test.csv")
    assert own["validation_rows"] == 200
    assert own["validation_loss"] == pytest.approx(own["test_loss"], rel=1e-3)


def test_training_says_how_it_took_each_column_and_which_gives_the_label_away(tmp_path, capsys):
    table = claims(400, 0)
    table.assign(paid=table["outcome"] == "honest").to_csv(tmp_path / "train.csv", index=False)
    kinds = "--text", "city", "--category", "size", "--number", "cost", "--ignore", "note", "id"
    options = "--label", "outcome", *kinds, "--workdir", tmp_path / "w", "--config.verbose=True"
    rp_jax("train", tmp_path / "train.csv", *FLAGS, *options)
    said = capsys.readouterr().err
    assert re.search("category: .*size", said)
    for line in ("text: city", "number: cost", "(as asked): id, note"):
        assert line in said
    assert said.count("gives the label away") == said.count("'paid' alone gives") == 1


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("train --label y a.csv --workdir w", {"path": ["a.csv"], "labels": ["y"]}),
        ("train --workdir w --label x y a.csv m", {"path": ["a.csv", "m"], "labels": ["x", "y"]}),
        ("train --label m --ignore id - --workdir w", {"path": ["-"], "labels": ["m"]}),
        ("train a.csv --ignore id m --workdir w", {"path": ["a.csv"], "ignore": ["id", "m"]}),
        ("predict --keep id m a.csv", {"workdir": "m", "files": ["a.csv"], "keep": ["id"]}),
        ("predict m --keep id x a.csv", {"files": ["a.csv"], "keep": ["id", "x"]}),
        ("predict m a.csv --keep id --keep x m", {"files": ["a.csv"], "keep": ["id", "x", "m"]}),
    ],
)
def test_a_list_of_columns_leaves_the_files_alone(line, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").touch()
    (tmp_path / "m").mkdir()
    parsed = {}
    monkeypatch.setattr(cli, "_run", lambda _, arguments: parsed.update(arguments))
    rp_jax(*line.split())
    assert {name: parsed[name] for name in expected} == expected


@pytest.mark.parametrize("option", ["label", "group", "text", "category", "number", "ignore"])
def test_options_about_columns_need_a_table_with_that_column(option, folder, tmp_path):
    (tmp_path / "a.svm").write_text("1 1:1\n0 2:1\n")
    np.savez(tmp_path / "a.npz", X=np.eye(2), y=[0, 1])
    options = f"--{option}", "absent", "--workdir", tmp_path / "w"
    for name in ("a.svm", "a.npz"):
        assert "only a table" in refused("train", tmp_path / name, *options)
    assert "'absent'" in refused("train", folder / "train.csv", "--label", "outcome", *options)
    assert not (tmp_path / "w").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "--label"),
        ("--label outcome --text city --ignore city", "both text and ignore"),
        ("--label outcome --ignore outcome", "is the label"),
        ("--label outcome --group outcome", "twice"),
        ("--label outcome --positive other", "fraud, honest"),
        ("--label outcome --task regression", "outcome"),
        ("--label size --positive 1", "two classes"),
        ("--label size --config.train.class_weights=balanced", "one class a row"),
        ("--label outcome city", "0 or 1"),
    ],
)
def test_options_that_do_not_fit_the_table(options, cause, folder, tmp_path):
    arguments = "train", folder / "train.csv", "--workdir", tmp_path / "w", *FLAGS
    assert cause in refused(*arguments, *options.split())


def test_each_line_of_a_pipe_is_answered_before_the_next_arrives(folder):
    header, *lines = (folder / "test.csv").read_text().splitlines(keepends=True)[:4]
    answers = answers_line_by_line(folder / "classes", [header + lines[0], *lines[1:]])
    assert [answer.split(",")[0] for answer in answers] == claims(100, 1)["outcome"][:3].tolist()
