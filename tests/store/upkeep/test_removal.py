import errno
import os
import pty
import subprocess
import time
from unittest import mock

import botocore.session
import pytest

import keepbest
from keepbest.errors import SupersededError
from keepbest.store.backends.local import LocalBackend
from keepbest.store.finding import find_runs
from keepbest.store.journal import RunJournal
from keepbest.store.location import Location
from keepbest.store.pins import pinned
from keepbest.store.runs import read_run
from keepbest.store.upkeep import gc
from keepbest.store.upkeep.rm import plan_removal
from tests.support.commands import BIN, cli
from tests.support.stores import Writer, bytes_in, own_run, pause, promote, steps, unreferenced_files, write_run


def lose(writer):
    """As if it slept on another machine."""
    pause(writer)
    RunJournal(writer.folder).append("claim", lambda state: state.but(owner=state.owner.but(machine="elsewhere")))


def names(storage):
    return [run.name for run in find_runs(Location(storage), "toy")]


def age(folder, days):
    for path in folder.walk():
        os.utime((folder / path).uri, (time.time() - days * 86400,) * 2)


def test_rm_frees_what_it_said_and_leaves_other_peoples_files(storage):
    own_run(storage, "toy/stays", 0.1)
    run = own_run(storage, "toy/goes", 0.3, 0.2)
    (run.folder / "checkpoints/notes.txt").replace(b"mine")
    before = bytes_in(storage)
    said = cli("rm", "toy/goes", "--dry-run", "--storage", storage, "--json").json
    assert bytes_in(storage) == before == cli("du", "--storage", storage, "--json").json["bytes"]
    done = cli("rm", "toy/goes", "--yes", "--storage", storage, "--json").json
    assert said["bytes"] == done["bytes"] == before - bytes_in(storage)
    assert run.folder.walk() == ["checkpoints/notes.txt"] and "notes.txt" in done["kept"][0]["what"]
    assert names(storage) == ["stays"] and steps(own_run(storage, "toy/goes", 0.5)) == [1]


def test_rm_of_a_checkpoint_leaves_the_others_whole(store):
    own_run(store, "toy/first", 0.1, 0.2, 0.3)
    assert "toy/first@step=1" in cli("rm", "toy@best", "--yes").out
    (run,) = find_runs(Location(store), "toy")
    assert steps(run) == [2, 3] and not unreferenced_files(run) and not run.latest.verify()
    assert keepbest.resolve("toy@best").step == 2


def test_without_a_terminal_or_yes_nothing_is_removed(store):
    own_run(store, "toy/old", 0.2), own_run(store, "toy/new", 0.1)
    for words in (["rm", "toy/old"], ["gc", "--keep-runs", 1]):
        outcome = cli(*words)
        assert outcome.status == 2 and "toy/old" in outcome.err and "--yes" in outcome.err
    assert names(store) == ["old", "new"]


@pytest.mark.parametrize(("answer", "left"), [(b"\n", ["old", "new"]), (b"y\n", ["new"])])
def test_a_terminal_is_asked(store, answer, left):
    own_run(store, "toy/old", 0.2), own_run(store, "toy/new", 0.1)
    keyboard, terminal = pty.openpty()
    os.write(keyboard, answer)
    done = subprocess.run([BIN / "keepbest", "rm", "toy/old"], stdin=terminal, capture_output=True, text=True)
    os.close(keyboard), os.close(terminal)
    assert "[y/N]" in done.stderr and names(store) == left and done.returncode == (len(left) == 2)


def test_what_is_needed_stays_and_the_reason_is_given(store, project):
    project.storage = store
    former, champion, read, _, _ = (
        own_run(store, f"toy/{n}", 0.1) for n in ("former", "champion", "read", "kept", "free")
    )
    promote(former.best), promote(champion.best)
    cli("tag", "toy/kept", "keep=true")
    project.train(run="parent", epochs=1)
    with pytest.raises(keepbest.KeepbestError, match="feature server"):
        down = project.add("    def setup(self, run): raise RuntimeError('the feature server is down')")
        project.train(experiment="other", run="child", recipe=down, init_from="toy/parent@latest")
    live = Writer(store, "live")
    live.save(0.1)
    reasons = {
        "former": "rolled back",
        "champion": "is toy@champion",
        "read": "a job that reads it",
        "kept": "keep=true",
        "parent": "other/child starts from",
        "live": "being trained",
    }
    with pinned(read.best):
        for name, reason in reasons.items():
            for ref in (f"toy/{name}", f"toy/{name}@latest"):
                outcome = cli("rm", ref, "--yes")
                assert outcome.status == 2 and reason in outcome.err
        done = cli("rm", "toy/*", "--yes", "--json").json
    assert [found["what"] for found in done["removed"]] == ["toy/free"] and len(done["kept"]) == len(reasons)
    live.save(0.2), live.claim.finish("finished")


