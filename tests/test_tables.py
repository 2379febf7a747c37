"""Reading tables as people save them."""

import bz2
import csv
import gzip
import io
import lzma
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from rp_jax.core.errors import InputError
from rp_jax.core.sparse import Csr
from rp_jax.data.features import batches, encoding, featurize_frame, infer_frame_schema, sampling
from rp_jax.data.readers.tables import feature_names, infer_schema, is_table, stream_table


def example(n=40):
    random = np.random.default_rng(0)
    words = ["claim", "your", "prize", "a,b", 'say "hi"', "two\nlines", "Łódź", "#1", "it's", "😀"]
    return pd.DataFrame(
        {
            "message": [" ".join(random.choice(words, 6)) for _ in range(n)],
            "region": random.choice(["NA", "007", "Łódź", None], n),
            "price": np.round(random.normal(0, 2000, n), 2),
            "units": random.choice([3, 1500, np.nan], n),
            "member": random.random(n) < 0.5,
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 300, n), "D"),
            "label": random.choice(["spam", "ham"], n),
        }
    )


TABLE = example()
CSV = TABLE.to_csv(index=False)


@pytest.fixture
def write(tmp_path):
    def write(content, name="t.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(batches, "BATCH_ROWS", 7)
    monkeypatch.setattr(encoding, "_SPAN_TEXT_BYTES", 100)


def read(paths, schema=None, need_labels=True, **options):
    schema = schema or infer_schema(paths, **options)
    blocks = list(stream_table(paths, schema, need_labels=need_labels))
    return Csr.concatenate([b.X for b in blocks]), np.concatenate([b.y for b in blocks])


def assert_reads_as_table(paths):
    """Both the schema and the rows, against those of the data frame."""
    features = TABLE.drop(columns="label")
    schema, expected = infer_schema(paths), infer_frame_schema(features)
    assert schema.parts == expected.parts
    X, y = read(paths, schema)
    np.testing.assert_equal(X, featurize_frame(features, expected))
    assert y.tolist() == TABLE.label.tolist()


def pipe(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(content))))


def as_json(**options):
    return TABLE.to_json(orient="records", date_format="iso", **options)


