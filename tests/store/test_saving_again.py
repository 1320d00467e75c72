"""A save that returned can be read, and no save harms another."""

import pytest
import torch
from torch import nn

import keepbest
from keepbest.checkpoint.items import Captured, refuse_unreadable
from keepbest.errors import InputError
from keepbest.integrations.own_loop.run_writer import folder_of
from keepbest.store import resolution
from keepbest.store.journal import RunJournal
from keepbest.store.manifest import Index
from keepbest.store.ownership import Claim
from keepbest.store.pins import pin
from keepbest.store.records import Link, Start
from keepbest.store.runs import read_run
from tests.support.stores import Writer, flip_a_bit, steps, tensor_file, unreferenced_files, write_run


def again(writer, loss):
    writer.step -= 1
    return writer.save(loss)


def test_a_worse_save_of_a_step_keeps_the_best_and_each_has_its_own_names(tmp_path):
    writer = Writer(tmp_path, keep_best=1, keep_last=1)
    first, second = writer.save(0.1), again(writer, 0.9)
    run = read_run(writer.folder)

    assert (run.best.saved.id, run.latest.saved.id, run.best.uri) == (first.saved.id, second.saved.id, first.uri)
    for checkpoint in run.checkpoints:
        for name in (checkpoint.uri, str(checkpoint)):
            assert keepbest.resolve(name, tmp_path).id == checkpoint.saved.id
        assert resolution.follow(Link(uri=checkpoint.uri, id=checkpoint.saved.id)).saved == checkpoint.saved
    assert keepbest.resolve("toy/first@step=1", tmp_path).id == second.saved.id
    assert [saved.metrics["val_loss"] for saved in writer.save(0.5).run.state.checkpoints] == [0.1, 0.5]


@pytest.mark.parametrize("loss", [0.5, 0.1])
def test_a_save_that_is_no_worse_replaces_the_step_but_does_not_take_its_uri(tmp_path, loss):
    writer = Writer(tmp_path)
    first, second = writer.save(0.5), again(writer, loss)
    assert steps(second.run) == [1] and not unreferenced_files(second.run)
    with pytest.raises(InputError, match=f"saved step 1 again. The new one is {second.uri}"):
        keepbest.resolve(first.uri)


def test_a_replayed_step_does_not_take_the_uri_of_the_one_that_was_pruned_or_damaged(tmp_path):
    writer = Writer(tmp_path, keep_best=1, keep_last=1)
    _, pruned, damaged = writer.save(0.1), writer.save(0.5), writer.save(0.6)
    flip_a_bit(tensor_file(damaged))
    writer.attempt.mark_damaged(damaged.saved, "It is damaged.")
    writer.step = 1
    for old, message in ((pruned, "again"), (damaged, "damaged")):
        new = writer.save(0.7)
        assert keepbest.resolve(new.uri).id == new.saved.id
        with pytest.raises(InputError, match=message):
            keepbest.resolve(old.uri)


def test_in_a_run_that_recorded_no_repeats_the_plain_uri_still_names_the_last(tmp_path):
    writer = Writer(tmp_path)
    pin([first := writer.save(0.5)], "alias:champion", None)
    second = again(writer, 0.4)
    RunJournal(writer.folder).append(
        "commit", lambda state: state.but(checkpoints=tuple(saved.but(repeat=False) for saved in state.checkpoints))
    )
    assert keepbest.resolve(first.uri).id == second.saved.id
    assert keepbest.resolve(read_run(writer.folder).checkpoints[0].uri).id == first.saved.id


def test_changed_weights_without_scores_are_saved_beside_the_scored_ones(tmp_path):
    model = nn.Linear(1, 1)
    with keepbest.open_run("toy/first", storage=tmp_path, metric="val_loss", mode="min") as run:
        run.save(5, {"val_loss": 0.1}, model=model)
        model.bias.data.fill_(7)
        run.save(5, model=model)
    (info,) = keepbest.runs("toy", tmp_path)
    assert info.latest.state_dict()["bias"] == 7 != info.best.state_dict()["bias"] and not info.latest.metrics


def test_a_state_of_over_64_mib_of_json_can_be_read(tmp_path):
    seen = ["x" * 2**20] * 65
    uri = Writer(tmp_path).save(items={"data": keepbest.State(seen=seen, x=torch.ones(1))}).uri
    assert keepbest.resolve(uri).state_dict("data")["seen"] == seen


def test_a_state_over_the_limit_is_refused_by_the_save_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(Index, "max_bytes", 2**20)
    with keepbest.open_run("toy/first", storage=tmp_path) as run:
        with pytest.raises(InputError, match=r"the item 'data'.* 2 MiB as JSON, and the limit is 1"):
            run.save(1, model=nn.Linear(1, 1), data=keepbest.State(seen="x" * 2**21))
        with pytest.raises(InputError, match=r"epoch=1\.5"):
            run.save(1, model=nn.Linear(1, 1), epoch=1.5)
        run.save(1, model=nn.Linear(1, 1))


def nested(depth):
    return [nested(depth - 1)] if depth else []


UNREADABLE = pytest.mark.parametrize("value", ["caf\udce9", 10**5000, nested(230)], ids=["text", "number", "nesting"])


@UNREADABLE
def test_an_index_that_no_reader_would_take_is_refused(value):
    with pytest.raises(InputError, match="the item 'data', since it could not be read back"):
        refuse_unreadable({"data": Captured("state", {"value": value}, {})})


@UNREADABLE
def test_a_start_that_no_reader_would_take_is_refused_before_anything_is_written(tmp_path, value):
    folder = folder_of("toy/first", tmp_path)
    with pytest.raises(InputError, match="snapshot"):
        Claim(folder, None, Start(time=0, snapshot=value))
    with pytest.raises(InputError, match="params"):
        Claim(folder, None, Start(time=0), params={"value": value})
    assert not folder.walk()


def test_params_too_large_for_a_manifest_are_refused_and_a_large_snapshot_is_read(tmp_path):
    folder, large = folder_of("toy/first", tmp_path), "x" * (65 << 20)
    with pytest.raises(InputError, match=r"params.*the limit is 64"):
        Claim(folder, None, Start(time=0), params={"value": large})
    assert Claim(folder, None, Start(time=0, snapshot=large)).finish("finished").start.snapshot == large


def test_a_failure_whose_message_is_not_unicode_is_recorded(tmp_path):
    write_run(tmp_path, "first", [0.5])
    assert Writer(tmp_path).claim.finish("failed", "No caf\udce9.txt").state.message == r"No caf\udce9.txt"
