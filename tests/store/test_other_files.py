"""keepbest deletes only what it wrote, and blames only what is damaged."""

import contextlib
import itertools
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
from torch import nn

import keepbest
from keepbest.checkpoint.curves import Watcher
from keepbest.errors import AccessDeniedError, InputError, KeepbestError, StoreError, SupersededError
from keepbest.executors.launch.lease import Lease
from keepbest.integrations.own_loop.run_writer import folder_of
from keepbest.jobs import predict
from keepbest.store import pins, resolution
from keepbest.store.aliases import Alias, Verdict
from keepbest.store.backends.local import LocalBackend
from keepbest.store.curves import Point, write_segment
from keepbest.store.evaluations import Evaluation, evaluations_of, keep_evaluation
from keepbest.store.liveness import stop_file
from keepbest.store.location import Location
from keepbest.store.ownership import Claim, check_writable
from keepbest.store.records import Code, Link, Start
from keepbest.store.runs import read_run
from tests.store.test_writers import intercepting
from tests.support.commands import cli, eventually
from tests.support.stores import Writer, is_repeatable, record, steps, tensor_file, unreferenced_files, write_run

YES = Verdict(promoted=True, reason="Better.")
FOREIGN = [
    "notes.txt",
    "code/abc/mine.py",
    "journal/diary.txt",
    "checkpoints/backup/model.a0001.r0-000.safetensors",
    "checkpoints/step-00000001/model.a0001.r0-000.safetensors",
    "checkpoints/step-00000001/model.a0001.bin",
    "shared/model.a0001.json",
]


def evaluation_of(checkpoint):
    code = Code(name="Toy", module="toy", digest="0")
    facts = {"split": "test", "examples": 1, "data": "1-a", "params": {}, "metrics": {}, "intervals": {}, "workers": []}
    return Evaluation(id="e", time=0, checkpoint=checkpoint.saved, code=code, **facts)


def remove(folder):
    for path in folder.walk():
        (folder / path).delete()


def test_neither_a_failed_start_nor_a_sweep_removes_files_that_were_there(storage):
    folder = folder_of("toy/first", storage)
    for path in FOREIGN:
        (folder / path).write([b"A month of work."])
    Claim(folder, None, Start(time=0), files={"code/abc/mine.py": b"A month of work.", "code/abc/new.py": b""}).give_up(
        "failed", ""
    )
    assert sorted(folder.walk()) == sorted(FOREIGN)
    for _ in range(2):
        write_run(storage, "first", [0.5, 0.4], keep_best=1, keep_last=1)
    assert set(FOREIGN) <= set(folder.walk())


def test_a_failed_start_removes_the_folders_that_it_made_and_no_others(tmp_path):
    (tmp_path / "toy/runs/first/plots").mkdir(parents=True)
    for name in ("toy/first", "other/first"):
        Claim(folder_of(name, tmp_path), None, Start(time=0), files={"code/a/b.py": b""}).give_up("failed", "")
    assert [path.name for path in tmp_path.rglob("*")] == ["toy", "runs", "first", "plots"]


def test_a_create_whose_answer_was_lost_has_won_unless_another_was_first(bucket, proxy):
    file = Location(bucket) / "file"
    for data, won in ((b"mine", True), (b"later", False)):
        verdicts = iter(["lose the answer"])
        proxy.rule = lambda method, path, verdicts=verdicts: next(verdicts, None) if method == "PUT" else None
        assert file.create(data) == won
    verdicts = iter(["lose the answer", None, "lose the answer"])
    proxy.rule = lambda method, path: next(verdicts, None) if method == "PUT" else None
    check_writable(Location(bucket))


@pytest.mark.parametrize(("summary", "kept"), [(b'{"files": ["part-ab-0"]}', True), (b"{}", False), (None, False)])
def test_a_prediction_that_fails_removes_its_parts_unless_its_summary_arrived(tmp_path, summary, kept):
    out = Location(str(tmp_path))
    for name, data in {"part-ab-0": b"mine", "part-cd-0": b"another's", predict.SUMMARY: summary}.items():
        if data:
            (out / name).write([data])
    predict._clear_up(out, "part-ab", [])
    assert (out / "part-ab-0").exists() == kept and (out / "part-cd-0").exists()


def resume(storage, save=()):
    with keepbest.open_run("toy/first", storage=storage, params={"lr": 0.1}, metric="val_loss", mode="min") as run:
        step = run.restore(model=(model := nn.Linear(2, 1)))
        for later in save:
            run.save(later, {"val_loss": 1}, model=model)
    return step


@contextlib.contextmanager
def not_yet_copied(*files):
    contents = [file.read() for file in files]
    for file in files:
        file.delete()
    yield
    for file, data in zip(files, contents, strict=True):
        file.replace(data)