SAVED = {
    "plain.csv": lambda: CSV,
    "no_suffix": lambda: CSV,
    "[a]*'?.csv": lambda: CSV,
    "t.csv.gz": lambda: gzip.compress(CSV.encode()),
    "t.csv.bz2": lambda: bz2.compress(CSV.encode()),
    "t.tsv.xz": lambda: lzma.compress(TABLE.to_csv(index=False, sep="\t").encode()),
    "bom.csv": lambda: TABLE.to_csv(index=False, lineterminator="\r\n").encode("utf-8-sig"),
    "utf16.txt": lambda: TABLE.to_csv(index=False, sep="\t").encode("utf-16"),
    "german.csv": lambda: TABLE.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y"),
    "american.csv": lambda: TABLE.to_csv(index=False, date_format="%m/%d/%Y"),
    "quoted.csv": lambda: TABLE.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "index.csv": lambda: TABLE.to_csv(),
    "title.csv": lambda: f"sep=,\nSales, by day\n\n{CSV}\n,,,,,,\n",
    "whole.csv": lambda: TABLE.astype({"units": "Int64", "member": int}).to_csv(index=False),
    "t.parquet": lambda: TABLE.to_parquet(),
    "t.parquet.gz": lambda: gzip.compress(TABLE.astype({"region": "category"}).to_parquet()),
    "t.jsonl": lambda: as_json(lines=True),
    "t.json": lambda: as_json(indent=2),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_format_gives_the_features_of_the_data_frame(name, write):
    path = write(SAVED[name](), name)
    assert is_table(path)
    assert_reads_as_table(path)


@pytest.mark.parametrize("name", ["plain.csv", "american.csv", "t.parquet", "t.jsonl"])
def test_batch_sizes_change_nothing(name, write, small_batches):
    assert_reads_as_table(write(SAVED[name](), name))


def test_parts_may_differ_in_format_and_in_the_order_and_case_of_columns(write):
    second = TABLE[15:].iloc[:, ::-1].rename(columns=lambda name: f" {name.upper()} ")
    first = write(TABLE[:15].to_parquet(), "part-0")
    assert_reads_as_table([first, write(second.to_csv(index=False))])
    assert_reads_as_table(write(TABLE[:15].to_csv(index=False) + TABLE[15:].to_csv(index=False)))


@pytest.mark.parametrize("name", ["plain.csv", "t.csv.gz", "t.parquet"])
def test_standard_input(name, monkeypatch, write):
    content = write(SAVED[name]()).read_bytes()
    pipe(monkeypatch, content)
    assert is_table("-")
    assert_reads_as_table("-")
    assert is_table("-")
    schema = infer_schema("-")
    pipe(monkeypatch, content)
    assert read("-", schema)[1].tolist() == TABLE.label.tolist()


@pytest.mark.parametrize(
    "messages",
    [
        ["Title\n\nid,text\n1,a\n", '2,"b\nc"\n', "3,d\r\n"],
        ["id\ttext\n1\ta\n", '2\t"b\nc"\n', '3\t"d" e\n'],
        [f'{{"id": {n}, "text": "a"}}\n' for n in (1, 2, 3)],
    ],
    ids=["csv", "tsv", "json"],
)
def test_each_row_of_a_pipe_is_answered_before_the_next_is_written(messages, monkeypatch):
    read_end, write_end = os.pipe()
    blocks = stream_table("-", infer_frame_schema(["any text"]), need_labels=False, keep=["id"])
    with (
        os.fdopen(read_end) as stdin,
        ThreadPoolExecutor(1) as pool,
        os.fdopen(write_end, "wb", buffering=0) as writer,
    ):
        monkeypatch.setattr(sys, "stdin", stdin)
        for number, message in enumerate(messages, 1):
            writer.write(message.encode())
            assert pool.submit(next, blocks).result(timeout=60).kept == {"id": [str(number)]}


@pytest.mark.parametrize(
    "content",
    ["1 2:3 4:5\n", "# a, b\nspam 2:3\n", "1,5 2:3\n", "spam\nham 1:2\n", "1 |a b:2\n", "1 2 3\n"],
)
def test_other_formats_are_not_tables(content, write):
    assert not is_table(write(content, "rows.txt"))


def test_libsvm_text_is_not_a_table_whatever_its_name(write):
    assert not is_table(write("1 2:3 4:5\n", "rows.csv"))


def kept(path, *names, schema=None):
    schema = schema or infer_frame_schema(["any text"])
    blocks = list(stream_table(path, schema, need_labels=False, keep=names))
    return [[cell for block in blocks for cell in block.kept[name]] for name in names]


@pytest.mark.parametrize("separator", ",;\t")
def test_random_cells_come_back_as_written(separator, write, small_batches):
    random = np.random.default_rng(0)
    cells = ["".join(random.choice(list("ab\"',;\t\n\\#é"), n % 6)) for n in range(300)]
    table = pd.DataFrame({"id": [f"{n:03}" for n in range(300)], "text": cells})
    path = write(table.to_csv(index=False, sep=separator))
    assert kept(path, "id", "TEXT") == [table.id.tolist(), cells]


def test_quotes_in_unquoted_tsv_join_no_rows(write):
    texts = ['"Hi" she said', '"unclosed', 'five feet 2"', '"again', "last"]
    path = write("id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
    assert kept(path, "text") == [texts]


def test_one_column_keeps_blank_lines_and_bare_commas(write):
    path = write('text\nhi, you\n\n"two\nlines"\ntext\n\n')
    assert kept(path, "text") == [["hi, you", "", "two\nlines", "text", ""]]
    assert kept(write("id,text\n1,a\n,\n2,b\n"), "id") == [["1", "", "2"]]


def test_json_rows_may_omit_keys_and_nest(write, small_batches):
    lines = '{"text": "a"}\n' * 8 + '{"user": {"age": 3}, "tags": ["x", 1]}\n'
    columns = kept(write(lines, "t.jsonl"), "text", "user.age", "tags")
    assert [column[-2:] for column in columns] == [["a", ""], ["", "3"], ["", "x|1"]]


def test_json_keys_may_change_case(write):
    lines = '{"text": "a"}\n{"Text": "b", "x": 1, "X": 2}\n{"TEXT ": "c", "X": 3}\n'
    columns = kept(write(lines, "t.jsonl"), "text", "x", "X")
    assert columns == [["a", "b", "c"], ["", "1", ""], ["", "2", "3"]]
    with pytest.raises(InputError, match=r"t\.jsonl:4: two keys differ only in letter case"):
        kept(write(lines + '{"text": "d", "Text": "e"}\n', "t.jsonl"), "text")
    with pytest.raises(InputError, match=r"t\.jsonl:1: expected a JSON object"):
        kept(write("// exported today\n" + lines, "t.jsonl"), "text")


def test_a_name_may_hold_a_line_end(write):
    assert kept(write('"order\nid",text\n1,a\n'), "order id") == [["1"]]


def test_lines_above_the_only_name_are_not_dropped(write):
    with pytest.raises(InputError, match=":2: the column names come after what looks like a row"):
        kept(write("call me\ntext\nlater\n"), "text")


def test_a_column_may_be_floats_in_one_part_and_text_in_the_next(write):
    first = write(pd.DataFrame({"x": [0.5, np.nan], "label": "a"}).to_parquet(), "part-0")
    parts = [first, write("x,label\n2.5,b\n"), first]
    whole = write("x,label\n0.5,a\n,a\n2.5,b\n0.5,a\n,a\n", "whole.csv")
    assert infer_schema(parts) == infer_schema(whole)
    np.testing.assert_equal(read(parts), read(whole))


def labels_of(write, cells, separator=",", others="1"):
    lines = [f"x{separator}label", *(f"{others}{separator}{cell}" for cell in cells)]
    return read(write("\n".join(lines)))[1].tolist()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "-1", "2.0", "1e3"], [1, -1, 2, 1000]),
        (["007", "7"], ["007", "7"]),
        (["+1", "-1"], ["+1", "-1"]),
        (["NA", " EU "], ["NA", "EU"]),
        (["1", "other"], ["1", "other"]),
        (["True", "False", "TRUE"], ["True", "False", "True"]),
        (["9007199254740993", "1"], ["9007199254740993", "1"]),
        (['"1,5"', '"1,234"', '"1.234"'], [1.5, 1.234, 1234]),
        (["1.5", '"1,234"', "1.234"], [1.5, 1234, 1.234]),
        (["1.234", "5"], [1.234, 5]),
    ],
)
def test_labels(cells, expected, write):
    assert labels_of(write, cells) == expected


