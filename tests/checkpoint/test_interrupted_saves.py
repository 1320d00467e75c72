"""Ctrl-C at any point of a save leaves only whole steps, and saving can go on."""

import contextlib
import itertools
import os
import random
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import keepbest
from keepbest.checkpoint.saving import Saver
from keepbest.errors import StoreError
from keepbest.store.journal import Journal
from keepbest.store.location import Location
from tests.support.stores import Writer

PACKAGE = str(Path(keepbest.__file__).parent)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr("keepbest.integrations.own_loop.run_writer.git_state", lambda *_: None)
    monkeypatch.setattr("keepbest.integrations.own_loop.run_writer.package_versions", dict)


class Interrupter:
    """Raises KeyboardInterrupt in this thread, at one line of keepbest that it has not yet interrupted."""

    def __init__(self):
        self.done = set()

    def __enter__(self):
        self.struck = False
        self._tracer = sys.gettrace()
        sys.settrace(self._trace)

    def __exit__(self, *_):
        sys.settrace(self._tracer)

    def _trace(self, frame, event, argument):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        place = (frame.f_code, frame.f_lineno, frame.f_back.f_lineno)
        if event == "line" and place not in self.done:
            self.done.add(place)
            self.struck = True
            raise KeyboardInterrupt
        return self._trace


def filled(model, value):
    for parameter in model.parameters():
        parameter.data.fill_(value)
    return model


def values_in(checkpoint):
    return {value for tensor in checkpoint.state_dict().values() for value in tensor.unique().tolist()}


@pytest.mark.parametrize("background", [True, False])
def test_a_save_that_is_interrupted_at_any_line_leaves_only_whole_steps(tmp_path, monkeypatch, background):
    generator, delays, write = random.Random(0), random.Random(1), Location.write

    def slowly(file, chunks):
        threading.Event().wait(delays.choice([0, 0.002]))
        write(file, chunks)

    monkeypatch.setattr(Location, "write", slowly)
    model, interrupter, values, step = nn.Linear(70, 70), Interrupter(), itertools.count(1), 0
    options = {"storage": tmp_path, "background": background, "keep_last": 3}

    def save():
        value = next(values)
        run.save(step, {"value": value}, model=filled(model, value))
        return value

    with keepbest.open_run("toy/first", **options) as run:
        while True:
            step += 1
            with contextlib.suppress(KeyboardInterrupt), interrupter:
                save()
            step += generator.choice([0, 1])
            last = save()
            filled(model, -1)
            run.latest()
            (info,) = keepbest.runs("toy", tmp_path)
            assert info.latest.metrics["value"] == last
            assert all(values_in(found) == {found.metrics["value"]} for found in info.checkpoints)
            if not interrupter.struck:
                break
    assert len(interrupter.done) > 100


@pytest.mark.parametrize("background", [True, False])
def test_a_wait_that_is_interrupted_does_not_let_the_next_step_into_the_files(tmp_path, monkeypatch, background):
    writer, go_on, write = Writer(tmp_path, keep_last=None), threading.Event(), Location.write
    saver = Saver(writer.folder, 1, writer.attempt.commit, background=background)
    monkeypatch.setattr(Location, "write", lambda file, chunks: go_on.wait() and write(file, chunks))
    drain = saver._thread.drain

    def interrupt():
        raise KeyboardInterrupt

    waits = iter([drain, interrupt])
    monkeypatch.setattr(saver._thread, "drain", lambda: next(waits, drain)())
    with pytest.raises(KeyboardInterrupt):
        saver.save(1, {"model": filled(writer.model, 1)})
        saver.wait()
    threading.Timer(0.1, go_on.set).start()
    saver.save(2, {"model": filled(writer.model, 2)})
    saver.wait()

    found = {checkpoint.step: values_in(checkpoint) for checkpoint in keepbest.runs("toy", tmp_path)[0].checkpoints}
    assert found == ({1: {1}, 2: {2}} if background else {2: {2}})


@pytest.mark.slow
def test_a_close_that_is_interrupted_at_any_line_leaves_a_run_that_resumes(tmp_path):
    model, interrupter = nn.Linear(2, 2), Interrupter()
    for number in itertools.count():
        opened = keepbest.open_run(f"toy/run-{number}", storage=tmp_path)
        opened.__enter__().save(1, model=filled(model, 1))
        with contextlib.suppress(KeyboardInterrupt), interrupter:
            opened.__exit__(None, None, None)
        with keepbest.open_run(f"toy/run-{number}", storage=tmp_path) as run:
            assert run.restore(model=filled(model, 0)) == 1 and model.bias.eq(1).all()
        if not interrupter.struck:
            break
    assert number > 30


def test_a_tensor_that_is_resized_after_the_save_returns_is_stored_as_it_was(tmp_path):
    writer, go_on, state = Writer(tmp_path), threading.Event(), keepbest.State(x=torch.ones(3))
    saver = Saver(writer.folder, 1, writer.attempt.commit)
    submit = saver._thread.submit
    saver._thread.submit = lambda *steps: submit(go_on.wait, *steps)
    saver.save(1, {"state": state})
    state.x.resize_(7)
    go_on.set()
    saver.wait()
    assert keepbest.resolve("toy@latest", tmp_path).state_dict("state")["x"].tolist() == [1, 1, 1]


def test_after_a_commit_that_seemed_to_fail_no_save_refers_to_files_that_it_pruned(tmp_path, monkeypatch):
    writer, model, append = Writer(tmp_path, keep_last=1), nn.Linear(70, 70), Journal.append

    def lose_the_answer(*arguments):
        append(*arguments)
        raise StoreError("No answer.")

    for _ in range(2):
        writer.save(items={"model": filled(model, 1)})
    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(Journal, "append", lose_the_answer)
        writer.save(items={"model": filled(model, 2)})
    writer.attempt._pruner.sweep(writer.attempt._journal.newest().state, through_attempt=1)
    assert not writer.save(items={"model": filled(model, 1)}).verify()
