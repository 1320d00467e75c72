"""A copy of a live store has each file from another moment. Its best and its newest whole checkpoint are never lost."""

import contextlib
import json
import random
import shutil
from pathlib import Path
from unittest import mock

import pytest
import xxhash

import keepbest
from keepbest.errors import KeepbestError
from keepbest.store.backends.local import LocalBackend
from keepbest.store.journal import RunJournal
from keepbest.store.location import Location
from keepbest.store.pruning import Pruner
from keepbest.store.runs import read_run
from keepbest.store.upkeep.gc import Policy, plan_collection
from keepbest.store.upkeep.repair import Repair
from keepbest.store.upkeep.rm import plan_removal
from keepbest.store.writer import AttemptWriter
from tests.support.commands import cli
from tests.support.faults import Killed
from tests.support.projects import same_weights
from tests.support.stores import adapted, flip_a_bit, own_run, steps, tensor_file, unreferenced_files

LEAST = {"keep_best": 1, "keep_last": 1}


@pytest.fixture(autouse=True)
def without_what_takes_longest(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    monkeypatch.setattr("keepbest.integrations.own_loop.run_writer.package_versions", dict)


def whole_in(store):
    """The loss of each whole checkpoint of toy/first by its step, as read with none of keepbest's code."""
    run, found = Path(store, "toy/runs/first"), {}

    def is_right(place, file):
        return place.is_file() and xxhash.xxh3_128_hexdigest(place.read_bytes()) == file["checksum"]

    for path in run.glob("checkpoints/*/manifest.*.json"):
        with contextlib.suppress(json.JSONDecodeError):
            manifest = json.loads(path.read_text())
            files = [pair for item in manifest["items"].values() for pair in item["files"].items()]
            if all(is_right(run / name, file) or is_right(run.parents[1] / name, file) for name, file in files):
                found[manifest["step"]] = manifest["metrics"]["val_loss"]
    return found


class Copier:
    """As cp -r in any order: a folder is listed at one moment, and each file that is left is read at another."""

    def __init__(self, source, target, chance):
        self._source, self._target, self._chance = source, target, chance
        self.waiting, self._is_by_folder = [Path()], chance.random() < 0.6

    def step(self):
        path = self.waiting.pop(-1 if self._is_by_folder else self._chance.randrange(len(self.waiting)))
        if (found := self._source / path).is_dir():
            (self._target / path).mkdir()
            # Names hold random marks, and heartbeats come when they like, so neither may steer the seed.
            names = sorted((one.name for one in found.iterdir() if one.name != "heartbeats"), key=_without_marks)
            self.waiting += [path / name for name in self._chance.sample(names, len(names)) if name[0] != "."]
        elif found.exists():
            data = found.read_bytes()
            is_being_written = path.suffix == ".safetensors" and self._chance.random() < 0.05
            (self._target / path).write_bytes(data[: len(data) // 2] if is_being_written else data)

    @contextlib.contextmanager
    def beside_the_writer(self):
        """It goes on a little, or a lot, around each journal entry and each deletion."""

        def interleaved(original):
            def operation(backend, uri, *arguments):
                if "/journal/" in uri or "/checkpoints/" in uri:
                    for _ in range(self._chance.choice(pace)):
                        self.waiting and self.step()
                return original(backend, uri, *arguments)

            return operation

        pace = self._chance.choice([(0, 1, 2), (0, 1, 4, 8), (0, 0, 0, 0, 0, 0, 12), (0,) * 12 + (25,)])
        with mock.patch.multiple(
            LocalBackend, **{n: interleaved(getattr(LocalBackend, n)) for n in ("create", "delete")}
        ):
            yield
        while self.waiting:
            self.step()


def _without_marks(name):
    return [part.partition("-x")[0] for part in name.split(".")]


def backup_of_a_live_run(folder, chance):
    source, target, model = folder / "source", folder / "copy", adapted()
    retention = {"keep_best": chance.randint(1, 2), "keep_last": chance.randint(1, 2)}
    losses = [round(chance.random(), 1) for _ in range(chance.randint(4, 9))]
    first, second = sorted(chance.choices(range(len(losses)), k=2))
    if has_lender := chance.random() < 0.5:  # The frozen base is then another run's, which goes meanwhile.
        own_run(source, "toy/lender", 5.0)
    own_run(source, "toy/first", *losses[:first], model=model, **retention)
    with Copier(source, target, chance).beside_the_writer():
        own_run(source, "toy/first", *losses[first:second], model=model, **retention)
        if has_lender:
            plan_removal("toy/lender", Location(str(source))).carry_out()
        own_run(source, "toy/first", *losses[second:], model=model, **retention)
    if chance.random() < 0.5:  # As in a bucket.
        shutil.rmtree(target / "toy/runs/first/shared", ignore_errors=True)
    return target


def resume(store, *losses):
    model = adapted()
    with keepbest.open_run("toy/first", storage=store, metric="val_loss", mode="min", background=False, **LEAST) as run:
        begun = run.restore(model=model)
        for step, loss in enumerate(losses, begun + 1):
            run.save(step, {"val_loss": loss}, model=model)
    return begun


@pytest.mark.filterwarnings("ignore:.*but is damaged")
@pytest.mark.parametrize(
    "seeds", [range(10), range(10, 20), pytest.param(range(20, 150), marks=pytest.mark.slow)], ids=str
)
def test_nothing_that_is_done_to_a_backup_loses_its_best_or_its_newest(tmp_path, seeds):
    with_something_to_lose = 0
    for seed in seeds:
        (folder := tmp_path / str(seed)).mkdir()
        store = backup_of_a_live_run(folder, chance := random.Random(seed))
        with_something_to_lose += bool(whole := whole_in(store))
        actions = chance.choices(["resume", "train on", "gc", "gc by policy", "repair"], k=4)
        for action in [*actions, "repair", "resume"] if whole else ():
            best, newest = min(whole, key=lambda step: (whole[step], step)), max(whole)
            if action == "repair":
                Repair(Location(str(store)), "toy/first", dry_run=False).run()
                assert [keepbest.resolve(f"toy/first@{n}", store).step for n in ("best", "latest")] == [best, newest]
            elif action.startswith("gc"):
                plan_collection(Location(str(store)), None, Policy(0) if "policy" in action else Policy()).carry_out()
            else:
                try:
                    assert resume(store, *[2.0, 2.0][: 2 * (action == "train on")]) == newest, (seed, actions)
                except KeepbestError as error:
                    assert "keepbest repair toy/first" in str(error) and whole_in(store) == whole, (seed, actions)
            whole = whole_in(store)
            assert best in whole and max(whole) >= newest, (seed, actions, action)
        assert not whole or resume(store) == max(whole)
    assert with_something_to_lose >= 3


def torn(tmp_path, before, after, **retention):
    """The checkpoints of one moment, with everything else from a later one."""
    source, store = tmp_path / "source", tmp_path / "copy"
    own_run(source, "toy/first", *before, **retention)
    shutil.copytree(source / "toy/runs/first/checkpoints", store / "toy/runs/first/checkpoints")
    own_run(source, "toy/first", *after, **retention)
    shutil.copytree(source, store, ignore=shutil.ignore_patterns("checkpoints"), dirs_exist_ok=True)
    return store


def test_gc_names_the_strays_that_it_spares_and_repair_lists_them(tmp_path):
    store = torn(tmp_path, [0.6, 0.5, 0.4], [0.3, 0.2, 0.1])
    done = cli("gc", "--yes", "--storage", store, "--json").json
    assert [found["what"] for found in done["kept"]] == [f"toy/first@step={step}" for step in (1, 2, 3)]
    said = cli("repair", "toy", "--dry-run", "--storage", store, "--json").json["changes"]
    assert said == cli("repair", "toy", "--storage", store, "--json").json["changes"]
    run = read_run(Location(str(store / "toy/runs/first")))
    assert (steps(run), run.status, run.latest.uri[-13:]) == ([1, 2, 3], "stopped", "step-00000003")
    assert "level with its files" in cli("repair", "toy", "--storage", store).out


def test_a_torn_backup_of_a_finished_recipe_trains_on_to_the_same_bits(project, tmp_path):
    least = {"checkpoint__keep_best": 1, "checkpoint__keep_last": 1, "params__losses": [0.3, 0.2, 0.1]}
    checkpoints = project.train(epochs=1, **least).folder / "checkpoints"
    shutil.copytree(checkpoints.uri, tmp_path / "early")
    project.train(epochs=3, **least)
    unbroken = project.weights()
    shutil.rmtree(checkpoints.uri), shutil.copytree(tmp_path / "early", checkpoints.uri)
    run = project.train(epochs=3, **least)
    assert run.state.attempts[-1].from_step == 10 and same_weights(project.weights(), unbroken)
    assert [point.step for point in run.history()["train_loss"]] == list(range(1, 31))


def test_retention_does_not_trade_a_whole_checkpoint_for_a_damaged_one(store, said):
    flip_a_bit(tensor_file(own_run(store, "toy/first", 0.1, 0.2, **LEAST).best))
    run = own_run(store, "toy/first", 0.3, 0.4, **LEAST)
    assert steps(run) == [2, 4] and [mark.checkpoint.step for mark in run.state.damaged] == [1]
    assert "step=1 is damaged" in said()


def test_a_save_that_died_before_its_entry_is_resumed_from(store):
    with mock.patch.object(AttemptWriter, "_append", dying_at("commit")), pytest.raises(Killed):
        own_run(store, "toy/first", 0.1)
    assert resume(store) == 1


def dying_at(event, append=AttemptWriter._append):
    def fatal(writer, name, change):
        if name == event:
            raise Killed
        append(writer, name, change)

    return fatal


def test_gc_finishes_what_rm_and_retention_left_undone(store):
    with mock.patch.object(Pruner, "delete"):
        run = own_run(store, "toy/first", 0.5, 0.1, 0.3, 0.2, keep_best=2, keep_last=2)
        assert cli("rm", "toy/first@best", "--yes").status == 0
    assert set(whole_in(store)) == {1, 2, 3, 4} and "level with its files" in cli("repair", "toy").out
    cli("gc", "--yes")
    assert set(whole_in(store)) == {3, 4} and not unreferenced_files(read_run(run.folder))


def test_files_that_arrive_after_repair_has_unlisted_them_are_kept(store, tmp_path):
    best = own_run(store, "toy/first", 0.1, 0.2).best
    shutil.move(best.uri, tmp_path / "late")
    assert "Unlisted step 1" in cli("repair", "toy").out
    shutil.move(tmp_path / "late", best.uri)
    cli("gc", "--yes")
    assert "Listed step 1 again" in cli("repair", "toy").out and keepbest.resolve("toy@best").id == best.saved.id


def test_the_pool_keeps_what_only_a_stray_needs(store):
    run = own_run(store, "toy/first", 0.1)
    shutil.rmtree((run.folder / "shared").uri)
    RunJournal(run.folder).append("give back", lambda state: state.but(checkpoints=(), borrowed=()))
    own_run(store, "toy/other", 0.2)
    cli("rm", "toy/other", "--yes"), cli("gc", "--yes")
    assert resume(store) == 1 and read_run(run.folder).state.borrowed == run.state.borrowed


def test_a_policy_spares_the_best_run_that_is_whole(store):
    losses = {"worst": 0.9, "whole": 0.2, "cut": 0.1, "new": 0.5}
    runs = [own_run(store, f"toy/{name}", loss) for name, loss in losses.items()]
    tensor_file(runs[2].best).delete()
    done = cli("gc", "--keep-runs", 1, "--yes", "--json").json
    assert [found["what"] for found in done["removed"]] == ["toy/worst"]


def test_strays_are_spared_and_listed_in_a_bucket(bucket):
    run = own_run(bucket, "toy/first", 0.2)
    files = {run.folder / path: (run.folder / path).read() for path in run.folder.walk() if "step-" in path}
    tensor_file(own_run(bucket, "toy/first", 0.1, **LEAST).latest).delete()
    for file, data in files.items():
        file.replace(data)
    cli("gc", "--yes", "--storage", bucket)
    assert resume(bucket) == 1


def test_a_trial_that_died_before_the_entry_for_its_rung_pauses_there_all_the_same(project):
    def outline(name):
        block = {"name": name, "space": {"params.lr": [1e-4, 0.05]}, "prune": {"after_steps": 5}}
        project.sweep(block, checkpoint__every_steps=5, epochs=1)
        return [project.run(f"{name}-00{number}").state.trial.rungs for number in range(2)]

    with mock.patch.object(AttemptWriter, "_append", dying_at("commit")), pytest.raises(Killed):
        outline("cut")
    assert whole_steps(project.run("cut-000")) == [5] and outline("cut") == outline("unbroken")
    assert project.run("cut-000").state.step == project.run("unbroken-000").state.step


def whole_steps(run):
    return [int(path.parent.name[5:]) for path in Path(run.folder.uri).glob("checkpoints/*/manifest.*")]
