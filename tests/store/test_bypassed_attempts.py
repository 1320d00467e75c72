"""The curves are those of the attempts that led to the checkpoint which the run goes on from."""

import pytest

from keepbest.errors import SupersededError
from keepbest.store.curves import Point, write_segment
from keepbest.store.runs import read_run
from tests.support.stores import Writer, pause


def log(writer, value, *steps):
    curves = {"loss": [Point(step, value, 0) for step in steps]}
    assert write_segment(writer.folder, writer.attempt.state.id, writer.attempt.attempt, 0, curves)


def losses(writer):
    return [(point.step, point.value) for point in read_run(writer.folder).history()["loss"]]


@pytest.fixture
def successor(tmp_path):
    """It dies with no whole checkpoint. The frozen writer that it took over from wakes, and leaves step 3 unlisted."""
    sleeper = Writer(tmp_path)
    sleeper.save()
    pause(sleeper)
    successor = Writer(tmp_path)
    log(successor, 2, 2, 3)
    successor.attempt.mark_damaged(successor.save().saved, "It is cut short.")
    pause(successor)
    log(sleeper, 1, 1, 2, 3)
    sleeper.step += 1
    with pytest.raises(SupersededError):
        sleeper.save()
    return successor


def test_going_on_from_a_late_checkpoint_drops_the_points_of_the_attempt_that_it_bypasses(tmp_path, successor):
    third = Writer(tmp_path)
    assert third.step == 3 and losses(third) == [(1, 1), (2, 1), (3, 1)]
    third.claim.finish("stopped")


def test_falling_back_to_a_checkpoint_of_the_bypassed_attempt_brings_its_points_back(tmp_path, successor):
    third = Writer(tmp_path)
    state = third.attempt.state
    third.attempt.mark_damaged(state.checkpoints[-1], "It is cut short.")
    third.attempt.reinstate(mark.checkpoint for mark in state.damaged)
    pause(third)
    fourth = Writer(tmp_path)
    assert fourth.step == 2 and losses(fourth) == [(1, 1), (2, 2)]
    fourth.claim.finish("stopped")
