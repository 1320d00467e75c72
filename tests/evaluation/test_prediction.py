import datetime
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from keepbest.data.tables import TableRows, survey
from keepbest.errors import InputError
from keepbest.evaluation import predict
from keepbest.store.location import Location


def read_parts(out):
    return pa.concat_tables(
        pq.read_table(io.BytesIO((out / name).read())) for name in out.names() if name[0] != "_"
    ).sort_by("id")


def write(file, table, **options):
    pq.write_table(table, buffer := io.BytesIO(), **options)
    file.write([buffer.getvalue()])


def test_a_split_is_predicted_with_every_row_once_in_parts(project, storage, monkeypatch):
    project.train(epochs=1)
    monkeypatch.setattr(predict, "PART_BYTES", 200)
    project.predict(alone := Location(storage) / "alone")
    project.predict(shared := Location(storage) / "shared", workers=3)

    assert len(alone.names()) > 2 and read_parts(shared)["id"].to_pylist() == list(range(25))
    np.testing.assert_allclose(*(read_parts(out)["logits"].to_pylist() for out in (alone, shared)), atol=1e-5)


@pytest.mark.parametrize("ranks", [1, 2, 3, pytest.param(30, marks=pytest.mark.slow)])
def test_parquet_rows_reach_exactly_one_worker_however_the_files_are_cut(storage, ranks):
    source = Location(storage) / "input"
    for name, (start, stop), group in [("a", (0, 10), 3), ("b", (10, 10), 1), ("c/d", (10, 23), 100)]:
        write(
            source / f"{name}.parquet", pa.table({"n": pa.array(range(start, stop), pa.int64())}), row_group_size=group
        )
    (source / "_SUCCESS").write([b""])

    files = survey(source, {})
    rows = [row for rank in range(ranks) for some in TableRows(files, {}, rank, ranks).rows(4) for row in some]
    assert rows == [{"id": n, "n": n} for n in range(23)]


def test_parquet_columns_collate_as_people_expect_and_keep_their_own_ids(tmp_path):
    day = datetime.date(2026, 1, 5)
    table = pa.table(
        {"id": ["x", "y"], "image": [[[1, 2]], [[3, 4]]], "v": [[0.5], [1.5]], "f": [0.1, 0.2], "day": [day] * 2}
    )
    write(file := Location(str(tmp_path / "in.parquet")), table)
    (rows,) = TableRows(survey(file, {}), {}, 0, 1).rows(8)
    batch = torch.utils.data.default_collate(rows)
    assert (batch["id"], batch["image"].shape, batch["v"].shape, batch["day"][0]) == (
        ["x", "y"],
        (2, 1, 2),
        (2, 1),
        "2026-01-05",
    )


def test_bad_input_and_bad_outputs_are_refused(tmp_path):
    (tmp_path / "table.txt").write_text("a,b\n1,2\n")
    for name, message in [("table.txt", "as Parquet"), ("absent", "There is no Parquet")]:
        with pytest.raises(InputError, match=message):
            survey(Location(str(tmp_path / name)), {})
    for output, message in [({"id": [1, 2]}, "Rename it"), ({"y": torch.ones(3)}, "3 values for a batch of 2")]:
        with pytest.raises(InputError, match=message):
            predict.to_table([0, 1], output)
    assert predict.to_table([0, 1], {"tokens": [torch.ones(1), torch.ones(2)]})["tokens"].to_pylist() == [
        [1],
        [1, 1],
    ]


CHANGING = """
    def predict_step(self, batch):
        index = batch["index"].tolist()
        late = {"late": [f"é,\\n{n}" for n in index]} if index[0] > 17 else {}
        return {"n": [n / 2 if n > 12 else n for n in index], "list": [[n] * (n > 6) for n in index]} | late
"""


@pytest.mark.parametrize(("format", "workers"), [("parquet", 1), ("parquet", 2), ("csv", 1), ("jsonl", 1)])
def test_all_parts_have_one_schema_in_any_format(project, tmp_path, monkeypatch, format, workers):
    project.train(recipe=project.add(CHANGING), epochs=1)
    monkeypatch.setattr(predict, "PART_BYTES", 1)
    result = project.predict(Location(str(out := tmp_path / "out")), format=format, workers=workers)
    assert sorted(file.name for file in out.glob("part*")) == sorted(result["files"]) and len(result["files"]) > 1
    read = {"parquet": pd.read_parquet, "csv": pd.read_csv, "jsonl": lambda file: pd.read_json(file, lines=True)}
    parts = [read[format](out / name) for name in result["files"]]
    assert all(list(part) == ["id", "n", "list", "late"] for part in parts)
    assert format != "parquet" or len({pq.read_schema(out / name) for name in result["files"]}) == 1
    rows = pd.concat(parts).set_index("id")
    assert rows["n"][[12, 13]].tolist() == [12, 6.5] and rows["late"][24] == "é,\n24" and str(rows["list"][7]) == "[7]"
