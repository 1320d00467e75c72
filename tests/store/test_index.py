"""The index saves requests, and never changes an answer."""

import contextlib
import functools
import itertools
import os
import random
import shutil
import threading
import time
from unittest import mock

import pytest

import keepbest
from keepbest.errors import KeepbestError
from keepbest.store import index, liveness
from keepbest.store.backends.s3 import S3Backend
from keepbest.store.finding import each, survey
from keepbest.store.journal import RunJournal
from keepbest.store.location import Location
from keepbest.store.ownership import Claim
from keepbest.store.pins import pin
from keepbest.store.runs import read_run
from keepbest.store.upkeep.gc import Policy, plan_collection
from keepbest.store.upkeep.labels import label
from keepbest.store.upkeep.repair import Repair
from keepbest.store.upkeep.rm import plan_removal
from tests.support.commands import REPOSITORY, cli, command
from tests.support.faults import Killed
from tests.support.s3 import Proxy, point_at
from tests.support.stores import Writer, adapted, own_run, write_run

pytestmark = pytest.mark.on("s3")


@pytest.fixture(autouse=True)
def outside_any_repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files_of(folder):
    return {path: (folder / path).read() for path in folder.walk()}


def put(folder, files):
    each(folder, lambda path: (folder / path).replace(files[path]), files)


def delete(folder):
    each(folder, lambda path: (folder / path).delete(), folder.walk())


def copies(tmp_path, bucket, names):
    """Of a run that shares a frozen base with the others."""
    run = own_run(tmp_path / "source", "toy/model", 0.3, 0.2)
    put(Location(bucket) / "toy/shared", files_of(run.home / "shared"))
    files = {path: data for path, data in files_of(run.folder).items() if path not in run.state.borrowed}
    put(Location(bucket) / "toy/runs", {f"{name}/{path}": data for name in names for path, data in files.items()})


def requests_of(proxy, *words):
    proxy.requests.clear()
    outcome = cli(*words)
    assert outcome.status == 0, outcome.err
    return len(proxy.requests)


def best(bucket):
    found = keepbest.resolve("toy@best", bucket)
    return found.run, found.metrics["val_loss"]


@contextlib.contextmanager
def without_index():
    with (
        mock.patch.object(index.Index, "_load", lambda self: {}),
        mock.patch.object(index.Index, "save", lambda self: None),
        mock.patch.object(index.Index, "check", lambda self, batch: None),
    ):
        yield


@pytest.mark.slow
def test_the_second_question_costs_as_much_for_thirty_runs_as_for_three(bucket, proxy, tmp_path):
    counts = []
    for names in (range(3), range(30)):
        copies(tmp_path / str(len(names)), storage := f"{bucket}/{len(names)}", names)
        assert command("gc", "--yes", "--storage", storage).status == 0  # In another process.
        asked = (("resolve", "toy@best"), ("ls", "toy"), ("gc", "--yes"), ("rm", "toy/0", "--yes"))
        counts.append([requests_of(proxy, *words, "--storage", storage) for words in asked])
    assert counts[0] == counts[1] and counts[0][:2] == [4, 4] and counts[0][2] <= 15 and counts[0][3] <= 50


def test_a_run_that_has_changed_costs_one_request_more(bucket, proxy, tmp_path):
    copies(tmp_path, bucket, "abc")
    best(bucket)
    label(read_run(Location(bucket) / "toy/runs/b"), {"team": "vision"}, None)
    assert [requests_of(proxy, "ls", "toy", "--storage", bucket) for _ in range(2)] == [5, 4]


@pytest.mark.slow
def test_a_listing_does_not_spell_out_checkpoints_where_the_server_follows_s3(servers, monkeypatch, tmp_path):
    """MinIO counts the files that it leaves out against a page's thousand, and moto does not."""
    with Proxy(servers.url("moto")) as proxy:
        point_at(proxy.url, "s3", monkeypatch)
        copies(tmp_path, bucket := "s3://keepbest/bulk", "abc")
        put(Location(bucket) / "toy/runs/b/curves", {f"a0001-{number}.json": b"" for number in range(1000)})
        best(bucket)
        assert requests_of(proxy, "resolve", "toy@best", "--storage", bucket) == 4


