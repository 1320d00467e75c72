import shutil
import socket
import time
from unittest import mock

import pytest

import keepbest
from keepbest.store import liveness
from keepbest.store.backends import blobs, s3
from keepbest.store.journal import RunJournal
from keepbest.store.location import Location
from keepbest.store.ownership import wait_until_free
from keepbest.store.pins import pin
from keepbest.store.runs import read_run
from tests.support.commands import cli
from tests.support.projects import same_weights
from tests.support.s3 import point_at
from tests.support.stores import Writer, flip_a_bit, own_run, pause, promote, steps, tensor_file, write_run


def spoil(folder, count=None):
    for name in (folder / "journal").names()[:count]:
        (folder / "journal" / name).replace(b"")


def test_an_unreadable_run_is_named_and_hides_no_other(store):
    broken = own_run(store, "toy/broken", 0.01)
    own_run(store, "toy/whole", 0.1)
    spoil(broken.folder)
    found = cli("resolve", "toy@best", "--json")
    assert found.json["run"] == "whole" and "keepbest repair toy/broken" in found.err
    whole, unreadable = cli("ls", "toy", "--json").json
    assert unreadable["status"] == "unreadable" and unreadable.keys() == whole.keys()
    assert "unreadable" in cli("ls", "toy").out and "keepbest repair" in cli("rm", "toy/broken", "--yes").err
    assert cli("rm", "toy/whole", "--yes").status == 0  # The base stays, since the other run may need it.
    assert (
        cli("repair", "toy", "--dry-run", "--json").json["changes"]
        == cli("repair", "toy", "--json").json["changes"]
        != []
    )
    assert keepbest.resolve("toy@best").id == broken.best.saved.id and cli("verify", "toy@best").status == 0


@pytest.mark.parametrize("lost", [1, 3, None, "the folder"])
def test_a_run_whose_journal_was_rebuilt_resumes_to_the_same_bits(project, lost):
    project.train(run="unbroken", epochs=3)
    run = project.train(epochs=2)
    shutil.rmtree((run.folder / "journal").uri) if lost == "the folder" else spoil(run.folder, lost)
    assert cli("repair", "toy/first", "--storage", project.storage, "--json").json["changes"]
    assert project.run().state.checkpoints == run.state.checkpoints and project.run().state.id == run.state.id
    project.train(epochs=3)
    assert same_weights(project.weights(), project.weights("unbroken"))


def test_a_best_that_was_deleted_by_hand_is_passed_over_until_it_is_repaired(store):
    shutil.rmtree(own_run(store, "toy/first", 0.1, 0.2, 0.3).best.uri)
    found = cli("resolve", "toy@best", "--json")
    assert found.json["step"] == 2 and "step=1" in found.err and "keepbest repair toy/first" in found.err
    assert "keepbest repair" in cli("ls", "toy").err and "keepbest repair" in cli("verify", "toy@best").err
    assert "Unlisted step 1" in cli("repair", "toy").out
    assert cli("verify", "toy@best").status == 0 and not cli("resolve", "toy@best").err
    assert "level with its files" in cli("repair", "toy").out


def test_damage_is_marked_and_unmarked_and_can_be_removed(store):
    run = write_run(store, "first", [0.1, 0.2, 0.3])
    for checkpoint in run.checkpoints[:2]:
        flip_a_bit(tensor_file(checkpoint))
    assert len(cli("repair", "toy/first", "--json").json["changes"]) == 2 and steps(read_run(run.folder)) == [3]
    flip_a_bit(tensor_file(run.checkpoints[0]))
    assert "Listed step 1 again" in cli("repair", "toy/first").out
    assert cli("rm", "toy/first@step=2", "--yes").status == 0 and not read_run(run.folder).state.damaged


def test_aliases_and_their_pins_are_mended(store):
    first, second, third = (write_run(store, name, [0.1]) for name in ("first", "second", "third"))
    promote(first.best), promote(second.best)
    with mock.patch("time.time", return_value=time.time() - 7200):
        pin([third.best], "alias:champion:died", until=None)
    spoil(first.folder), spoil(Location(store) / "toy/aliases/champion", 1)
    assert "keepbest repair toy" in cli("resolve", "toy@champion").err
    cli("repair", "toy")
    assert keepbest.resolve("toy@champion").run == "first"
    assert [len(read_run(run.folder).state.pins) for run in (first, third)] == [1, 0]


def test_a_live_run_is_not_repaired(store):
    writer = Writer(store)
    shutil.rmtree(writer.save(0.1).uri)
    assert "being trained" in cli("repair", "toy", "--json").json["problems"][0]["problem"]
    writer.claim.finish("finished")


def test_an_outage_at_the_end_does_not_lock_the_run(proxy, bucket, monkeypatch):
    monkeypatch.setenv("KEEPBEST_STORE_RETRY_SECONDS", "0.1")
    writer = Writer(bucket)
    writer.save(0.1)
    proxy.rule = lambda method, path: 503
    with pytest.raises(keepbest.StoreError):
        writer.claim.finish("finished")
    proxy.rule = lambda method, path: None
    assert wait_until_free(writer.folder).status == "lost"


def test_a_dead_owners_fast_clock_does_not_lock_the_run(store):
    writer = Writer(store)
    pause(writer)
    RunJournal(writer.folder).append("claim", lambda state: state.but(owner=state.owner.but(machine="elsewhere")))
    beat = liveness.Beat(time=time.time() + 3600, lease=0.3)
    liveness.heartbeat_file(writer.folder, writer.claim.token).replace(beat.to_bytes())
    assert wait_until_free(writer.folder).status == "lost"


@pytest.mark.parametrize("scheme", ["s3", "az"])
def test_a_server_that_accepts_and_never_answers_is_given_up(scheme, monkeypatch):
    monkeypatch.setattr(s3, "SILENT_SECONDS", 1), monkeypatch.setattr(blobs, "SILENT_SECONDS", 1)
    monkeypatch.setenv("KEEPBEST_STORE_RETRY_SECONDS", "0.5")
    with socket.create_server(("127.0.0.1", 0)) as mute:
        point_at(f"http://127.0.0.1:{mute.getsockname()[1]}", scheme, monkeypatch)
        outcome = cli("ls", "--storage", f"{scheme}://keepbest/x")
    assert outcome.status == 2 and "Cannot reach" in outcome.err


def test_a_champion_that_is_restored_after_a_repair_counts_again(store, tmp_path):
    promote(best := own_run(store, "toy/first", 0.1, 0.2).best)
    shutil.move(best.uri, tmp_path / "backup")
    assert "Restore its files" in cli("repair", "toy").out
    shutil.move(tmp_path / "backup", best.uri)
    cli("gc", "--yes")
    assert cli("verify", "toy@champion").status == 0 and "Listed step 1 again" in cli("repair", "toy").out


def test_a_spoilt_heartbeat_or_curve_stays_small(store):
    run = own_run(store, "toy/first", 0.1, 0.2)
    (newest := run.folder / "curves/a0001-000001.json").replace(newest.read().replace(b'"steps":[2]', b'"steps":[2,3]'))
    spoil(run.folder)
    assert [found["status"] for found in cli("ls", "toy", "--json").json] == ["unreadable"]
    cli("repair", "toy")
    assert [point.step for point in read_run(run.folder).history()["train_loss"]] == [1]
    pause(writer := Writer(store, "cut-off"))
    liveness.heartbeat_file(writer.folder, writer.claim.token).replace(bytes(40))
    assert cli("ls", "toy").status == 0