def test_a_resume_that_finds_nothing_whole_marks_nothing(tmp_path):
    run = write_run(tmp_path, "first", [0.5, 0.4], "stopped")
    with not_yet_copied(*map(tensor_file, run.checkpoints)), pytest.raises(KeepbestError, match="being copied"):
        resume(tmp_path)
    assert steps(read_run(run.folder)) == [1, 2] and resume(tmp_path) == 2


def test_a_marked_checkpoint_whose_files_arrive_can_be_read_pinned_and_resumed_from(tmp_path):
    run = write_run(tmp_path, "first", [0.5, 0.4])
    write_segment(run.folder, run.state.id, 1, 0, {"train_loss": [Point(2, 0.4, 0)]})
    with not_yet_copied(tensor_file(run.latest)):
        assert resume(tmp_path) == 1
        with pytest.warns(UserWarning, match="is damaged"):
            assert keepbest.resolve("toy@best", tmp_path).step == 1
    assert {keepbest.resolve(ref, tmp_path).step for ref in ("toy", "toy@latest", run.latest.uri)} == {2}
    with pins.pinned(run.latest):
        assert resume(tmp_path) == 2
    now = read_run(run.folder)
    assert (steps(now), now.state.damaged, len(now.history()["train_loss"])) == ([1, 2], (), 1)


def test_a_mended_checkpoint_is_listed_again_once_the_run_has_caught_up_with_it(tmp_path):
    run = write_run(tmp_path, "first", [0.5, 0.6, 0.1], data=None, keep_best=2, keep_last=1)
    with not_yet_copied(tensor_file(run.latest)):
        resume(tmp_path, save=[2])
    assert resume(tmp_path, save=[3, 4]) == 2
    assert resume(tmp_path) == 4 and read_run(run.folder).best.saved == run.latest.saved


@pytest.mark.parametrize("arrived", [0, 1, 4])
def test_a_run_whose_journal_is_half_copied_is_left_alone(tmp_path, arrived):
    run = write_run(tmp_path, "first", [0.5, 0.4, 0.3])
    entries = [run.folder / f"journal/{name}" for name in reversed((run.folder / "journal").names())]
    remove(run.folder / "heartbeats")
    with not_yet_copied(*entries[arrived:]), pytest.MonkeyPatch.context() as patch:
        patch.setenv("KEEPBEST_LEASE_SECONDS", "0")
        before = run.folder.walk()
        with pytest.raises(InputError, match="If the store is being copied"):
            resume(tmp_path)
        assert run.folder.walk() == before
    assert resume(tmp_path) == 3


def test_nothing_that_named_a_deleted_run_names_its_successor(tmp_path, home):
    old, alias = write_run(tmp_path, "first", [0.5]).latest, Alias(Location(str(tmp_path)), "toy", "champion")
    record(alias, old, YES)
    shutil.rmtree(old.run.folder.uri)
    new = write_run(tmp_path, "first", [0.5])

    for use in (
        alias.resolve,
        lambda: resolution.follow(Link(uri=old.uri, id=old.saved.id)),
        lambda: pins.pin([old], "reader:late", None),
        lambda: pins.unpin(old.run.folder, alias.state().current.pin),
        lambda: old.index("model"),
    ):
        with pytest.raises(KeepbestError) as refusal:
            use()
        assert not isinstance(refusal.value, keepbest.DamagedCheckpointError)
    assert keep_evaluation(old.run, evaluation_of(old), b"table").folder.uri.startswith(str(home))
    record(alias, new.latest, YES, forced=True)
    with pytest.raises(KeepbestError, match="has been removed"):
        alias.roll_back()
    assert not evaluations_of(new) and alias.resolve().saved == new.latest.saved


@pytest.mark.parametrize("successors_saves", [1, 2, 3])
def test_whenever_a_run_is_deleted_its_writer_harms_no_successor(tmp_path, monkeypatch, successors_saves):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    for number in itertools.count():
        name, successors = f"run-{number}", []
        old = Writer(tmp_path, name, keep_best=1, keep_last=1)
        old.save(0.5)

        def replace_first(operation, old=old, name=name, successors=successors):
            shutil.rmtree(old.folder.uri)
            successors.append(write_run(tmp_path, name, [0.1] * successors_saves))
            return operation()

        with intercepting(monkeypatch, number, replace_first), contextlib.suppress(SupersededError):
            old.save(0.4)
            old.claim.finish("finished")
        if not successors:
            break
        with pytest.raises(SupersededError):
            old.claim.give_up("failed", "")
        run = read_run(old.folder)
        assert run.state == successors[0].state and not any(checkpoint.verify() for checkpoint in run.checkpoints)
    assert number > 15