def test_pages_may_end_anywhere_and_names_may_begin_alike(bucket, monkeypatch):
    names = ["a", "a-1", "a.1", "a0", "ab", "c", "journal", "é"]
    parent = Location(bucket) / "toy/runs"
    for number, name in enumerate(names):
        put(parent / name / "journal", {f"{9999999999 - entry}.json": b"" for entry in range(number + 1)})
        put(parent / name, {"checkpoints/x": b"", "journal/._0000000000.json": b"", "starts/x": b""})
    newest = {(name, f"journal/{9999999999 - number}.json") for number, name in enumerate(names)}
    call = S3Backend._unless_refused
    for size in (2, 3, 7, 1000):
        monkeypatch.setattr(S3Backend, "_unless_refused", functools.partialmethod(call, MaxKeys=size))
        found = parent.first_files(sorted(names, key=lambda name: f"{name}/"), "journal", r"\d{10}\.json", "/c")
        # MinIO may answer with an empty page, and a run that is left out is read without the index.
        assert {(name, file.path) for name, file in found.items()} <= newest and len(found) >= len(names) - (size < 99)


def test_a_long_journal_is_not_listed_whole(bucket, proxy, tmp_path):
    copies(tmp_path, bucket, "ab")
    journal = RunJournal(Location(bucket) / "toy/runs/a")
    journal.start_afresh("tag", journal.newest().state, 500)
    best(bucket)
    assert requests_of(proxy, "resolve", "toy@best", "--storage", bucket) == 5
    assert not any("start-after" in path for _, path in proxy.requests)


def test_a_run_that_other_tools_replace_with_one_of_the_same_names_and_sizes_is_seen(bucket):
    write_run(bucket, "other", [0.5])
    folder = write_run(bucket, "first", [0.25]).folder
    assert best(bucket) == ("first", 0.25)
    put(folder, {path: data.replace(b":0.25", b":0.75") for path, data in files_of(folder).items()})
    assert best(bucket) == ("other", 0.5)


def test_a_run_that_is_replaced_between_the_listing_and_the_read_is_not_kept_under_the_listed_version(bucket):
    journal = RunJournal(write_run(bucket, "first", [0.25]).folder)
    file, check = journal.file(journal.newest().number), index.Index.check
    data = file.read()

    def check_and_replace(self, batch):
        check(self, batch)
        file.replace(data.replace(b":0.25", b":0.75"))

    with mock.patch.object(index.Index, "check", check_and_replace):
        assert best(bucket) == ("first", 0.75)
    file.replace(data)
    assert best(bucket) == ("first", 0.25)


def test_a_partial_entry_is_never_kept(bucket):
    writer = Writer(bucket)
    writer.save(0.5), writer.save(0.4)
    journal = RunJournal(writer.folder)
    last = journal.newest()
    partial = last.to_bytes().replace(b'"edits":null', b'"edits":{"whole":%d}' % last.number)
    journal.file(last.number + 1).replace(partial.replace(b'"number":%d,' % last.number, b'"number":99,', 1))
    assert best(bucket) == ("first", 0.4)
    journal.file(last.number).delete()
    assert survey(writer.folder.parent).unreadable


def test_an_index_that_is_damaged_foreign_or_unwritable_changes_nothing(bucket, home):
    write_run(f"{bucket}/other", "first", [0.125])
    best(f"{bucket}/other")
    (other,) = (home / index.FOLDER).iterdir()
    write_run(bucket, "first", [0.25])
    best(bucket)
    (file,) = set((home / index.FOLDER).iterdir()) - {other}
    whole = file.read_bytes()
    assert b":0.25" in whole
    for data in (b"", whole[:-9], whole.replace(b":0.25", b":0.75"), other.read_bytes()):
        file.write_bytes(data)
        assert best(bucket) == ("first", 0.25) and file.read_bytes() == whole
    shutil.rmtree(file.parent)
    file.parent.touch()
    assert best(bucket) == ("first", 0.25)


