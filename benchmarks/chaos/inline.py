"""Inline rounds: which workloads get how many kills, and which blows."""

import random
from collections import Counter
from collections.abc import Callable, Collection

from benchmarks.chaos import blows
from benchmarks.chaos.arena import Arena
from benchmarks.chaos.collecting import Collector
from benchmarks.chaos.rounds import Round
from benchmarks.chaos.verdicts import Cell
from benchmarks.chaos.workloads import STREAMS, Workload

WORKLOADS = {"map": 5, "stream": 4, "sweep": 4, "gc": 4, "two-ranks": 3, "retrain": 2, "detached": 1}
_STORES = {"folder": 8, "minio": 1, "azurite": 1}  # A kill on a bucket costs three times as much.

Blow = Callable[[Round], None]


def share_out(kills: int, stores: Collection[str], workloads: Collection[str]) -> dict[Cell, int]:
    weights = {
        Cell("inline", store, name): _STORES[store] * float(weight)
        for store in stores
        for name, weight in WORKLOADS.items()
        if name in workloads
    }
    if (slow := Cell("inline", "azurite", "two-ranks")) in weights:  # Its second rank has to import torch each time.
        weights[slow] /= 4
    shares = Counter[Cell]()
    for _ in range(kills if weights else 0):
        shares[max(weights, key=lambda cell: weights[cell] / (shares[cell] + 0.5))] += 1
    return {cell: shares[cell] for cell in weights if shares[cell]}


def torment(arena: Arena, cell: Cell, kills: int, dice: random.Random) -> None:
    deck: list[int] = []
    while (left := kills - arena.tally.counts[cell]["kills"]) > 0:
        round_ = Round(arena, cell, _workload(cell.workload, left, dice), dice, kills)
        collector = Collector(round_) if cell.workload == "gc" else None
        choices = _blows(round_, collector)
        while round_.wants_kills:
            deck = deck or dice.sample(range(len(choices)), len(choices))  # So that a short run meets every kind.
            choices[deck.pop()](round_)
        round_.finish()
        if collector:
            collector.finish()


def _workload(name: str, kills: int, dice: random.Random) -> Workload:
    """A short one for the last few kills, since it has to be finished too."""
    return Workload(
        epochs=2 if kills < 10 or name == "sweep" else 5,
        workers=2 if name == "two-ranks" else 1,
        stream=dice.choice(STREAMS) if name == "stream" else None,
        is_sweep=name == "sweep",
        is_detached=name == "detached",
        is_night=name == "retrain",
        background=dice.random() < 0.5,
    )


def _blows(round_: Round, collector: Collector | None) -> list[Blow]:
    if collector:
        return [*[collector.kill] * 6, *[collector.beside_training] * 2, *[blows.kill_in_training] * 2]
    kills: list[Blow] = [*[blows.kill_in_training] * 12, *[blows.kill_in_start_up] * 4]
    if round_.workload.is_night:
        return [*kills[::4], *[blows.kill_in_judging] * 6]
    if round_.workload.is_detached:
        return [*kills[::4], *[blows.kill_the_validation, blows.kill_among_late_scores] * 2]
    ranks: list[Blow] = [blows.kill_a_rank] * 8 if round_.workload.workers > 1 else []
    store: Blow = blows.outage if round_.cell.store == "folder" else blows.flaky_store
    return [*kills, *ranks, blows.pause, blows.take_over, blows.outage, store]
