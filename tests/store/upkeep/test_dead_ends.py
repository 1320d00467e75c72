"""Copies, renames and damage that a command must be able to get out of."""

import contextlib
import itertools
import json
import shutil
from pathlib import Path

import pytest

import keepbest
from keepbest.errors import KeepbestError
from keepbest.store.aliases import Alias
from keepbest.store.journal import RunJournal
from keepbest.store.location import Location
from keepbest.store.runs import read_run
from keepbest.store.upkeep.copy import copy_run
from tests.support.commands import cli
from tests.support.faults import Killed, at_operation
from tests.support.stores import cut_in_half, own_run, promote, steps, tensor_file, write_run


def run_at(folder):
    return read_run(Location(str(folder)))


def test_copy_takes_what_is_whole_again_and_leaves_what_is_not(store, tmp_path):
    run = own_run(store, "toy/first", 0.1, 0.2, 0.3)
    data = (file := tensor_file(run.best)).read()
    cut_in_half(file), cut_in_half(tensor_file(run.checkpoints[1]))
    assert "keepbest repair toy/first" in cli("copy", "toy/first", tmp_path / "archive").err
    cli("repair", "toy")
    file.replace(data)
    assert cli("copy", "toy/first", tmp_path / "archive", "--json").json["best"]["step"] == 1
    copied = run_at(tmp_path / "archive/toy/runs/first")
    assert steps(copied) == [1, 3] and not copied.state.damaged and not copied.best.verify()


def test_copy_takes_strays_and_mends_a_partial_file(storage, tmp_path):
    run = own_run(str(tmp_path / "source"), "toy/first", 0.1, 0.2)
    RunJournal(run.folder).append("commit", lambda state: state.but(checkpoints=state.checkpoints[1:]))
    (Location(storage) / "toy/runs/first" / run.latest.saved.manifest).replace(b"half")
    copied = copy_run(read_run(run.folder), Location(storage))
    assert steps(copied) == [1, 2] and not any(found.verify() for found in copied.checkpoints)


def test_a_copy_that_dies_at_any_point_harms_none_that_has_finished_meanwhile(store, tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    run, walk = write_run(store, "first", [0.1]), Location.walk
    for number in itertools.count():
        archive, faults = Location(str(tmp_path / str(number))), []
        with contextlib.suppress(Killed, KeepbestError), contextlib.ExitStack() as stack:

            def overtaken(folder, archive=archive, faults=faults, number=number, stack=stack):
                """The slower copy has found the name free, and now lists its source."""
                if not faults and folder.uri.startswith(store) and folder.name != "checkpoints":
                    faults.append(None)
                    copy_run(run, archive)
                    faults.append(stack.enter_context(at_operation(number, "kill")))
                return walk(folder)

            monkeypatch.setattr(Location, "walk", overtaken)
            copy_run(run, archive)
        copied = read_run(archive / "toy/runs/first")
        assert not copied.best.verify() and copied.start == run.start, number
        if not faults[1]:
            break
    assert number > 8


def test_force_mends_the_alias_of_a_renamed_run_and_leaves_no_pin_behind(store):
    former, champion = (own_run(store, f"toy/{name}", 0.1) for name in ("former", "champion"))
    promote(former.best), promote(champion.best)
    renamed = run_at(shutil.move(champion.folder.uri, f"{store}/toy/runs/baseline"))
    cli("repair", "toy")
    assert "when the run had another name" in cli("rm", "toy/baseline", "--yes").err
    assert promote(renamed.best).verdict.promoted and keepbest.resolve("toy@champion").run == "baseline"
    assert not promote(renamed.best).verdict.promoted and len(read_run(renamed.folder).state.pins) == 1
    Alias.beside(renamed.best, "champion").roll_back()
    assert keepbest.resolve("toy@champion").run == "former" and cli("rm", "toy/baseline", "--yes").status == 0


@pytest.mark.parametrize("name", ["toy/copy", "other/first"])
@pytest.mark.parametrize("how", ["rm", "rm a checkpoint", "repair"])
def test_a_hand_made_copy_of_the_champions_run_is_not_the_champion(store, name, how):
    promote((run := own_run(store, "toy/first", 0.1)).best)
    copy = shutil.copytree(run.folder.uri, Path(store, name.replace("/", "/runs/")))
    if how == "repair":
        assert "Released the pin" in cli("repair", name).out and not run_at(copy).state.pins
    assert cli("rm", f"{name}@best" if how == "rm a checkpoint" else name, "--yes").status == 0
    assert not list(copy.glob("checkpoints/*")) and cli("verify", "toy@champion").status == 0
    assert "is toy@champion" in cli("rm", "toy/first", "--yes").err and read_run(run.folder).state.pins


@pytest.mark.parametrize("damaged", [["runs/first/shared"], ["shared"], ["runs/first/shared", "shared"]], ids=str)
def test_any_whole_copy_of_a_shared_file_mends_the_others(tmp_path, store, damaged):
    own_run(tmp_path / "source", "toy/first", 0.1), own_run(tmp_path / "source", "toy/second", 0.2)
    shutil.copytree(tmp_path / "source", store)  # Without hard links.
    files = [next(Path(store, "toy", folder).glob("*.safetensors")) for folder in damaged]
    data = files[0].read_bytes()
    for file in files:
        file.write_bytes(bytes(len(data)))
    assert cli("verify", "toy/first@best").status == (len(files) == 2)
    assert cli("repair", "toy", "--dry-run").status == 0 and files[0].read_bytes() != data
    assert cli("repair", "toy").out.count("Restored") == len(files)
    assert all(file.read_bytes() == data for file in files) and cli("verify", "toy/first@best").status == 0


def test_a_rebuilt_journal_has_the_metric_of_the_start_that_saved(store):
    with keepbest.open_run("toy/first", params={"tried": 1}):
        pass
    readable = (journal := RunJournal(Location(store) / "toy/runs/first")).numbers()
    own_run(store, "toy/first", 0.1, 0.2)
    for number in journal.numbers()[len(readable) :]:
        journal.file(number).replace(b"")
    cli("repair", "toy")
    assert keepbest.resolve("toy@best").step == 1 and steps(own_run(store, "toy/first", 0.3)) == [1, 2, 3]


def test_a_rebuilt_run_whose_files_never_held_its_metric_takes_it_again(store):
    folder = Path(own_run(store, "toy/first", 0.1, 0.2).folder.uri)
    (start,) = folder.glob("starts/*")
    as_in_format_1 = {
        key: value for key, value in json.loads(start.read_text()).items() if key not in ("metric", "mode")
    }
    start.write_text(json.dumps(as_in_format_1))
    shutil.rmtree(folder / "journal")
    assert "Name that in open_run" in cli("repair", "toy/first").out
    assert own_run(store, "toy/first").best.saved.step == 1
    shutil.rmtree(folder / "journal")
    assert not cli("repair", "toy/first", "--json").json["problems"] and keepbest.resolve("toy@best").step == 1
