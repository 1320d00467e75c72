"""Nothing is removed through a symbolic link, or from under one."""

import shutil
from pathlib import Path
from unittest import mock

import pytest

import keepbest
from keepbest.store.location import Location
from keepbest.store.resolution import resolve_all
from keepbest.store.runs import read_run
from tests.support.commands import cli
from tests.support.stores import adapted, own_run, promote, steps

LEAST = {"keep_best": 1, "keep_last": 1}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def link(path, target):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).symlink_to(target)
    return Path(path)


def names(experiment="toy"):
    return sorted(run["run"] for run in cli("ls", experiment, "--json").json)


@pytest.mark.parametrize(
    "level",
    [
        "toy",
        "toy/runs",
        "toy/shared",
        "toy/runs/old",
        "toy/runs/old/journal",
        "toy/runs/old/shared",
        "toy/runs/old/checkpoints",
        "toy/runs/old/checkpoints/step-00000001",
        "toy/runs/old/checkpoints/step-00000001/*.safetensors",
    ],
)
def test_what_was_moved_to_another_disk_and_linked_is_never_touched(store, tmp_path, level):
    own_run(store, "toy/old", 0.5, 0.4), own_run(store, "toy/new", 0.1, model=adapted(base=1))
    place, disk = next(Path(store).glob(level)), tmp_path / "disk"
    disk.mkdir()
    link(place, shutil.move(place, disk / place.name))
    before = contents(disk)
    for words in (["rm", "toy/old@step=1"], ["gc", "--keep-runs", 1], ["rm", "toy/*"], ["rm", "toy/old"], ["gc"]):
        outcome = cli(*words, "--yes")
        assert outcome.status == 0 or "link" in outcome.err or "There is no" in outcome.err or "no run" in outcome.err
        assert contents(disk) == before, words


def test_a_run_whose_checkpoints_are_linked_can_be_removed_and_its_name_used_again(store, tmp_path):
    folder = Path(own_run(store, "toy/first", 0.5).folder.uri) / "checkpoints"
    link(folder, shutil.move(folder, tmp_path / "disk"))
    assert cli("rm", "toy/first", "--yes", "--json").json["kept"][0]["what"] == str(tmp_path / "disk")
    assert steps(own_run(store, "toy/first", 0.1)) == [1] and len(contents(tmp_path / "disk")) == 3


def test_a_run_with_two_names_counts_once_and_stays_while_the_link_does(store):
    for name, loss in {"a": 0.5, "b": 0.4, "c": 0.1}.items():
        own_run(store, f"toy/{name}", loss)
    link(f"{store}/toy/runs/0-production", "a"), link(f"{store}/toy/runs/newest", "c")
    assert names() == ["a", "b", "c"] and keepbest.resolve("toy@best").run == "c"
    assert [found.run.name for found in resolve_all("toy@top=2", store)[0]] == ["c", "b"]
    assert keepbest.resolve("toy/0-production@best").metrics["val_loss"] == 0.5
    done = cli("gc", "--keep-runs", 2, "--yes", "--json").json
    assert not done["removed"] and "0-production is a link" in done["kept"][0]["why"]
    assert "Remove that link first" in cli("rm", "toy/a", "--yes").err
    assert cli("rm", "toy/0-production", "--yes").status == 0 and cli("verify", "toy/a@best").status == 0
    at_the_top = link(f"{store}/served", "toy/runs/a/checkpoints/step-00000001")
    assert "Remove that link first" in cli("rm", "toy/a@best", "--yes").err
    at_the_top.unlink()
    assert cli("rm", "toy/a", "--yes").status == 0 and names() == ["b", "c"]


def test_a_linked_run_competes_for_best_but_takes_no_place_among_the_kept(store):
    own_run(store, "picks/old", 0.3), own_run(store, "picks/new", 0.2)
    shutil.rmtree((own_run(store, "toy/first", 0.1).folder / "shared").uri)  # Only its own pool has its base.
    link(f"{store}/picks/runs/linked", f"{store}/toy/runs/first")
    assert not cli("gc", "picks", "--keep-runs", 2, "--yes", "--json").json["removed"]
    assert names("picks") == ["linked", "new", "old"] and cli("verify", "picks@best").status == 0
    assert "keepbest rm picks/linked" in cli("rm", "picks@best", "--yes").err


def test_an_alias_that_goes_through_a_link_keeps_the_link_and_its_pin(store):
    run = own_run(store, "toy/first", 0.1)
    promote(run.best)
    promote(read_run(Location(str(link(f"{store}/picks/runs/linked", run.folder.uri)))).best)
    with mock.patch("keepbest.store.upkeep.repair.PROMOTION_SECONDS", -10):
        cli("repair", "toy"), cli("repair", "picks")
    assert len(read_run(run.folder).state.pins) == 2 and "is picks@champion" in cli("rm", "picks/linked", "--yes").err


def test_a_linked_experiment_says_where_its_runs_can_be_removed(store, tmp_path):
    own_run(tmp_path / "other", "real/first", 0.1)
    link(f"{store}/toy", tmp_path / "other/real")
    assert f"keepbest rm real/first --storage {tmp_path / 'other'}" in cli("rm", "toy/first", "--yes").err


def test_a_store_whose_root_is_a_link_works_as_any_other(store, tmp_path):
    (tmp_path / "disk").mkdir(), link(store, tmp_path / "disk")
    own_run(store, "toy/old", 0.5, 0.4), own_run(store, "toy/new", 0.1)
    assert cli("rm", "toy/old@step=1", "--yes").status == 0 and not list(tmp_path.glob("disk/**/old/*/step-*1"))
    assert cli("gc", "--keep-runs", 1, "--yes").status == 0 and names() == ["new"]
    assert cli("rm", "toy/new", "--yes").status == 0 and not contents(tmp_path / "disk")


def test_retention_prunes_its_own_checkpoints_on_another_disk_but_not_another_runs(store, tmp_path):
    folder = Path(own_run(store, "toy/first", 0.5).folder.uri)
    shutil.copytree(folder, folder.with_name("light"), ignore=shutil.ignore_patterns("checkpoints"))
    link(folder.with_name("light") / "checkpoints", folder / "checkpoints")
    own_run(store, "toy/light", 0.4, **LEAST)
    assert cli("verify", "toy/first@step=1").status == 0
    assert "Remove that link first" in cli("rm", "toy/first", "--yes").err

    folder = Path(own_run(store, "toy/second", 0.5).folder.uri) / "checkpoints"
    link(folder, shutil.move(folder, tmp_path / "disk"))
    own_run(store, "toy/second", 0.4, 0.3, **LEAST)
    assert [path.name for path in (tmp_path / "disk").iterdir()] == ["step-00000003"]


def test_shared_weights_stay_while_a_linked_runs_disk_is_away(store, tmp_path):
    folder = own_run(store, "toy/first", 0.1).folder.uri
    shutil.rmtree(f"{folder}/shared"), shutil.move(folder, tmp_path / "away"), link(folder, tmp_path / "disk")
    assert "first cannot be read" in cli("gc", "--yes").out
    shutil.move(tmp_path / "away", tmp_path / "disk")
    assert cli("verify", "toy@best").status == 0
