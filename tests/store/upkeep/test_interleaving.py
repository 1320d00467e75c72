"""Random histories of a store, in which any operation may fail or be killed."""

# ruff: noqa: B023  Each action is called within its own turn of the loop.

import contextlib
import itertools
import random
import shutil
from unittest import mock

import pytest

from keepbest.errors import KeepbestError
from keepbest.store import liveness
from keepbest.store.aliases import Alias
from keepbest.store.evaluations import evaluations_of
from keepbest.store.finding import survey
from keepbest.store.location import Location
from keepbest.store.pool import Pool
from keepbest.store.upkeep import gc
from keepbest.store.upkeep.gc import Policy, plan_collection
from keepbest.store.upkeep.repair import Repair
from keepbest.store.upkeep.rm import plan_removal
from tests.store.upkeep.test_sharing import FROZEN
from tests.support.faults import Killed, at_operation
from tests.support.stores import adapted, own_run, promote

FAULTS = ("kill", "outage", "lose the answer")


@pytest.fixture(autouse=True)
def as_in_a_bucket(monkeypatch):
    """Without second names, a file that the pool loses is lost."""
    monkeypatch.setattr(Location, "link_as", lambda *_: None)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


def check_listed(storage):
    found = survey(storage / "toy/runs")
    assert not found.unreadable
    for run in found.runs:
        assert [checkpoint.verify() for checkpoint in run.checkpoints] == [[]] * len(run.checkpoints)
        assert all(evaluation.read_table() for evaluation in evaluations_of(run))
    alias = Alias(storage, "toy", "champion")
    assert all(not alias.checkpoint_of(holder).verify() for holder in alias.state().holders)
    return found.runs


def check_nothing_unlisted(storage):
    with mock.patch.object(gc, "ABANDONED_SECONDS", -10):
        done = plan_collection(storage, None, Policy()).carry_out()
    for spared in done.kept:  # A whole checkpoint whose writer died before it could list it.
        assert "Listed step" in str(Repair(storage, spared.partition("@")[0], dry_run=False).run()["changes"])
    runs, listed, pooled = check_listed(storage), set(), set()
    for run in runs:
        for checkpoint in run.checkpoints:
            files = checkpoint.manifest.files
            listed |= {run.folder / path for path in (checkpoint.saved.manifest, *files)}
            pooled |= {path for path, file in files.items() if file.pooled}
        listed |= {found.folder / name for found in evaluations_of(run) for name in found.folder.names()}
    records = [
        f"toy/runs/{run.name}/{kind}/" for run in runs for kind in ("journal", "starts", "code", "curves", "heartbeats")
    ]
    unlisted = {path for path in storage.walk() if storage / path not in listed}
    assert {path for path in unlisted if not path.startswith(("toy/aliases/", "toy/shared/", *records))} == set()
    assert Pool(storage / "toy").paths() == pooled


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
def test_what_is_listed_verifies_and_gc_leaves_nothing_else(project, seed):
    chance, storage, recipe = random.Random(seed), Location(project.storage), project.add(FROZEN)
    happenings = set()
    for _ in range(35):
        runs, name = check_listed(storage), chance.choice("abcd")
        saved = [found for run in sorted(runs, key=str) for found in run.checkpoints]
        one = chance.choice(saved) if saved else None
        length = {
            "epochs": None,
            "steps": chance.randint(1, 12),
            "checkpoint__every_steps": 4,
            "checkpoint__keep_best": 1,
        }
        actions = {
            "save": (160, lambda: project.train(recipe=recipe, run=name, **length)),
            "fork": (200, lambda: project.train(recipe=recipe, run=name, fork_from=str(one), **length)),
            "promote": (20, lambda: promote(one)),
            "evaluate": (60, lambda: project.evaluate(str(one))),
            "rm run": (140, lambda: plan_removal(str(one.run), storage).carry_out()),
            "rm checkpoint": (80, lambda: plan_removal(str(one), storage).carry_out()),
            "gc": (200, lambda: plan_collection(storage, None, Policy(keep_runs=2)).carry_out()),
        }
        kind = chance.choice(["save", *actions]) if one else "save"
        operations, action = actions[kind]
        fault = at_operation(chance.randrange(2 * operations), chance.choice(FAULTS))
        with fault as happened, contextlib.suppress(KeepbestError, Killed):
            action()
        liveness.held_here.clear()
        happenings.add((kind, bool(happened)))
    assert len(happenings) >= 8
    check_nothing_unlisted(storage)


@pytest.mark.parametrize("ref", ["toy/old", "toy/old@step=1", None])
@pytest.mark.parametrize("fault", FAULTS[::2])
def test_removal_may_end_at_any_operation(tmp_path, ref, fault):
    own_run(tmp_path / "first", "toy/old", 0.3, 0.2)
    own_run(tmp_path / "first", "toy/new", 0.1, model=adapted(base=1))
    for number in itertools.count():
        storage = Location(str(shutil.copytree(tmp_path / "first", tmp_path / str(number), ignore=only_in_runs)))
        plan = plan_removal(ref, storage) if ref else plan_collection(storage, None, Policy(keep_runs=1))
        with at_operation(number, fault) as happened, contextlib.suppress(KeepbestError, Killed):
            plan.carry_out()
        assert "new" in [run.name for run in check_listed(storage)]
        check_nothing_unlisted(storage)
        if not happened:
            break
    assert number >= 10


def only_in_runs(folder, names):
    return ["shared"] if "journal" in names else []
