"""What `export` and `predict` write follows the umask, and an export is whole or absent."""

import contextlib
import os
import resource
import stat
from pathlib import Path

import pytest
import torch

import keepbest
from keepbest.checkpoint.items import Files
from keepbest.store.location import Location
from tests.support.commands import cli


@pytest.fixture(autouse=True)
def saved(project, monkeypatch):
    """Two modules, and side files of which one has a folder of its own."""
    monkeypatch.setenv("KEEPBEST_STORAGE", project.storage)
    items = {"a": torch.nn.Linear(2, 2), "b": torch.nn.Linear(300, 300)}
    items["tokenizer-files"] = Files.of({"vocab.txt": b"word\n" * 9000, "more/notes.txt": b"notes"})
    with keepbest.open_run("mine/a", background=False) as run:
        run.save_items(1, items)


@contextlib.contextmanager
def room_for(size):
    """Python ignores SIGXFSZ, so a longer file fails to be written as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("mask", [0o022, 0o007, 0o077])
def test_everything_has_the_mode_that_the_umask_gives(project, tmp_path, mask):
    project.train(steps=1, epochs=None)
    before = os.umask(mask)
    try:
        files = cli("export", "mine/a@latest", tmp_path / "new/deep/export", "--json").json["files"]
        project.predict(Location(str(tmp_path / "new/rows/out")))
    finally:
        os.umask(before)
    assert files == ["a.safetensors", "b.safetensors", "more/notes.txt", "vocab.txt"]
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in (tmp_path / "new").glob("**/*")}
    assert modes == {(True, 0o777 & ~mask), (False, 0o666 & ~mask)}


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("size", [20_000, 100_000], ids=["side file", "weights"])
def test_a_full_disk_names_the_folder_and_leaves_nothing(tmp_path, size, exists):
    out = tmp_path / "new/out"
    if exists:
        out.mkdir(parents=True)
    before = set(tmp_path.rglob("*"))
    with room_for(size):
        done = cli("export", "mine/a@latest", out)
    assert done.status == 2 and f"Cannot write to {out}: File too large" in done.err
    assert set(tmp_path.rglob("*")) == before
    assert cli("export", "mine/a@latest", out).status == 0 and len(os.listdir(out)) == 4


def test_a_failure_while_an_existing_folder_is_filled_empties_it_again(tmp_path, monkeypatch):
    (out := tmp_path / "out").mkdir()
    rename = Path.rename

    def failing(path, target):
        if target.parent == out and len(os.listdir(out)) == 3:
            raise OSError(28, "No space left on device")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", failing)
    assert "No space left" in cli("export", "mine/a@latest", out).err and not os.listdir(out)


def test_an_earlier_export_is_never_touched(tmp_path):
    assert cli("export", "mine/a@latest", tmp_path / "out", "--item", "a").status == 0
    before = {path: path.read_bytes() for path in (tmp_path / "out").rglob("*.*")}
    assert "is not empty" in cli("export", "mine/a@latest", tmp_path / "out", "--item", "b").err
    assert {path: path.read_bytes() for path in (tmp_path / "out").rglob("*.*")} == before
