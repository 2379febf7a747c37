"""Columns as features, checked against scikit-learn's analyzers and plain Python."""

import collections
import datetime
import re
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.feature_extraction.text import CountVectorizer

from rp_jax.core.errors import InputError
from rp_jax.data.features import (
    PART_SHIFT,
    Schema,
    featurize_frame,
    find_giveaway_columns,
    frame_feature_names,
    infer_frame_schema,
    is_frame,
    sampling,
)
from rp_jax.data.features.schema import MAX_CELL_BYTES, MAX_COLUMNS, Quantity
from rp_jax.data.features.spellings import readings_of

TEXT = infer_frame_schema(["any text"])


def named_rows(X, schema, kind):
    """Each row's features of one kind, as {name: value}."""
    rows = featurize_frame(X, schema)
    names = frame_feature_names(X, schema, np.unique(rows.ids))
    found = []
    for row in range(rows.n):
        _, ids, values = rows.between(row, row + 1).trimmed()
        assert len(set(ids)) == len(ids)
        pairs = zip(ids.tolist(), values.tolist(), strict=True)
        found.append({names[i]: v for i, v in pairs if schema.parts[i >> PART_SHIFT].kind == kind})
    return found


def frame(**columns):
    return pd.DataFrame(columns)


def taken_as(cells, name="x"):
    table = pd.DataFrame({name: cells, "zz": "constant"})
    return infer_frame_schema(table).columns[0].describe()


def random_texts(alphabet):
    random = np.random.default_rng(0)
    lengths = [0, 1, 1200, *random.integers(0, 40, 60)]
    return ["".join(random.choice(list(alphabet), length)) for length in lengths]


def test_character_ngrams_are_scikit_learns():
    texts = random_texts("abAB  \t\néŻж語😀!.")
    analyze = CountVectorizer(analyzer="char_wb", ngram_range=(2, 5)).build_analyzer()
    expected = [collections.Counter(f'text: characters "{x}"' for x in analyze(t)) for t in texts]
    assert named_rows(texts, TEXT, "characters") == expected


def test_word_ngrams_are_scikit_learns():
    texts = random_texts("abAB1_  \néŻж'!?😀")
    tokens = r"\w+(?:'\w+)*|\S"
    analyze = CountVectorizer(token_pattern=tokens, ngram_range=(1, 2)).build_analyzer()
    rows = named_rows(texts, TEXT, "words")
    for text, row in zip(texts, rows, strict=True):
        found = {" ".join(re.findall(tokens, name[7:-1])): count for name, count in row.items()}
        assert found == collections.Counter(analyze(text))


def test_words_in_other_scripts():
    hindi, chinese = named_rows(["नमस्ते दुनिया", "你好"], TEXT, "words")
    assert hindi.keys() == {'text: "नमस्ते"', 'text: "दुनिया"', 'text: "नमस्ते दुनिया"'}
    assert chinese.keys() == {'text: "你"', 'text: "好"', 'text: "你好"'}


@pytest.mark.parametrize(
    "pair",
    [
        ("Straße", "STRASSE"),
        ("é", "e\u0301"),
        ("ＡＢ", "ab"),
        ("don’t", "don't"),
        ("a\xa0b", "a b"),
        ("ПРИВЕТ ΟΔΟΣ", "привет οδος"),
        ("한", "\u1112\u1161\u11ab"),
    ],
)
def test_text_that_reads_the_same_has_the_same_features(pair):
    # Twice, because characters that have been met before take a quicker way.
    first, *others = (featurize_frame([text], TEXT) for text in 2 * pair)
    for other in others:
        np.testing.assert_array_equal(first.ids, other.ids)


def test_the_hash_never_changes():
    """Saved models hold these ids."""

    def reference(values):
        state = 0x9E3779B97F4A7C15
        for value in values:
            state = (state ^ value) * 0xBF58476D1CE4E5B9 % 2**64
            state ^= state >> 32
        return state * 0x94D049BB133111EB % 2**64 >> 17

    table = frame(city=["Łódź"], text=["Ż!"])
    schema = infer_frame_schema(table, kinds={"city": "category", "text": "text"})
    ids = featurize_frame(table, schema).ids.tolist()
    assert ids[0] == reference("łódź".encode())
    assert ids[1] == 1 << 47 | reference(map(ord, "ż"))
    assert ids[4] == 2 << 47 | reference(map(ord, " ż"))
    assert ids[:5] == [
        70103084511061,
        240986396910172,
        200559039903473,
        226872430140783,
        375681980185027,
    ]


