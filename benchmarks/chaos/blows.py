"""What may happen to an inline job. Each function starts the job once more, and ends with nothing running."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from benchmarks.chaos.arena import pointing_at
from benchmarks.chaos.commands import Command, wait_for
from benchmarks.chaos.rounds import Round
from benchmarks.chaos.verdicts import require
from benchmarks.chaos.workloads import EXPERIMENT, SAVE_EVERY
from keepbest.store.finding import survey
from keepbest.store.runs import StoredRun
from tests.support.s3 import Proxy
from tests.support.views import living

_LEASE = 0.5
_OPERATIONS = 120  # About as many as a start and two saves take.


def kill_now(round_: Round, command: Command, moment: str | None = None) -> None:
    round_.arena.census.note(command.family() if round_.workload.workers > 1 else ())
    was_alive = command.kill()
    round_.settle(command)
    if was_alive:
        round_.count_kill(
            "caller" if round_.workload.workers == 1 else "caller of two ranks", moment or round_.moment()
        )


def kill_in_start_up(round_: Round) -> None:
    command = round_.start()
    round_.aim.at_start_up()
    kill_now(round_, command)


def kill_in_training(round_: Round) -> None:
    round_.aim.at_training(command := round_.start())
    kill_now(round_, command)


def kill_a_rank(round_: Round) -> None:
    """The caller must start another by itself."""
    round_.aim.at_training(command := round_.start())
    wait_for(lambda: command.has_ended or command.steps(1), "a step of the second rank")
    for rank in living(one for one in command.family() if one.pid in command.steps(1)):
        with contextlib.suppress(psutil.NoSuchProcess):
            rank.kill()
            round_.count_kill("second rank", "training")
            wait_for(lambda: command.has_ended or len(set(command.steps(1))) > 1, "a new second rank")
    if round_.wants_kills:
        round_.aim.at_training(command)
        kill_now(round_, command)
    else:
        command.expect(0)
        round_.settle(command)


def kill_in_judging(round_: Round) -> None:
    round_.aim.at_judging(command := round_.start())
    kill_now(round_, command, "judging")


def kill_the_validation(round_: Round) -> None:
    """The caller must start another by itself, which takes up the checkpoints that await their scores."""
    command = round_.start()
    wait_for(lambda: command.has_ended or command.scorers(), "a score of the detached validation")
    command.wait_for_steps(round_.dice.randrange(4), "scoring")
    for scorer in living(one for one in command.family() if one.pid in command.scorers()):
        with contextlib.suppress(psutil.NoSuchProcess):
            scorer.kill()
            round_.count_kill("detached validation", "scoring")
            wait_for(lambda: command.has_ended or len(command.scorers()) > 1, "a new validation")
    if round_.wants_kills:
        time.sleep(round_.dice.uniform(0, 0.3))
        kill_now(round_, command, "late scores")
    else:
        command.expect(0)
        round_.settle(command)


def kill_among_late_scores(round_: Round) -> None:
    command = round_.start()
    wait_for(lambda: command.has_ended or command.scorers(), "a score of the detached validation")
    time.sleep(round_.dice.uniform(0, 0.3))
    kill_now(round_, command, "late scores")


def pause(round_: Round) -> None:
    """For longer than its lease. With no successor, it must go on."""
    round_.aim.at_training(command := round_.start({"KEEPBEST_LEASE_SECONDS": str(_LEASE)}))
    with command.frozen():
        time.sleep(round_.dice.uniform(0, 2 * _LEASE))
        round_.counts["pauses"] += not command.has_ended
    command.wait_for_steps(SAVE_EVERY)
    round_.aim.at_training(command)
    kill_now(round_, command)


def take_over(round_: Round) -> None:
    """A frozen writer wakes to find a successor, alive or dead. It must give up, and harm nothing."""
    round_.aim.at_training(sleeper := round_.start({"KEEPBEST_LEASE_SECONDS": str(_LEASE)}))
    successor, was_alive, dies_first = None, False, round_.dice.random() < 0.5
    with sleeper.frozen():
        time.sleep(_LEASE + 0.1)
        if any(run.state.status == "running" and run.state.owner.pid == sleeper.pid for run in _runs(round_)):
            round_.aim.at_training(successor := round_.start())
            was_alive = dies_first and successor.kill()
    if successor is None:  # It was frozen between two runs.
        kill_now(round_, sleeper)
        return
    sleeper.expect(1)
    require("was taken over" in sleeper.output, sleeper.complaint("did not say that it was taken over"))
    round_.counts["takeovers"] += 1
    was_alive = was_alive or successor.kill()
    round_.settle(successor)
    if was_alive:
        round_.count_kill("successor", "before the other woke" if dies_first else "after the other woke")
    _collect_if_ended(round_)


def flaky_store(round_: Round) -> None:
    """A bucket refuses a few requests, or carries them out and loses the answer. The job must not notice."""
    faults = {round_.dice.randrange(_OPERATIONS): round_.dice.choice([503, "lose the answer"]) for _ in range(3)}
    with _proxy(round_, faults.get) as (proxy, environment):
        command = round_.start(environment)
        wait_for(lambda: command.has_ended or len(proxy.requests) > max(faults), "the last fault")
        command.wait_for_steps(SAVE_EVERY)
        round_.aim.at_training(command)
        round_.counts["store faults"] += sum(number < len(proxy.requests) for number in faults)
        was_alive = command.kill()
    round_.settle(command)
    if was_alive:
        round_.count_kill("caller", round_.moment())


def outage(round_: Round) -> None:
    """The store fails from some operation on, or a folder fails one that it has carried out. The job must say so."""
    first = round_.dice.randrange(_OPERATIONS)
    if round_.cell.store == "folder":
        command = round_.start(fault=(first, round_.dice.choice(["outage", "lose the answer"])))
        command.expect(0, 1)
    else:
        with _proxy(round_, lambda number: 503 if number >= first else None) as (_, environment):
            command = round_.start(environment | {"KEEPBEST_STORE_RETRY_SECONDS": "0.01"})
            command.expect(0, 1)
    if command.status():
        is_explained = "error: Cannot" in command.output and "Traceback" not in command.output
        require(is_explained, command.complaint("did not explain the store's failure"))
        round_.counts["store faults"] += 1
    round_.settle(command)
    _collect_if_ended(round_)


@contextlib.contextmanager
def _proxy(round_: Round, fault_of: Callable[[int], object]) -> Iterator[tuple[Proxy, dict[str, str]]]:
    """`fault_of` is given each request's number. The environment points a command at the proxy."""
    numbers = itertools.count()

    def rule(method: str, path: str) -> Any:
        return fault_of(next(numbers))

    with Proxy(round_.arena.urls[round_.cell.store]) as proxy:
        proxy.rule = rule
        yield proxy, pointing_at(round_.cell.store, proxy.url)


def _runs(round_: Round) -> list[StoredRun]:
    return survey(round_.storage / EXPERIMENT / "runs").runs


def _collect_if_ended(round_: Round) -> None:
    """Files that arrive after a run's end, or that the store would not delete by then, are for `gc` to clear."""
    moved = (ledger.run for ledger in round_.ledgers.values() if ledger.has_moved)
    if any(run and run.state.status != "running" for run in moved):
        round_.collect().expect(0)
        round_.audit(thorough=True)