def test_the_rest_of_the_file_settles_a_notation(write, small_batches):
    assert labels_of(write, ["1.234"] * 20 + ["0,5"], ";") == [1234] * 20 + [0.5]
    assert labels_of(write, ["1.234", "5"], ";", others="2,5") == [1234, 5]


def test_training_settles_the_notation_of_a_short_file(write):
    schema = infer_schema(write("x;day;label\n1,5;31/01/2024;a\n0,5;01/03/2024;b\n"))
    short = read(write("x;day\n1,234;01/02/2024\n"), schema, need_labels=False)
    clean = read(write("x,day\n1.2340,2024-02-01\n"), schema, need_labels=False)
    np.testing.assert_equal(short, clean)
    with pytest.raises(InputError, match=r"t.csv:2: column 'x': '1.234' may be 1.234 or 1234"):
        read(write("x,day\n1.234,2024-02-01\n"), schema, need_labels=False)


def test_a_late_odd_cell_does_not_stop_training(write, small_batches, monkeypatch):
    monkeypatch.setattr(sampling, "_SAMPLE_ROWS", 10)
    path = write("x,label\n" + "".join(f"{n}.5,{n % 2}\n" for n in range(200)) + "broken,007\n")
    schema = infer_schema(path)
    assert "number (a cell such as 'broken' counts as missing): x" in schema.describe()
    X, y = read(path, schema)
    assert y[-2:].tolist() == ["1", "007"]
    last = X.between(200, 201).trimmed().ids
    assert set(feature_names(path, schema, last).values()) == {"x is missing"}


def test_several_labels(write):
    path = write("x,a,b\n1,1,no\n2,0.0,\n3,TRUE,Yes\n4,NA,false\n")
    _, y = read(path, labels=("B", "a"))
    assert y.dtype == np.float32
    np.testing.assert_equal(y, [[0, 1], [np.nan, 0], [1, 1], [0, np.nan]])
    with pytest.raises(InputError, match=r"t.csv:3: column 'x': with several --label.* got '2'"):
        read(path, labels=("x", "a"))


def test_groups_agree_between_files_and_are_no_feature(write):
    schema = infer_schema(write("user,x,label\n3,1,a\nb,2,b\n3.0,3,a\n"), group="User")
    assert {part.column for part in schema.parts} == {"x"}
    paths = [write("user,x\n3,1\nb,2\n3.0,3\n"), write("x,user\n1,b\n", "u.csv")]
    first, second = (b.groups for b in stream_table(paths, schema, need_labels=False, group="user"))
    assert first.dtype == np.int64
    assert first[0] == first[2] != first[1] == second[0]