def test_numbers_are_standard_scores_with_bounded_tails():
    x = np.random.default_rng(0).normal(50, 10, 4000)
    schema = infer_frame_schema(frame(x=x))
    rows = named_rows(frame(x=[40, 70, 100, 1e300, -np.inf, np.nan]), schema, "number")
    scores = [row.get("x", 0) for row in rows]
    np.testing.assert_allclose(scores, [-1, 2, 3 + np.log(3), 6, -6, 0], atol=0.1)
    assert named_rows(frame(x=[1, np.nan]), schema, "missing") == [{}, {"x is missing": 1}]
    with_outlier = infer_frame_schema(frame(x=[1e30, *x[1:]])).columns[0]
    assert with_outlier.scale == pytest.approx(schema.columns[0].scale, rel=0.01)
    assert with_outlier.center == pytest.approx(schema.columns[0].center, rel=0.01)


def test_bins_hold_equal_shares_and_are_named_by_their_edges():
    table = frame(x=[*(np.arange(160) + 0.5), np.nan])
    rows = named_rows(table, infer_frame_schema(table), "bin")
    counts = collections.Counter(name for row in rows for name in row)
    assert sorted(counts.values()) == [1] + [10] * 16
    assert [*rows[0], *rows[10], *rows[159]] == ["x ≤ 9.5", "9.5 < x ≤ 19.5", "x > 149.5"]


def test_categories_stay_what_they_are():
    table = frame(x=["NA", "007", "7", "", None, " Łódź ", "ŁÓDŹ", "7.0"])
    schema = infer_frame_schema(table, kinds={"x": "category"})
    names = [name for row in named_rows(table, schema, "category") for name in row]
    expected = ["x = NA", "x = 007", "x = 7", "x is empty", "x is empty", "x = Łódź", "x = Łódź"]
    assert names == [*expected, "x = 7"]


def test_codes_that_differ_in_case_or_in_a_late_digit_stay_apart():
    for cells in (["k", "K"] * 9, [2**62, 2**62 + 1] * 9):
        table = frame(x=cells)
        first, second, *_ = named_rows(table, infer_frame_schema(table), "category")
        assert first != second


N = np.arange(100)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (N / 7, "number"),
        (N % 5, "number and category"),
        (N % 2 == 0, "number and category"),
        (1_700_000_000 + N**2, "number"),
        ([f"{n / 2}%" for n in N], "number in %"),
        ([f"{n / 2} kg" for n in N], "number in kg"),
        ([*(N[1:] / 7), "broken"], "number (a cell such as 'broken' counts as missing)"),
        (pd.date_range("2024-01-01", periods=100, tz="Europe/Warsaw"), "date"),
        ([datetime.time(n % 24, 5) for n in N], "time"),
        (pd.to_timedelta(N / 3, "s"), "number"),
        ([f"{n % 30:05}" for n in N * 997], "category"),
        (pd.Categorical(["NA", "EU"] * 50), "category"),
        (pd.cut(N, 3), "category and words"),
        (["Drama|Comedy", "Drama"] * 50, "category and words"),
        ([["Drama", "Comedy"], None, []] * 9, "category and words"),
        ([f"user{n % 70}" for n in N], "category"),
        ([f"call me on {n}" for n in N], "text"),
        ([f"shop{n}.example.com" for n in N], "text"),
        (["今天天气很好我们去公园", "你好吗我很好谢谢你呀"] * 50, "text"),
        ([f"A-{n}" for n in N], "ignored (a different code in each row)"),
        ([uuid.UUID(int=int(n)) for n in N], "ignored (a different code in each row)"),
        ([None] * 9, "ignored (no values)"),
    ],
)
def test_how_a_column_is_taken(cells, expected):
    assert taken_as(cells) == expected


def test_a_counter_is_a_row_id_only_by_its_name():
    assert taken_as(N, "PassengerId") == "ignored (a different code in each row)"
    assert taken_as(N, "paid") == "number"


def test_a_small_sample_still_sees_that_sorted_ids_repeat(monkeypatch):
    monkeypatch.setattr(sampling, "_SAMPLE_ROWS", 1000)
    users = np.arange(50_000) // 10
    assert taken_as(users) == "number and category"
    assert taken_as(np.char.add("u", users.astype(str))) == "category"


def test_kinds_override_and_are_checked():
    table = frame(a=N, b=N, c=N % 3, d=N)
    schema = infer_frame_schema(
        table, kinds={"A": "text", "b": "category", "c": "number", "d": "ignore"}
    )
    assert schema.describe() == "text: a\ncategory: b\nnumber: c\nignored (as asked): d"
    assert featurize_frame(table.drop(columns="d"), schema).n == 100
    with pytest.raises(InputError, match="'words' is not one of text, category"):
        infer_frame_schema(table, kinds={"a": "words"})
    with pytest.raises(InputError, match="no column 'e'; the columns are a, b, c, d"):
        infer_frame_schema(table, kinds={"e": "text"})
    with pytest.raises(InputError, match="'v' holds lists of measurements"):
        infer_frame_schema(frame(v=[[0.5, 0.25]] * 3))


