"""Several fits in one run. A trainer counts each from 0, and the run's steps go on where the last one ended."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from keepbest.api import Checkpoint
from keepbest.checkpoint.loading import read_own_item
from keepbest.errors import InputError
from keepbest.integrations.own_loop.run_writer import RunWriter
from keepbest.store.runs import FIT_ITEM, StoredCheckpoint, read_run

_ITEMS_OF_TRAINERS = ("lightning", "trainer", "keras")

_of_runs: "weakref.WeakKeyDictionary[RunWriter, Stages]" = weakref.WeakKeyDictionary()


def record_of(checkpoint: StoredCheckpoint) -> dict[str, Any]:
    """What a callback noted of its fit. Before format 3 that was only a list of stages, in the trainer's own item."""
    if FIT_ITEM in checkpoint.manifest.items:
        return read_own_item(checkpoint, FIT_ITEM, 0)
    name = next((name for name in _ITEMS_OF_TRAINERS if name in checkpoint.manifest.items), None)
    state = Checkpoint(checkpoint).state_dict(name) if name else {}
    stages = state.get("keepbest", state).get("stages") or {}
    return {"stage": len(stages.get("plans", ())) or 1, "offset": stages.get("offset", 0)}


class Stages:
    """Where an open run stands. All of its callbacks share this."""

    def __init__(self, run: RunWriter) -> None:
        self._run: RunWriter = weakref.proxy(run)
        self.metric = run._writer.settings.metric
        self.number = 0  # Of the stage that this process has last resumed or begun.
        self.offset = 0  # From the trainer's step to the run's.
        self._offered: Checkpoint | None = None  # To resume from, and not yet taken.

    @staticmethod
    def of(run: RunWriter) -> "Stages":
        return _of_runs.setdefault(run, Stages(run))

    def reached(self) -> int:
        """The stage of the newest checkpoint, or of the one that is being scored."""
        if self._run._scoring is not None:
            return int(record_of(self._run._scoring.checkpoint)["stage"])
        newest = None if self.number else self._run.latest()
        return record_of(newest._stored)["stage"] if newest else self.number

    @contextlib.contextmanager
    def offering(self, stage: int | None) -> Iterator[Checkpoint | None]:
        """The newest checkpoint, which the next fit must resume from, unless that is declared to be a later stage."""
        newest = self._run.latest()
        reached = record_of(newest._stored)["stage"] if newest else 0
        if stage is None and reached > max(self.number, 1):
            raise InputError(
                f"The newest checkpoint is from stage {reached} of this run, and nothing says which stage this trainer "
                "is. Give each stage's callback its number, as in KeepbestCallback(run, stage=2), and skip a stage "
                "whose callback.is_done."
            )
        if stage is not None and stage < reached:
            raise self.done(stage, reached)
        self._offered = newest if stage in (None, reached) else None
        try:
            yield self._offered
        finally:
            self._offered = None

    def resume(self, number: int, offset: int) -> None:
        self.number, self.offset, self._offered = number, offset, None

    def begin(self, step: int, stage: int | None) -> None:
        """A trainer that has loaded no checkpoint of the run starts training at this step of its own."""
        last = self._last_step()
        if self._offered is not None:
            raise InputError(
                f"The run has reached step {self._offered.step}, and the trainer starts at step {step}. "
                "Give it the path that callback.resuming() yields, or choose another run name."
            )
        if step + self.offset >= last and stage in (None, self.number):
            self.number = self.number or 1
        elif not (self.number or stage) or (stage or self.number + 1) <= self.reached():
            raise InputError(
                f"The run has reached step {last}, and the trainer starts over at step {step}. Resume it, give the "
                f"callback stage={self.reached() + 1} if it is a new stage, or choose another run name."
            )
        else:
            self.number, self.offset = stage or self.number + 1, max(last - step, 0)

    def done(self, stage: int, reached: int) -> InputError:
        return InputError(
            f"The newest checkpoint is from stage {reached} of this run, and this is stage {stage}. Skip the stages "
            "that are done, which callback.is_done tells of a KeepbestCallback(run, stage=...)."
        )

    def has_best(self) -> bool:
        self._run._writer.wait()
        stored = read_run(self._run._writer.folder)
        return stored is not None and stored.best is not None

    def _last_step(self) -> int:
        if self._run._asked is not None:
            return self._run._asked
        if resumed := self._run._writer.resumed:
            return resumed.saved.step
        stored = read_run(self._run._writer.folder)
        return stored.state.step if stored else 0