def test_feature_names_search_the_whole_file(write, small_batches):
    rows = "see you at lunch,Paris,a\n" * 20 + "now claim your prize,Łódź,b\n"
    path = write("text,city,label\n" + rows)
    schema = infer_schema(path)
    ids = read(path, schema)[0].ids
    names = feature_names(path, schema, [*np.unique(ids), 12345])
    assert names.keys() == set(ids)
    assert {'text: "claim"', 'text: "your prize"', "city = Łódź"} <= set(names.values())


MEASUREMENTS = "x,label\n" + "".join(f"1,{n}.5\n" for n in range(30))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n", r": no column 'label'; the columns are a, b\. Name .* with --label"),
        ("", ": the table has no rows"),
        ("x,label\n", ": the table has no rows"),
        ("label\na\n", ": no column is left to learn from"),
        ("x,x,label\n1,2,a\n", ": 2 columns are called 'x'"),
        ('x,label\n"a\nb",a\n1,2,3\n4,5,6\n', ":4: the header has 2 cells but this row has 3"),
        ("x,label\n1,a\n2\n", ":3: the header has 2 cells but this row has 1"),
        ('x,label\n1,a\n2,"b\n3,c\n', ":3: a quoted cell does not end properly"),
        ('x\tlabel\n"a\t1\nb"\t2\n', ":2: a quote here and one on line 3 may or may not"),
        ("1,a\nx,label\n2,b\n", ":2: the column names come after what looks like a row"),
        ("x,label\n1,a\n\n2,\n", ":4: column 'label': the label is missing"),
        ("x,label\n1,1\n2,inf\n", ":3: column 'label': the label 'inf' is infinite"),
        (MEASUREMENTS + "1,oops\n", ":32: column 'label': 'oops' is not a number"),
        (MEASUREMENTS + "Total,450\n", ":32: the last row holds totals"),
        ('x,label\n5,a\n"1,234",b\n', ":3: column 'x': '1,234' may be 1234 or 1.234"),
        ("x;label\n5;a\n1.234;b\n", ":3: column 'x': '1.234' may be 1.234 or 1234"),
        ("x,label\n01/02/2024,a\n", ":2: column 'x': '01/02/2024' may have the day or the month"),
        (f"x,label\n1,{'a' * 1001}\n", ":2: column 'label': .* longer than 1,000 characters"),
        ("x,label\na,b\ncafé,c\n".encode("cp1252"), ":3: the text near .* is not UTF-8"),
        (gzip.compress(CSV.encode())[:-20], ": damaged or cut short"),
        (b"PAR1 and no more", ": damaged or cut short"),
        (b"PK\x03\x04", ": this is a spreadsheet"),
        ('{"x": 1, "label": 1}\n\n{"x": 2,\n', ":3: expected a JSON object on each line"),
        ('{"x": 1, "label": 1}\n[1]\n', ":2: expected a JSON object"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_refusals_name_the_place_and_the_cause(content, message, write):
    with pytest.raises(InputError, match=rf"t\.csv{message}"):
        read(write(content))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,other\n1,2\n", ": no column 'X'; the columns are x, other"),
        ('{"x": 1}\n', ": no column 'X'; the columns are x"),
        ("X,x\n1,2\n1,many\n", ":3: column 'x': 'many' is not a number"),
        (pd.DataFrame({"x": "1", "X": ["1", "many"]}).to_parquet(), ": row 2: column 'X': 'many'"),
    ],
    ids=["missing", "missing key", "word", "word in parquet"],
)
def test_refusals_of_a_later_file(content, message, write):
    schema = infer_schema(write("x,X,label\n1.5,2.5,a\n"))
    with pytest.raises(InputError, match=rf"t\.csv{message}"):
        read(write(content), schema, need_labels=False)


def test_limits(write):
    with pytest.raises(InputError, match="20,001 columns are more than the limit of 16,000"):
        infer_schema(write("label" + ",x" * 20_000))
    with pytest.raises(InputError, match=r"t\.csv:2: .*longer than 8 MiB"):
        infer_schema(write(f"x,label\n{'x' * 9_000_000},a\n"))
    with pytest.raises(InputError, match="10,001 labels are more than the limit"):
        infer_schema(write(CSV), labels=[str(n) for n in range(10_001)])
