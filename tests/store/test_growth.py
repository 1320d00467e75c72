import contextlib
import math
import os

import pytest

from keepbest.errors import InvalidFileError
from keepbest.store.curves import Point, read_segment, segment_file, write_segment
from keepbest.store.journal import RunJournal
from keepbest.store.location import Location
from keepbest.store.manifest import Manifest
from keepbest.store.pins import pinned
from keepbest.store.records import RunState
from keepbest.store.runs import read_run
from tests.support.stores import Writer, bytes_in, steps


def commit(writer, step, loss=0.5):
    manifest = Manifest(step=step, attempt=1, time=step, items={}, metrics={"val_loss": loss})
    writer.attempt.commit(manifest, f"checkpoints/step-{step:08d}/manifest.{writer.attempt.tag}.json")


@pytest.fixture(autouse=True)
def without_syncing(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.mark.slow
def test_the_journal_grows_in_proportion_to_the_saves(tmp_path):
    writer, sizes = Writer(tmp_path, keep_last=None), {}
    for step in range(1, 2001):
        commit(writer, step)
        if step in (200, 2000):
            sizes[step] = bytes_in((writer.folder / "journal").uri)
    assert sizes[2000] <= 12 * sizes[200]
    assert steps(read_run(writer.folder)) == list(range(1, 2001))
    writer.claim.finish("finished")


def test_readers_and_followers_see_what_the_writer_has_at_every_entry(tmp_path):
    writer, last = Writer(tmp_path, keep_best=40, keep_last=30), None
    journal, partial = RunJournal(writer.folder), 0
    for step in range(1, 150):
        commit(writer, step, math.sin(step))
        with pinned(read_run(writer.folder).best) if step % 7 == 0 else contextlib.nullcontext():
            *_, last = journal.after(last)
            assert read_run(writer.folder).state == last.state
        assert last.state.checkpoints == writer.attempt.state.checkpoints
        partial += last.edits is not None
    assert partial > 50

    while not (last := journal.newest()).edits:
        commit(writer, step := step + 1)
    journal.file(last.edits.whole).delete()
    with pytest.raises(InvalidFileError, match="keepbest repair"):
        read_run(writer.folder)
    writer.claim._release()


def test_a_run_that_has_ended_needs_only_its_last_entry(tmp_path):
    writer = Writer(tmp_path, keep_last=None)
    for step in range(1, 100):
        commit(writer, step)
    run, journal = writer.claim.finish("finished"), RunJournal(writer.folder)
    for number in journal.numbers()[:-1]:
        journal.file(number).delete()
    assert read_run(run.folder).state == run.state == next(journal.entries()).state


def test_curves_keep_every_bit_in_little_room(tmp_path):
    run, values = Location(str(tmp_path)), [0.1, 1e300, -math.inf, 5e-324, 3.0]
    curves = {f"train_{n}": [Point(step, step / 8, 1.5) for step in range(100)] for n in range(100)}
    curves["odd"] = [Point(2**50 + step, value, 2.5) for step, value in enumerate(values)]
    write_segment(run, "id", 1, 0, curves)
    state = RunState.model_construct(id="id")
    assert read_segment(run, state, 1, 0).curves == curves and len(segment_file(run, 1, 0).read()) < 6 * 100 * 100
