"""The rows of a file or a request are those that training's own reader made of the same data."""

import csv
import gzip
import io
import json
from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch

from keepbest.data import tables
from keepbest.data.fields import RowTypes
from keepbest.data.tables import TableRows, survey
from keepbest.errors import InputError
from keepbest.evaluation.serve import as_examples
from keepbest.store.location import Location

FRAME = pd.DataFrame(
    {
        "price": [3, 2.75, None, 1],
        "count": [1, 2, 3, 2**60 + 1],
        "zip": ["007", "1e3", "12", "5"],
        "note": ['a "b",\nc', None, "é", "2026-01-05"],
        "sold": [True, False, True, True],
        "when": pd.to_datetime(["2026-03-01 05:00", None, "2026-03-02 00:00", "2026-07-01 23:30"]),
        "local": pd.date_range("2026-03-28", periods=4, tz="Europe/Berlin"),
        "day": [date(2026, 1, day) for day in (1, 2, 3, 4)],
    }
)


def fields_of(rows):
    types = RowTypes()
    types.note_some(rows)
    return types.fields()


def read(path, trained=(), ranks=1):
    fields = fields_of(trained)
    table = survey(Location(str(path)), fields)
    return [row for rank in range(ranks) for some in TableRows(table, fields, rank, ranks).rows(3) for row in some]


def assert_same(found, trained):
    """By what they print as, which shows types, zones and gaps."""
    assert [repr({key: row[key] for key in sorted(row) if key != "id"}) for row in found] == [
        repr(dict(sorted(row.items()))) for row in trained
    ]


WRITERS = {
    "rows.parquet": FRAME.to_parquet,
    "rows.csv": FRAME.to_csv,
    "excel.csv": lambda file, index: file.write_text(FRAME.to_csv(sep=";", index=index) + "  \n;;;;;;;\n"),
    "ROWS.TSV.gz": lambda file, index: FRAME.to_csv(
        file, sep="\t", index=index, encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "rows.jsonl": lambda file, index: FRAME.to_json(file, orient="records", lines=True, date_format="iso"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_gives_the_rows_that_pandas_gave_in_training(tmp_path, name):
    WRITERS[name](tmp_path / name, index=False)
    assert_same(read(tmp_path / name, trained := FRAME.to_dict("records"), ranks=3), trained)


def test_a_request_gives_them_too():
    request = json.loads(FRAME.to_json(orient="records", date_format="iso"))
    for given in (request, pd.DataFrame(request), FRAME):
        assert_same(as_examples(given, None, fields_of(trained := FRAME.to_dict("records"))), trained)


def test_a_file_gives_the_rows_that_json_or_csv_gave(tmp_path):
    rows = [{"a": 1.5, "b": None, "t": "2026-01-05T10:00:00+02:00", "l": [["2026-01-05"]]}]
    rows += [{"a": None, "b": 2, "t": "2026-01-06", "l": [], "tag": "NA"}]
    (file := tmp_path / "rows.jsonl").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)))
    assert_same(read(file, rows), rows)
    (file := tmp_path / "rows.csv").write_text(text := "a,b\n1.50,NA\n,x\n")
    assert_same(read(file, rows := list(csv.DictReader(io.StringIO(text)))), rows)


def test_tensors_arrays_and_decimals_keep_their_types(tmp_path):
    rows = [{"t": torch.ones(2).half(), "a": np.float32(2), "n": np.array([1, 2], "uint8"), "d": Decimal("1.10")}]
    (file := tmp_path / "rows.jsonl").write_text('{"t": [1, 1], "a": 2, "n": [1, 2], "d": "1.10"}')
    assert_same(read(file, rows), rows)


def test_partitions_are_columns_even_of_a_folder_within(tmp_path):
    frame = pd.DataFrame({"x": [1, 2, 3], "region": ["a/b", "a/b", "007"], "year": [2025, 2026, 2026]})
    frame.to_parquet(tmp_path / "rows", partition_cols=["region", "year"])
    trained = frame.to_dict("records")
    for known in (trained, ()):
        assert_same(sorted(read(tmp_path / "rows", known), key=lambda row: row["x"]), trained)
    assert_same(read(tmp_path / "rows/region=007", trained), trained[2:])


@pytest.mark.parametrize("ending", ["csv", "jsonl"])
def test_a_new_columns_type_fits_its_last_row_too(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(tables, "_BLOCK_BYTES", 64)
    lines = [{"id": f"{n:03}", "x": 2.5 if n == 49 else n} for n in range(50)]
    text = "id,x\n" + "".join(f"{one['id']},{one['x']}\n" for one in lines) + ",\n"
    (file := tmp_path / f"rows.{ending}").write_text(text if ending == "csv" else "\n".join(map(json.dumps, lines)))
    assert (found := read(file, ranks=2)) == lines and all(isinstance(row["x"], float) for row in found)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", b"Price,count\n1,2\n", '"Price" was "price" in training'),
        ("a.csv", b"Sales,March\nprice,count\n1,2\n", "in row 2"),
        ("a.csv", "price,count\n1,2\n".encode("utf-16-le"), "Save it as UTF-8"),
        ("a.csv", b"price,count\n1,2\n1\n", "Expected 2 columns"),
        ("a.csv", "note,count\né,1\n".encode("cp1252"), "Save it as UTF-8"),
        ("a.csv", b"price,price\n1,2\n", 'two columns named "price"'),
        ("a.csv", b'price,count\n"1,5",2\n', "\"price\" is '1,5'.*float"),
        ("a.csv", b"when,count\n01/02/2026,2\n", '"when" is .01/02/2026'),
        ("a.csv", b"local,count\n2026-01-02,2\n", "zone Europe/Berlin, so give an offset"),
        ("a.csv.gz", gzip.compress(b"price,count\n" + b"1,2\n" * 99)[:-12], "as CSV"),
        ("a.jsonl", b'{"when": 1772341200000}', "ISO text"),
        ("a.jsonl", b'{"price": 1}\n{"price":', "one object on each line"),
        ("a.jsonl", b'[{"price": 1}]', "one object on each line"),
    ],
)
def test_a_damaged_or_ambiguous_file_is_named(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path, FRAME.to_dict("records"))


def test_a_fraction_is_never_cut_to_fit():
    fields = fields_of([{"plain": 1, "tensor": torch.tensor(1)}])
    assert as_examples([{"plain": 2.75, "tensor": 2.0}], None, fields) == [{"plain": 2.75, "tensor": 2}]
    with pytest.raises(InputError, match=r'"tensor" is 2\.75.*cannot hold it'):
        as_examples([{"tensor": 2.75}], None, fields)
    with pytest.raises(InputError, match="lost its last digits"):
        as_examples([{"plain": float(2**60 + 1)}], None, fields)