def test_only_its_owner_can_read_the_index_and_gc_removes_an_old_one(bucket, home):
    write_run(bucket, "first", [0.25])
    best(bucket)
    (file,) = (home / index.FOLDER).iterdir()
    assert not (file.stat().st_mode | home.stat().st_mode) & 0o077
    os.utime(file, (0, time.time() - 31 * 86400))
    assert cli("gc", "--yes", "--storage", f"{bucket}/empty").status == 0 and not file.exists()


def test_a_folder_has_no_index(tmp_path, home):
    write_run(tmp_path / "store", "first", [0.25])
    assert best(tmp_path / "store") == ("first", 0.25) and not (home / index.FOLDER).exists()


def test_a_reader_who_may_not_write_gains_as_much(bucket, proxy, tmp_path):
    copies(tmp_path, bucket, "abc")
    proxy.rule = lambda method, path: None if method == "GET" else 403
    assert [requests_of(proxy, "ls", "toy", "--storage", bucket) for _ in range(2)] == [9, 4]


def test_a_server_may_refuse_the_requests_that_only_save_others(bucket, proxy, tmp_path):
    copies(tmp_path, bucket, "abc")
    best(bucket)
    proxy.rule = lambda method, path: 403 if method == "POST" or "start-after" in path else None
    own_run(bucket, "toy/b", 0.1)
    assert best(bucket) == ("b", 0.1)
    assert cli("rm", "toy/a", "--yes", "--storage", bucket).status == 0 and not Location(f"{bucket}/toy/runs/a").walk()


def test_an_outage_is_not_answered_from_the_index(bucket, proxy, tmp_path, monkeypatch):
    copies(tmp_path, bucket, "ab")
    best(bucket)
    monkeypatch.setenv("KEEPBEST_STORE_RETRY_SECONDS", "0")
    proxy.rule = lambda method, path: 503 if "start-after" in path else None
    with pytest.raises(keepbest.KeepbestError, match="503"):
        best(bucket)


def test_gc_finds_a_leftover_in_a_run_that_was_tidy(bucket, tmp_path):
    copies(tmp_path, bucket, "ab")
    assert cli("gc", "--yes", "--json", "--storage", bucket).json["removed"] == []
    run = read_run(Location(bucket) / "toy/runs/a")
    (leftover := run.folder / f"checkpoints/step-00000009/model.a0001-{run.state.attempts[0].mark}.index.json").replace(
        b"1"
    )
    assert cli("gc", "--yes", "--storage", bucket).status == 0 and not leftover.exists()


def test_shared_weights_go_with_their_last_user_whoever_the_index_takes_for_one(bucket, tmp_path):
    copies(tmp_path, bucket, "abc")
    best(bucket)
    runs, shared = Location(bucket) / "toy/runs", Location(bucket) / "toy/shared"
    files = files_of(runs / "a")
    delete(runs / "a"), delete(runs / "b")
    put(runs / "unseen", files)
    assert cli("rm", "toy/c", "--yes", "--storage", bucket).status == 0 and shared.walk()
    assert cli("rm", "toy/unseen", "--yes", "--storage", bucket).status == 0 and not shared.walk()


def test_a_remover_stops_between_batches_once_the_name_is_another_runs(bucket):
    folder = write_run(bucket, "first", [0.25]).folder
    curves = {f"curves/a0001-{number}.json": b"" for number in range(80)}
    put(folder, curves)
    together, sizes = S3Backend.delete_together, []

    def then_taken(self, uris):
        sizes.append(len(uris))
        done = together(self, uris)
        delete(folder / "journal")
        put(folder, curves)
        return done

    with mock.patch.object(S3Backend, "delete_together", then_taken):
        plan_removal("toy/first", Location(bucket)).carry_out()
    assert sizes == [32] and set(curves) <= set(folder.walk())


