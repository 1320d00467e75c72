"""Rounds through Prefect and Ray, in which a worker, the driver or the flow is killed."""

import contextlib
import random
import time
from collections import Counter
from collections.abc import Collection, Sequence

import psutil

from benchmarks.chaos.arena import Arena
from benchmarks.chaos.commands import Command, wait_for
from benchmarks.chaos.rounds import Round
from benchmarks.chaos.verdicts import Cell
from benchmarks.chaos.workloads import STREAMS, Workload
from keepbest.system.processes import session_members
from tests.support.views import living, named

_WORKLOADS = ("map", "stream", "sweep", "retrain", "detached")
_BESIDE_UP = ("map", "retrain")
_VICTIMS = ("worker", "driver", "flow")
_KILLS_PER_ROUND = 7  # A round costs one start more than its kills.
_START_UP_SECONDS = 6  # About as long as a flow takes to reach its first step.


def share_out(kills: int, stores: Sequence[str], workloads: Collection[str]) -> dict[Cell, int]:
    """Evenly over the stores, which take turns with the workloads."""
    names = [name for name in _WORKLOADS if name in workloads]
    turns = max(1, round(kills / len(stores) / _KILLS_PER_ROUND)) if names else 0
    cells = [
        Cell("flow", store, names[(turn * len(stores) + at) % len(names)])
        for turn in range(turns)
        for at, store in enumerate(stores)
    ]
    return dict(Counter(cells[number % len(cells)] for number in range(kills if cells else 0)))


def torment(arena: Arena, cell: Cell, kills: int, dice: random.Random) -> None:
    workload = Workload(
        epochs=3 * kills + 1,
        workers=1 if cell.workload in ("sweep", "detached") else 2,
        stream=dice.choice(STREAMS) if cell.workload == "stream" else None,
        is_sweep=cell.workload == "sweep",
        is_detached=cell.workload == "detached",
        is_night=cell.workload == "retrain",
    )
    with arena.beside_up() if cell.workload in _BESIDE_UP else contextlib.nullcontext():
        while arena.tally.counts[cell]["kills"] < kills:
            round_ = Round(arena, cell, workload, dice, kills)
            while round_.wants_kills:
                _one_flow(round_)
            round_.finish()


def _one_flow(round_: Round) -> None:
    """It must outlive the loss of workers, so it ends by another kill or by finishing."""
    flow, is_new = round_.start(), True
    while round_.wants_kills and not flow.has_ended:
        victim = _next_victim(round_)
        is_early = is_new and victim != "worker" and round_.dice.random() < 0.35
        is_late = round_.workload.is_night and victim != "worker" and not is_early and round_.dice.random() < 0.6
        if is_late:
            round_.aim.at_judging(flow)
        elif is_early:
            wait_for(lambda: flow.has_ended or _processes(flow, victim), f"the {victim} to start")  # noqa: B023
            time.sleep(round_.dice.uniform(0, _START_UP_SECONDS))
        else:
            flow.wait_for_steps(round_.dice.randint(1, 12))
            time.sleep(round_.dice.uniform(0, 0.2))
        is_new, moment = False, "judging" if flow.steps("test") else "training" if flow.steps() else "start-up"
        round_.arena.census.note(flow.family())
        if not _kill(flow, victim, round_.dice):
            continue
        round_.count_kill(victim, moment)
        print(f"  killed the {victim} in {moment}", flush=True)
        if victim != "worker":
            round_.settle(flow)
            return
        _wait_for_new_workers(flow)
    flow.expect(0)
    round_.settle(flow)


def _next_victim(round_: Round) -> str:
    """One of those that have been killed least often."""
    counts = Counter[str]()
    for (path, victim, _), count in round_.arena.tally.landings.items():
        counts[victim] += count * (path == "flow")
    return min(round_.dice.sample(_VICTIMS, len(_VICTIMS)), key=counts.__getitem__)


def _processes(flow: Command, victim: str) -> list[psutil.Process]:
    family = living(flow.family())
    if victim == "driver":
        return _drivers(family)
    pids = {flow.pid} if victim == "flow" else {*flow.steps(0)[-1:], *flow.steps(1)[-1:], *flow.scorers()[-1:]}
    family += [one for driver in _drivers(family) for one in living(map(psutil.Process, session_members(driver.pid)))]
    return [process for process in family if process.pid in pids]


def _drivers(family: list[psutil.Process]) -> list[psutil.Process]:
    """Beside `up` a driver is no child of its flow. Its guard is, and alone is given a folder to remove."""
    with contextlib.suppress(psutil.Error):
        guards = [guard.cmdline() for guard in named(family, "keepbest.system.processes")]
        return living(psutil.Process(int(words[-3])) for words in guards if "/kb-" in words[-1])
    return []


def _kill(flow: Command, victim: str, dice: random.Random) -> bool:
    if victim == "flow":
        return flow.kill()
    with contextlib.suppress(psutil.NoSuchProcess):
        if processes := _processes(flow, victim):
            dice.choice(processes).kill()
            return True
    return False


def _wait_for_new_workers(flow: Command) -> None:
    before = {*flow.steps(), *flow.scorers()}
    wait_for(lambda: flow.has_ended or {*flow.steps(), *flow.scorers()} - before, "new workers")
