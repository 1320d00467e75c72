"""`keepbest.files` on a disk and in a bucket."""

import pytest

import keepbest
from keepbest.store.data_files import changed_files, files_in
from keepbest.store.location import Location


@pytest.fixture
def folder(storage):
    for name in ("b.parquet", "a.parquet", "notes.txt", ".a.parquet", "2026/c.parquet"):
        (Location(str(storage)) / "days" / name).replace(name.encode())
    return Location(str(storage)) / "days"


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("/*.parquet", ["a.parquet", "b.parquet"]),
        ("/**/*.parquet", ["2026/c.parquet", "a.parquet", "b.parquet"]),
        ("/[b-z]*.parquet", ["b.parquet"]),
        ("", ["2026/c.parquet", "a.parquet", "b.parquet", "notes.txt"]),
        ("/notes.txt", ["notes.txt"]),
        ("/absent/*", []),
    ],
)
def test_patterns(folder, pattern, expected):
    found = keepbest.files(f"{folder}{pattern}")
    assert [(file["path"], file["size"]) for file in found] == [(f"{folder}/{name}", len(name)) for name in expected]


def test_a_file_that_is_rewritten_or_gone_has_changed_and_a_new_one_has_not(folder):
    snapshot = {"train": keepbest.files(f"{folder}/**/*.parquet"), "other": [{"path": "x", "size": "large"}]}
    (folder / "new.parquet").replace(b"new")
    assert len(files_in(snapshot)) == 3 and changed_files(snapshot) == []
    (folder / "a.parquet").replace(b"A.PARQUET")
    (folder / "2026/c.parquet").delete()
    assert changed_files(snapshot) == [f"{folder}/2026/c.parquet", f"{folder}/a.parquet"]


def test_a_folder_with_brackets_in_its_name_is_no_pattern(tmp_path):
    (tmp_path / "data [new]").mkdir()
    (tmp_path / "data [new]/a.csv").write_text("a")
    assert len(keepbest.files(tmp_path / "data [new]/*.csv")) == 1