@contextlib.contextmanager
def killed_after(requests):
    counter, send = itertools.count(), S3Backend._retrying

    def request(self, *arguments):
        if not threading.current_thread().name.startswith("keepbest-") and next(counter) >= requests:
            raise Killed
        return send(self, *arguments)

    with mock.patch.object(S3Backend, "_retrying", request), contextlib.suppress(Killed, KeepbestError):
        yield
    liveness.held_here.clear()


class World:
    """What can happen to an experiment. Each `does_` method is given the folder of a run, which may not exist."""

    def __init__(self, bucket, home, chance):
        self.storage, self.chance, self._index = Location(bucket), chance, home / index.FOLDER
        released = REPOSITORY.glob("tests/fixtures/format-[12]/store/*/runs/*")
        self._backups, self._old_indexes = [files_of(Location(str(run))) for run in sorted(released)[:3]], {}

    def does_train(self, folder):
        losses = [self.chance.random() for _ in range(self.chance.randint(1, 3))]
        model = adapted(base=self.chance.randint(0, 1))
        own_run(self.storage.uri, f"toy/{folder.name}", *losses, model=model, keep_best=1, keep_last=1)

    does_train_more = does_train

    def does_tag(self, folder):
        if run := read_run(folder):
            label(run, {"number": str(self.chance.random())}, None)

    def does_pin(self, folder):
        if (run := read_run(folder)) and run.latest:
            pin([run.latest], "reader:test", 0)

    def does_remove(self, folder):
        plan_removal(f"toy/{folder.name}{self.chance.choice(['', '@best'])}", self.storage).carry_out()

    def does_collect(self, folder):
        plan_collection(self.storage, None, Policy(keep_runs=self.chance.choice([None, 2]))).carry_out()

    def does_repair(self, folder):
        Repair(self.storage, f"toy/{folder.name}", dry_run=False).run()

    def does_copy_by_hand(self, folder):
        self._backups.append(files_of(folder))
        if self.chance.random() < 0.7:
            delete(folder)
        put(folder, self.chance.choice(self._backups))

    def does_delete_by_hand(self, folder):
        delete(folder / self.chance.choice(["journal", "checkpoints"]))

    def does_damage(self, folder):
        for path in (folder / "journal").walk()[:1]:
            file = folder / f"journal/{path}"
            file.replace(self.chance.choice([b"{", file.read().replace(b'"val_loss":0.', b'"val_loss":1.')]))

    def does_put_an_old_index_back(self, folder):
        earlier, self._old_indexes = self._old_indexes, {file: file.read_bytes() for file in self._index.glob("*")}
        for file, data in earlier.items():
            file.write_bytes(data)

    def answers(self, name):
        def answer(question):
            try:
                return question()
            except KeepbestError as error:
                return str(error)

        found = survey(self.storage / "toy/runs")
        return (
            found.runs,
            found.notes,
            found.vacant,
            cli("resolve", "toy@best", "--storage", self.storage),
            answer(lambda: plan_collection(self.storage, None, Policy()).to_json(dry_run=True)),
            answer(lambda: plan_removal(f"toy/{name}", self.storage).to_json(dry_run=True)),
        )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_answers_are_the_same_without_the_index_whatever_happens(bucket, home, seed, monkeypatch):
    monkeypatch.setattr(Claim, "_beat", lambda self: None)  # A killed writer's thread would go on.
    world, names = World(bucket, home, chance := random.Random(seed)), ["a", "a-1", "b", "c"]
    deeds, story = [name for name in dir(world) if name.startswith("does_")], []
    for name in names:
        world.does_train(world.storage / f"toy/runs/{name}")
    for deed in chance.sample(deeds * 3, 3 * len(deeds)):
        name, requests = chance.choice(names), chance.choice([chance.randrange(60), 10_000])
        story.append((deed, name, requests))
        with killed_after(requests):
            getattr(world, deed)(world.storage / f"toy/runs/{name}")
        with without_index():
            expected = world.answers(name)
        assert world.answers(name) == expected, story