@pytest.mark.parametrize("meanwhile", ["promote", "resume"])
def test_a_run_that_is_taken_into_use_after_the_plan_stays(store, meanwhile):
    run = own_run(store, "toy/first", 0.1)
    plan = plan_removal("toy/first", Location(store))
    promote(run.best) if meanwhile == "promote" else own_run(store, "toy/first", 0.2)
    done = plan.carry_out()
    assert not done.removals and "toy/first" in done.kept and not read_run(run.folder).best.verify()


def test_a_sleeping_writer_cannot_build_on_what_was_removed(store):
    writer = Writer(store)
    writer.save(0.1), writer.save(0.2)
    pause(writer), age(writer.folder, 0.01)
    assert "being trained" in cli("rm", "toy/first@step=2", "--yes").err  # Its process is here, and only suspended.
    lose(writer), age(writer.folder, 0.01)
    assert cli("rm", "toy/first@step=2", "--yes").status == 0
    with pytest.raises(SupersededError):
        writer.save(0.3)
    assert steps(read_run(writer.folder)) == [1]


def test_a_clock_that_runs_ahead_does_not_make_a_live_run_removable(store):
    writer = Writer(store)
    writer.save(0.1)
    RunJournal(writer.folder).append("claim", lambda state: state.but(owner=state.owner.but(machine="elsewhere")))
    with mock.patch("time.time", lambda now=time.time: now() + 10**6):
        assert "being trained" in cli("rm", "toy/first", "--yes").err
        assert cli("gc", "--yes", "--json").json["removed"] == []
    writer.claim.finish("finished")


def test_rm_works_on_a_full_disk(store):
    run = own_run(store, "toy/first", 0.1)
    room, create = bytes_in(store), LocalBackend.create

    def while_there_is_room(self, uri, data):
        if bytes_in(store) + len(data) > room:
            raise OSError(errno.ENOSPC, "No space left on device")
        return create(self, uri, data)

    with mock.patch.object(LocalBackend, "create", while_there_is_room):
        assert cli("rm", "toy/first", "--yes").status == 0
    assert not os.path.exists(run.folder.parent.parent.uri)


def test_a_policy_spares_the_best_and_is_not_fooled_by_failures(store):
    for number, loss in enumerate([0.1, 0.5, 0.4, 0.3, 0.6]):
        write_run(store, f"night-{number}", [loss])
    for number in (5, 6, 7):
        write_run(store, f"night-{number}", [], outcome="failed")
    assert cli("gc", "--older-than", "1h", "--keep-runs", 2, "--yes", "--json").json["removed"] == []
    done = cli("gc", "--keep-runs", 2, "--yes", "--json").json
    assert names(store) == [f"night-{number}" for number in (0, 3, 4, 5, 6, 7)]
    assert done["kept"] == [{"what": "toy/night-0", "why": "it holds toy@best"}]
    cli("gc", "toy", "--older-than", "0s", "--yes")
    assert names(store) == ["night-0", "night-4"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["gc", "--older-than", "30"], "as in 30d"),
        (["gc", "--keep-runs", "0"], "at least 1"),
        (["gc", "toys"], 'Did you mean "toy"'),
        (["gc", "", "--keep-runs", "1", "--yes"], "cannot name an experiment"),
        (["rm", "toy"], "whole experiment"),
        (["rm", "toy/frist"], 'Did you mean "first"'),
        (["rm", "toy/../toy"], "cannot name a run"),
        (["du", "toys"], 'Did you mean "toy"'),
        (["repair", "toys"], 'Did you mean "toy"'),
        (["tag", "toy/first", "baseline"], "KEY=VALUE"),
        (["tag", "toy", "a=b"], "EXPERIMENT/RUN"),
    ],
)
def test_bad_input_is_refused(store, words, message):
    write_run(store, "first", [0.1])
    outcome = cli(*words)
    assert outcome.status == 2 and message in outcome.err