def test_the_writer_of_a_deleted_run_leaves_no_file_or_point_in_its_successor(storage):
    model, options = nn.Linear(1, 1), {"storage": storage, "background": False}
    with pytest.raises(SupersededError), keepbest.open_run("toy/first", **options) as old:
        old.save(1, {"old": 1}, model=model)
        first = read_run(folder := Location(old.uri))
        remove(folder)
        with keepbest.open_run("toy/first", **options) as new:
            write_segment(folder, first.state.id, 1, 0, {"old": [Point(1, 1, 0)]})  # It was on its way.
            new.save(2, {"new": 1}, model=model)
        files = folder.walk()
        old.save(2, {"old": 1}, model=model)
    run = read_run(folder)
    assert (folder.walk(), list(run.history(is_repeatable)), run.latest.verify()) == (files, ["new"], [])


def test_stray_files_anywhere_in_a_store_change_nothing(storage):
    run, root = write_run(storage, "first", [0.5] * 9), Location(storage)
    alias = Alias(root, "toy", "champion")
    record(alias, run.latest, YES)
    keep_evaluation(run, evaluation_of(run.latest), b"table")
    commands = [("ls",), ("ls", "toy"), ("ls", "toy/first"), ("ls", "toy@champion"), ("show", "toy@champion")]
    before = [cli(*words, "--storage", storage).out for words in commands]

    paths = root.walk()
    folders = {str(parent) for path in paths for parent in Path(path).parents} - {"."}
    strays = [f"{folder}/{name}" for folder in folders for name in ("Thumbs.db", "README", ".DS_Store")]
    strays += [f"{Path(path).parent}/._{Path(path).name}" for path in paths]
    strays += [f"toy/runs/first/journal/{number} (copy).json" for number in range(10)]
    for path in [*strays, "Thumbs.db", "toy/aliases/@eaDir/index"]:
        (root / path).write([b"\0\5\26\7"])

    assert [cli(*words, "--storage", storage).out for words in commands] == before and all(before)
    assert len(evaluations_of(run)) == 1 and write_run(storage, "first", [0.4]).state.step == 10


@pytest.mark.parametrize("status", [403, 503])
def test_only_a_refusal_is_taken_for_a_user_who_may_only_read(bucket, proxy, monkeypatch, home, status):
    checkpoint, root = write_run(bucket, "first", [0.5]).latest, Location(bucket)
    monkeypatch.setenv("KEEPBEST_STORE_RETRY_SECONDS", "0")
    proxy.rule = lambda method, path: None if method == "GET" else status

    def read_pinned():
        with pins.pinned(checkpoint):
            pass

    keep = lambda: keep_evaluation(checkpoint.run, evaluation_of(checkpoint), b"table")  # noqa: E731
    for action in (keep, read_pinned, Lease(root, "job", 8).hold):
        with pytest.raises(StoreError, match="503") if status == 503 else contextlib.nullcontext():
            action()
    with pytest.raises(StoreError if status == 503 else InputError, match=str(status)) as failure:
        check_writable(root)
    assert home.exists() == (status == 403) and not isinstance(failure.value, AccessDeniedError)


@pytest.mark.parametrize("outcome", ["failed", "stopped"])
def test_an_extension_that_commits_nothing_leaves_the_run_finished_as_it_was(tmp_path, outcome):
    before = write_run(tmp_path, "first", [0.5])
    writer = Writer(tmp_path)
    write_segment(writer.folder, before.state.id, 2, 0, {"train_loss": [Point(2, 9, 0)]})
    (writer.folder / f"checkpoints/step-00000002/model.{writer.attempt.tag}.r0-000.safetensors").write([b"half"])
    writer.claim.give_up(outcome, "The schedule has ended.")

    run = read_run(writer.folder)
    assert run.state.but(attempts=before.state.attempts) == before.state
    assert not run.history() and not unreferenced_files(run)
    with pytest.raises(SupersededError):
        writer.save(0.4)

    writer = Writer(tmp_path)
    writer.save(0.4)
    writer.claim.give_up(outcome, "")
    assert (read_run(writer.folder).status, writer.attempt.attempt) == (outcome, 3)


def test_a_stop_is_seen_where_an_absent_name_is_remembered_until_its_folder_is_read(tmp_path, monkeypatch):
    """As an NFS client does."""
    absent, read, names = set(), LocalBackend.read, LocalBackend.names

    def remembering(backend, uri, limit):
        if uri in absent or not os.path.exists(uri):
            absent.add(uri)
            raise FileNotFoundError(uri)
        return read(backend, uri, limit)

    monkeypatch.setattr(LocalBackend, "read", remembering)
    monkeypatch.setattr(LocalBackend, "names", lambda backend, uri: (names(backend, uri), absent.clear())[0])
    (watcher := Watcher(Location(str(tmp_path)), "token", mock.Mock())).start()
    eventually(lambda: absent)
    stop_file(Location(str(tmp_path)), "token").replace(b"stop")
    assert watcher.stop_requested.wait(2)
    watcher.close()
