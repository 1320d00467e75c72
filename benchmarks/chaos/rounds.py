"""A round: one workload in a new store, started again after each blow until it is done, and then checked."""

import random
from collections.abc import Mapping

from benchmarks.chaos.aiming import Aim
from benchmarks.chaos.arena import FLOW_VARIABLES, Arena
from benchmarks.chaos.commands import Command
from benchmarks.chaos.endings import check_ending
from benchmarks.chaos.ledger import Ledger
from benchmarks.chaos.verdicts import Cell
from benchmarks.chaos.workloads import EXPERIMENT, Workload


class Round:
    def __init__(self, arena: Arena, cell: Cell, workload: Workload, dice: random.Random, quota: int) -> None:
        """`quota` is the number of kills that all rounds of the cell add up to."""
        self.arena, self.cell, self.workload, self.dice, self._quota = arena, cell, workload, dice, quota
        self.storage, self.counts = arena.storage_for(workload, cell.store), arena.tally.counts[cell]
        self.ledgers: dict[str, Ledger] = {}
        self.aim, self.is_done = Aim(dice, background=workload.background), False

    @property
    def wants_kills(self) -> bool:
        return not self.is_done and self.counts["kills"] < self._quota

    def start(self, environment: Mapping[str, str] = {}, fault: tuple[int, str] | None = None) -> Command:
        arguments = self.workload.arguments(self.arena.project, self.storage.uri)
        if self.cell.path == "flow":
            return self.arena.launch(arguments, {**FLOW_VARIABLES, **environment})
        return self.arena.fork([*arguments, "--inline"], environment, fault)

    def count_kill(self, victim: str, moment: str) -> None:
        self.counts["kills"] += 1
        self.arena.tally.landings[self.cell.path, victim, moment] += 1

    def settle(self, command: Command) -> None:
        """The checks after the last living command has ended, in whatever way."""
        self.is_done |= command.wait() == 0
        self.arena.census.check(60 if self.cell.path == "flow" else 20)
        self.audit()

    def audit(self, *, thorough: bool = False) -> None:
        runs = self.storage / EXPERIMENT / "runs"
        for name in {*runs.folders(), *self.ledgers}:
            self.ledgers.setdefault(name, Ledger(runs / name)).audit(thorough=thorough)

    def moment(self) -> str:
        """Where the kill before the last audit landed. Of a sweep's trials, one that was in training tells."""
        moments = {ledger.moment() for ledger in self.ledgers.values() if ledger.has_moved}
        return min(moments - {"a run's end"} or moments, default="start-up")

    def collect(self, *options: str) -> Command:
        return self.arena.fork(["gc", "--yes", "--storage", self.storage.uri, *options], {})

    def finish(self) -> None:
        if not self.is_done:
            (command := self.start()).expect(0)
            self.settle(command)
        self.audit(thorough=True)
        check_ending(self.storage, self.workload, self.arena.unbroken(self.workload))
        self.counts.update(rounds=1, commits=sum(len(ledger.committed) for ledger in self.ledgers.values()))