def test_gc_clears_a_dead_attempt_old_temporary_files_and_old_logs(store, home):
    writer = Writer(store)
    writer.save(0.1)
    with (
        mock.patch.object(writer.attempt, "_before_commit", side_effect=keepbest.StoreError),
        pytest.raises(keepbest.StoreError),
    ):
        writer.save(0.2)
    lose(writer)
    (temporary := writer.folder / f"journal/.{'a' * 32}.tmp").replace(b"half")
    logs = Location(str(home / "logs"))
    (logs / "20200101-000000-1.log").replace(b"old"), (logs / "mine.log").replace(b"mine")
    age(logs, 31)
    (logs / "20300101-000000-1.log").replace(b"new")
    assert [found["kind"] for found in cli("gc", "--yes", "--json").json["removed"]] == ["logs"]  # It may only sleep.
    age(writer.folder, 2)
    assert [found["kind"] for found in cli("gc", "--yes", "--json").json["removed"]] == ["leftovers"]
    run = read_run(writer.folder)
    assert steps(run) == [1] and not unreferenced_files(run) and not temporary.exists() and run.status == "lost"
    assert logs.names() == ["20300101-000000-1.log", "mine.log"]


def test_gc_leaves_a_store_that_is_half_copied(store):
    run = own_run(store, "toy/first", 0.1)
    for name in (run.folder / "journal").names():
        (run.folder / "journal" / name).delete()
    age(Location(store), 2)
    done = cli("gc", "--yes", "--json").json
    assert done["removed"] == [] and "keepbest repair toy/first" in str(done["kept"])


@pytest.mark.on("s3")
def test_gc_aborts_its_own_abandoned_uploads(bucket, monkeypatch):
    write_run(bucket, "first", [0.1])
    client, prefix = botocore.session.get_session().create_client("s3"), bucket.removeprefix("s3://keepbest/")
    for path in ("toy/runs/first/checkpoints/step-00000002/model.a0001.r0-000.safetensors", "toy/my-backup.tar"):
        client.create_multipart_upload(Bucket="keepbest", Key=f"{prefix}/{path}")
    monkeypatch.setattr(gc, "ABANDONED_SECONDS", -10)
    assert [found["kind"] for found in cli("gc", "--yes", "--storage", bucket, "--json").json["removed"]] == ["uploads"]
    assert [upload.path for upload in Location(bucket).unfinished_uploads()] == ["toy/my-backup.tar"]


def test_a_step_that_is_saved_again_after_rm_has_another_uri(store):
    removed = own_run(store, "toy/first", 0.3, 0.2).latest.uri
    cli("rm", removed, "--yes")
    assert own_run(store, "toy/first", 0.1).latest.uri.startswith(f"{removed}-")


def test_nothing_is_changed_in_a_run_whose_journal_is_behind_its_files(store):
    run = own_run(store, "toy/first", *[0.5] * 5, keep_last=None)
    journal = RunJournal(run.folder)
    for entry in list(journal.entries()):
        if entry.state.step > 2:
            journal.file(entry.number).delete()
    files = run.folder.walk()
    for words in (["rm", "toy/first@step=1", "--yes"], ["tag", "toy/first", "a=b"]):
        assert "keepbest repair toy/first" in cli(*words).err and run.folder.walk() == files


def test_a_policy_leaves_the_run_that_decides_what_is_best(store):
    write_run(store, "best", [0.1], outcome="stopped"), write_run(store, "judge", [0.5], as_of="2026-03-06")
    write_run(store, "other-data", [0.9], outcome="failed", data="1-b")
    cli("gc", "--keep-runs", 1, "--yes")
    assert cli("resolve", "toy", "--json").json["run"] == "best"


def test_a_run_that_may_not_be_removed_does_not_hold_up_the_others(store):
    for number in range(4):
        write_run(store, f"night-{number}", [1 - number / 10])
    create = LocalBackend.create

    def denied(self, uri, data):
        if "night-1" in uri:
            raise PermissionError(errno.EACCES, "Permission denied")
        return create(self, uri, data)

    with mock.patch.object(LocalBackend, "create", denied):
        assert "Permission denied" in cli("gc", "--keep-runs", 1, "--yes").out
    assert (Location(store) / "toy/runs").names() == ["night-1", "night-3"]


def test_a_yes_does_not_cover_work_that_was_done_while_the_question_stood(store):
    own_run(store, "toy/first", 0.2)
    agreed = plan_removal("toy/first", Location(store))
    own_run(store, "toy/first", 0.1)
    assert "run" not in [
        removal.kind for removal in plan_removal("toy/first", Location(store)).also_in(agreed).removals
    ]
