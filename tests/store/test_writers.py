"""One writer per run, and a store that fails at the worst moment."""

import contextlib
import errno
import itertools
import os
import random
import time
from unittest import mock

import pytest
import torch

import keepbest
from keepbest.errors import InputError, KeepbestError, StoreError, SupersededError
from keepbest.store import liveness, pins, resolution
from keepbest.store.backends import local
from keepbest.store.journal import RunJournal
from keepbest.store.location import Location
from keepbest.store.ownership import Claim, check_reachable, wait_until_free
from keepbest.store.records import Start
from keepbest.store.runs import read_run
from tests.support.commands import cli, command
from tests.support.stores import Writer, pause, steps, unreferenced_files, write_run

OPERATIONS = ("read", "read_into", "first_names", "names", "walk", "write", "create", "delete", "remove_if_empty")


def elsewhere(writer):
    RunJournal(writer.folder).append("claim", lambda state: state.but(owner=state.owner.but(machine="elsewhere")))


def test_a_second_writer_is_refused_while_the_first_lives(storage, monkeypatch):
    monkeypatch.setenv("KEEPBEST_LEASE_SECONDS", "4")
    first = Writer(storage)
    with pytest.raises(InputError, match=f"toy/first is being trained by process {os.getpid()}"):
        Writer(storage)
    elsewhere(first)  # Then only its heartbeat shows that it lives.
    with pytest.raises(InputError, match="is being trained"):
        Writer(storage)
    assert first.save(0.5).saved.step == 1
    first.claim.finish("finished")


def test_of_two_that_find_a_run_free_one_gets_it(storage):
    folder = write_run(storage, "first", [0.5]).folder
    seen = wait_until_free(folder)
    winner = Claim(folder, seen, Start(time=0))
    with pytest.raises(InputError, match="is being trained"):
        Claim(folder, seen, Start(time=0))
    winner.finish("finished")


@pytest.mark.slow
def test_a_dead_writers_run_is_lost_and_is_taken_over_without_waiting_for_its_lease(storage, monkeypatch):
    monkeypatch.setenv("KEEPBEST_LEASE_SECONDS", "100000")
    script = f"import os; from tests.support.stores import Writer; Writer({storage!r}).save(0.5); os._exit(9)"
    assert command("-c", script, program="python", PYTHONPATH=os.getcwd()).status == 9
    for outcome in ("finished", "failed", "stopped"):
        write_run(storage, outcome, [0.6], outcome)
    running = Writer(storage, "running")

    statuses = {run["run"]: run["status"] for run in cli("ls", "toy", "--storage", storage, "--json").json}
    assert statuses == {"first": "lost"} | {name: name for name in ("finished", "failed", "stopped", "running")}
    assert steps(write_run(storage, "first", [0.4])) == [1, 2]
    running.claim.finish("finished")


def test_a_writer_that_died_on_another_machine_is_outwaited(storage, monkeypatch, said):
    monkeypatch.setenv("KEEPBEST_LEASE_SECONDS", "1")
    dead = Writer(storage)
    elsewhere(dead)
    pause(dead)
    liveness.heartbeat_file(dead.folder, dead.claim.token).replace(
        liveness.Beat(time=time.time(), lease=1.5).to_bytes()
    )

    assert write_run(storage, "first", [0.4]).status == "finished"
    assert "Waiting to see whether" in said()


def frozen_and_tuned(writer):
    torch.manual_seed(0)
    return {"model": writer.model, "frozen": torch.nn.Linear(80, 80)}


@contextlib.contextmanager
def intercepting(monkeypatch, number, action):
    """Calls `action(operation)` in place of the store's operation with this number. Yields those seen."""
    seen = []

    def wrap(original):
        def wrapper(location, *arguments):
            seen.append(location)
            operation = lambda: original(location, *arguments)  # noqa: E731
            return action(operation) if len(seen) == number + 1 else operation()

        return wrapper

    with monkeypatch.context() as patch:
        for name in OPERATIONS:
            patch.setattr(Location, name, wrap(getattr(Location, name)))
        yield seen


def assert_sound(folder, best_committed):
    run = read_run(folder)
    for checkpoint in run.checkpoints:
        assert not checkpoint.verify()
        assert keepbest.resolve(checkpoint.uri).state_dict()["bias"].item() == checkpoint.saved.step
    assert run.best.saved.metrics["val_loss"] <= best_committed


@pytest.mark.slow
def test_whenever_a_writer_is_paused_and_superseded_it_harms_no_listed_checkpoint(storage, monkeypatch):
    for number in itertools.count():
        name = f"run-{number}"
        old = Writer(storage, name, keep_best=1, keep_last=1)
        old.save(0.5, items=frozen_and_tuned(old))
        taken_over = []

        def take_over_first(operation, old=old, name=name, taken_over=taken_over):
            pause(old)
            new = Writer(storage, name, keep_best=1, keep_last=1)
            for loss in (0.3, 0.35):
                new.save(loss, items=frozen_and_tuned(new))
            taken_over.append(new.claim.finish("finished").state)
            return operation()

        with intercepting(monkeypatch, number, take_over_first), contextlib.suppress(SupersededError):
            old.save(0.4, items=frozen_and_tuned(old))
        if not taken_over:
            old.claim.finish("finished")
            break
        for late in (lambda old=old: old.save(0.0), lambda old=old: old.claim.finish("failed")):
            with pytest.raises(SupersededError, match="taken over"):
                late()
        assert read_run(old.folder).state == taken_over[0]
        assert_sound(old.folder, 0.3)
    assert number > 8


