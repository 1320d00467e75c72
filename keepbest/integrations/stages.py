"""Several fits in one run. A trainer counts each from 0, and the run's steps go on where the last one ended."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from keepbest.api import Checkpoint
from keepbest.errors import InputError
from keepbest.integrations.own_loop.run_writer import RunWriter
from keepbest.store.runs import read_run

StageSettings = dict[str, Any]  # The settings by which a program that is run again shows which stage it has come to.

_of_runs: "weakref.WeakKeyDictionary[RunWriter, Stages]" = weakref.WeakKeyDictionary()


class Stages:
    """Where an open run stands. All of its callbacks share this."""

    def __init__(self, run: RunWriter) -> None:
        self._run: RunWriter = weakref.proxy(run)
        self.metric = run._writer.settings.metric
        self.offset = 0  # From the trainer's step to the run's.
        self.plans: list[StageSettings] = []  # Of each stage so far.
        self.ends: list[int] = []  # The epoch at which each earlier stage ended, where a trainer needs that.
        self._offered: Checkpoint | None = None  # To resume from, and not yet taken.
        self._resumed_stage: int | None = None

    @staticmethod
    def of(run: RunWriter) -> "Stages":
        return _of_runs.setdefault(run, Stages(run))

    def state(self) -> dict[str, Any]:
        return {"offset": self.offset, "plans": list(self.plans), "ends": list(self.ends)}

    def load(self, state: Mapping[str, Any] | None) -> None:
        state = state or {"offset": 0, "plans": [], "ends": []}
        self.offset, self.plans, self.ends = state["offset"], list(state["plans"]), list(state["ends"])

    @contextlib.contextmanager
    def offering(self) -> Iterator[Checkpoint | None]:
        """The newest checkpoint, which the next fit must resume from."""
        self._offered = self._run.latest()
        try:
            yield self._offered
        finally:
            self._offered = None

    def resume(self, state: Mapping[str, Any] | None, plan: StageSettings) -> None:
        """A trainer is loading the checkpoint that was offered."""
        self.load(state)
        if plan in self.plans[:-1] and plan != self.plans[-1]:
            raise InputError(
                f"The newest checkpoint is from stage {len(self.plans)} of this run, and this trainer is set up as "
                f"stage {self.plans.index(plan) + 1} was. Skip the stages that are done, and resume in the last one."
            )
        self.plans[-1:] = [plan]
        self._offered, self._resumed_stage = None, len(self.plans)

    def begin(self, step: int, plan: StageSettings) -> None:
        """A trainer starts training at this step of its own."""
        if step + self.offset >= self._last_step():
            self.plans = self.plans or [plan]
            return
        if self._offered is not None:
            raise InputError(
                f"The run has reached step {self._offered.step}, and the trainer starts at step {step}. "
                "Give it the path that callback.resuming() yields, or choose another run name."
            )
        if self._resumed_stage == len(self.plans) > 1 and plan == self.plans[-1]:
            raise InputError(
                f"Stage {len(self.plans)} of this run was resumed, and a trainer with the same settings now starts "
                "over. Skip the stages that are done, or give each stage a run of its own."
            )
        self.add(step, plan)

    def add(self, step: int, plan: StageSettings) -> None:
        self.offset = max(self._last_step() - step, 0)
        self.plans.append(plan)

    def has_best(self) -> bool:
        self._run._writer.wait()
        stored = read_run(self._run._writer.folder)
        return stored is not None and stored.best is not None

    def _last_step(self) -> int:
        resumed = self._run._writer.resumed
        return max(self._run._asked or 0, resumed.saved.step if resumed else 0)