def test_a_schema_survives_json():
    table = frame(a=N / 3, b=["x", "X"] * 50, c=[f"{n},5 kg" for n in N], d=None)
    schema = infer_frame_schema(table)
    restored = Schema.from_json(schema.to_json())
    assert restored == schema
    assert hash(restored) == hash(schema)
    assert restored.describe() == schema.describe()
    assert restored.columns[2].notation == ","


NOON = datetime.datetime(2024, 1, 31, 12, tzinfo=datetime.UTC).timestamp()


@pytest.mark.parametrize(
    ("cell", "kind", "expected"),
    [
        ("1,5", "number", {",": 1.5}),
        ("0,125", "number", {",": 0.125}),
        ("1,234", "number", {".": 1234, ",": 1.234}),
        ("$1,234.50", "number", {".": 1234.5}),
        ("-1.234,5 €", "number", {",": -1234.5}),
        ("1\u202f234", "number", {"": 1234}),
        ("12,34,567", "number", {".": 1234567}),
        ("(12)", "number", {"": -12}),
        ("−１２", "number", {"": -12}),
        *[(cell, "number", {}) for cell in ("1,2,3", "1.2.3", "--1", "1_0", "e5", "$", "0x1f")],
        ("2024-01-31T17:30:00+05:30", "date", {"": NOON}),
        ("31.01.2024 12:00", "date", {"": NOON}),
        ("Jan 31, 2024 12:00 PM", "date", {"": NOON}),
        ("1/31/24 12:00", "date", {"month": NOON}),
        *[(cell, "date", {}) for cell in ("2024-02-30", "1.2.10")],
        ("12:30:15 am", "time", {"": 1815}),
    ],
)
def test_spellings(cell, kind, expected):
    assert readings_of(cell, Quantity(kind)) == expected


def test_what_counts_as_a_frame():
    strings = ["a", None]
    frames = [strings, np.array(["a"]), pd.Series(strings), frame(a=[1]), pa.table({"a": [1]})]
    assert all(map(is_frame, frames))
    assert not any(map(is_frame, [np.ones((2, 2)), [[1, 2]], np.ones(3), pd.Series([1]), "ab"]))


def test_strings_in_any_container_give_the_same_features():
    texts = ["one text", "", "another"]
    expected = featurize_frame(texts, TEXT)
    sliced = pa.chunked_array([["skipped", *texts[:1]], texts[1:]])[1:]
    for X in (np.array(texts), pd.Series(texts), sliced, ["one text", np.nan, "another"]):
        np.testing.assert_equal(featurize_frame(X, TEXT), expected)
    assert featurize_frame([], TEXT).n == 0
    assert featurize_frame(["half an emoji \ud83d"], TEXT).nnz


def test_limits():
    with pytest.raises(InputError, match="16,001 columns are more than the limit"):
        infer_frame_schema(pd.DataFrame(np.zeros((1, MAX_COLUMNS + 1))))
    with pytest.raises(InputError, match="X: row 1: column 'text': the cell is longer than 8 MiB"):
        featurize_frame(["", "x" * (MAX_CELL_BYTES + 1)], TEXT)


def test_giveaway_columns():
    random = np.random.default_rng(0)
    amount = random.normal(size=1000)
    is_fraud = amount > 1.5
    table = frame(
        amount=amount,
        estimate=amount + random.normal(size=1000),
        refund=np.where(is_fraud, random.normal(size=1000), np.nan),
        status=np.where(is_fraud, "closed", "open"),
        user=[f"u{n}" for n in random.integers(0, 5000, 1000)],
    )
    schema = infer_frame_schema(table)
    X = featurize_frame(table, schema)
    leaks = ["amount", "refund", "status"]
    assert find_giveaway_columns(schema, X, np.where(is_fraud, "fraud", "fine")) == leaks
    assert find_giveaway_columns(schema, X, np.exp(amount)) == ["amount"]
    assert find_giveaway_columns(schema, X, random.integers(0, 2, 1000)) == []
    flags = np.stack([random.integers(0, 2, 1000), is_fraud], axis=1).astype(np.float32)
    flags[::7] = np.nan
    assert find_giveaway_columns(schema, X, flags) == leaks


def test_a_date_gives_its_weekday_month_and_hour():
    seconds = np.random.default_rng(0).integers(-(10**9), 4 * 10**9, 200).tolist()
    start = datetime.datetime(1970, 1, 1)
    times = [start + datetime.timedelta(seconds=x) for x in seconds]
    X = frame(at=[*map(str, times), ""])
    expected = [
        {f"at is on a {t:%A}": 1, f"at is in {t:%B}": 1, f"at is in the hour from {t.hour}:00": 1}
        for t in times
    ]
    assert named_rows(X, infer_frame_schema(X), "calendar") == [*expected, {}]


@pytest.mark.parametrize("cell", ["$-", "$ -", "$   -", "- €"])
def test_an_accountants_dash_is_zero(cell):
    assert readings_of(cell, Quantity("number")) == {"": 0}