def test_a_writer_that_is_superseded_halfway_through_a_file_says_so(tmp_path):
    old, fsync = Writer(tmp_path, "first"), os.fsync
    old.save(0.5)

    def take_over_first(descriptor):
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith(".index.json"):
            pause(old)
            Writer(tmp_path, "first").claim.finish("finished")
        fsync(descriptor)

    with mock.patch("os.fsync", take_over_first), pytest.raises(SupersededError, match="taken over"):
        old.save(0.4)
    assert_sound(old.folder, 0.5)


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("how", ["refused", "answer lost", "process dies"])
def test_whichever_operation_fails_every_listed_checkpoint_loads_and_the_best_is_kept(tmp_path, monkeypatch, seed, how):
    class Died(BaseException):
        pass

    def fail(operation):
        if how == "answer lost":
            operation()
        raise Died if how == "process dies" else StoreError("The store failed.")

    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    generator = random.Random(seed)
    losses = [generator.random() for _ in range(5)]
    for number in itertools.count():
        writer = Writer(tmp_path, f"run-{number}", keep_best=1, keep_last=1)
        committed = [writer.save(losses[0], items=frozen_and_tuned(writer)).saved.metrics["val_loss"]]
        with intercepting(monkeypatch, number, fail) as seen, contextlib.suppress(StoreError, Died):
            for loss in losses[1:]:
                writer.save(loss, items=frozen_and_tuned(writer))
                committed.append(loss)
        pause(writer)
        assert_sound(writer.folder, min(committed))

        recovered = write_run(tmp_path, f"run-{number}", [2.0], keep_best=1, keep_last=1)
        assert_sound(writer.folder, min(committed))
        assert not unreferenced_files(recovered)
        if len(seen) <= number:
            break
    assert number > 40


def test_a_disk_that_fills_names_the_path_and_spares_the_first_checkpoint(project, monkeypatch):
    write = local._write

    def write_until_full(path, chunks, *, durable):
        if "step-00000020" in path:
            write(path, chunks[:1], durable=durable)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(path, chunks, durable=durable)

    monkeypatch.setattr(local, "_write", write_until_full)
    with pytest.raises(StoreError, match=r"Cannot write /.*step-00000020/.*No space left on device"):
        project.train(epochs=3)
    run = project.run()
    assert (run.status, steps(run), run.latest.verify(), unreferenced_files(run)) == ("failed", [10], [], set())


def test_a_store_that_is_busy_twice_is_retried_and_one_that_stays_busy_fails_clearly(bucket, proxy, monkeypatch):
    writer = Writer(bucket)
    verdicts = iter([503, 503])
    proxy.rule = lambda method, path: next(verdicts, None) if "safetensors" in path else None
    assert not writer.save(0.5).verify() and next(verdicts, "used") == "used"

    monkeypatch.setenv("KEEPBEST_STORE_RETRY_SECONDS", "0.3")
    proxy.rule = lambda method, path: 503 if "manifest" in path else None
    with pytest.raises(StoreError, match=rf"Cannot write {bucket}/.*manifest.*503 SlowDown \(tried \d+ times\)"):
        writer.save(0.4)
    proxy.rule = lambda method, path: None
    assert steps(writer.claim.finish("failed")) == [1]


def test_a_store_that_refuses_deletes_costs_one_warning(project, bucket, proxy, said):
    project.storage = bucket
    proxy.rule = lambda method, path: 403 if method in ("DELETE", "POST") else None  # On Azure, a delete is a batch.
    run = project.train(params__losses=[0.4, 0.3, 0.2], epochs=3, checkpoint__keep_best=1, checkpoint__keep_last=1)
    assert (run.status, steps(run)) == ("finished", [30])
    assert 1 <= said().count("could not be removed") <= 2  # Once while training, and once in the last sweep.


def test_a_pinned_checkpoint_stays_until_its_pin_is_released_or_expires(storage):
    writer = Writer(storage, keep_best=1, keep_last=1)
    with pins.pinned(first := writer.save(0.9)):
        pins.pin([writer.save(0.8)], "reader:dead", until=time.time() - 1)
        assert steps(writer.save(0.7).run) == [1, 3] and not first.verify()
    assert steps(writer.save(0.6).run) == [4]
    with pytest.raises(KeepbestError, match="has just been pruned"), pins.pinned(first):
        pass
    writer.claim.finish("finished")


def test_a_reader_who_may_not_write_goes_on_without_a_pin_and_is_told_if_it_loses(bucket, proxy, said):
    writer = Writer(bucket, keep_best=1, keep_last=1)
    writer.save(0.9)
    proxy.rule = lambda method, path: None if method == "GET" else 403
    with pins.pinned(checkpoint := resolution.resolve("toy", bucket).checkpoint):
        assert "cannot be pinned" in said() and not checkpoint.verify()
    proxy.rule = lambda method, path: None
    writer.save(0.1)

    with pytest.raises(KeepbestError, match="was pruned by its run before it could be read") as failure:
        checkpoint.index("model")
    assert not isinstance(failure.value, keepbest.DamagedCheckpointError)
    writer.claim.finish("finished")


def test_a_worker_that_cannot_see_the_drivers_folder_is_refused(tmp_path):
    writer = Writer(tmp_path / "seen")
    check_reachable(writer.folder, writer.claim.token, 0)
    with pytest.raises(InputError, match=r"Worker 1 on .* cannot see .*Use a bucket .* every node mounts"):
        check_reachable(Location(str(tmp_path / "its own disk")), writer.claim.token, 1)
