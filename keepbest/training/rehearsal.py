"""A few steps of a run, on one worker, with notes of what would go wrong in the whole of it.

The rehearsal saves only its middle step. A second one resumes from there, and must come to the same last step.
"""

import contextlib
import itertools
import statistics
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from keepbest.checkpoint.items import capture
from keepbest.checkpoint.layout import as_bytes, flattened
from keepbest.checkpoint.writer import CheckpointWriter
from keepbest.config.schema import Schedule
from keepbest.data.feed import CountedFeed
from keepbest.distributed.shards import local_part
from keepbest.distributed.wrappers import parameter_names
from keepbest.errors import InputError
from keepbest.recipe.context import WorkerContext
from keepbest.recipe.importing import UsersCode
from keepbest.recipe.inspection import find_items
from keepbest.store.documents import checksum
from keepbest.system import devices, logs
from keepbest.training.assignment import Assignment, Ending
from keepbest.training.attempt import train_attempt
from keepbest.training.loop import TrainingRun
from keepbest.training.timing import division

STEPS = 6
SCORED_EXAMPLES = 512


@dataclass
class Notes:
    """Rank 0's."""

    middle: int = 0
    last: int = 0
    bits: dict[str, list[str]] = field(default_factory=dict)  # At the last step: each tensor's checksum on each rank.
    scores: dict[str, float] = field(default_factory=dict)  # At the middle step.
    loose: list[str] = field(default_factory=list)
    without_gradient: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    total_steps: int | None = None  # Unknown for a stream that is too long to count.
    saves: int = 0
    seconds: float = 0  # Expected of the whole run.


def rehearse_attempt(job: Assignment, code: UsersCode, context: WorkerContext) -> Notes:
    notes = Notes()
    with logs.collected_warnings() as notes.warnings:
        train_attempt(job, code, context, lambda *arguments: _Rehearsal(notes, *arguments))
    return notes


class _Rehearsal(TrainingRun):
    """It believes in the whole run's length, so that schedules are the real ones."""

    _validation_limit = SCORED_EXAMPLES

    def __init__(self, notes: Notes, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._notes = notes
        self._has_gradient: dict[int, bool] = {}
        self._clock: list[float] = []  # The time spent on steps alone, at the end of each.

    @property
    def validation_due(self) -> bool:
        return self._config.validates and self.step == self._notes.middle

    @property
    def checkpoint_due(self) -> bool:
        return self.step == self._notes.middle

    def fit(self, writer: CheckpointWriter) -> Ending:
        notes, peers = self._notes, self._context.peers
        with contextlib.suppress(InputError):
            notes.total_steps = self.total_steps
        notes.last = min(STEPS, notes.total_steps or STEPS)
        notes.middle = max(notes.last // 2, 1)
        with register_optimizer_step_pre_hook(self._note_gradients):
            ending = super().fit(writer)
        items = find_items(self.recipe)
        for mine in peers.gather(dict(_checksums(items))):
            for key, value in mine.items():
                notes.bits.setdefault(key, []).append(value)
        if writer.resumed is None:
            names = parameter_names(items)
            never = {names[key] for key, had in self._has_gradient.items() if not had and key in names}
            notes.without_gradient = sorted(set.intersection(*peers.gather(never)))
            self._estimate()
        return ending

    def _validate(self, *, counts_for_patience: bool) -> dict[str, float]:
        scores = super()._validate(counts_for_patience=counts_for_patience)
        self._notes.scores = scores if self.step == self._notes.middle else self._notes.scores
        return scores

    def _save(self) -> None:
        if self.step == self._notes.middle:
            super()._save()
        self._unsaved = False

    def _end_step(self, writer: CheckpointWriter) -> None:
        devices.wait(self.device)
        super()._end_step(writer)
        if self._unsaved:  # Whatever its own `fit` does.
            self._save()
        spent = division([self._timings])
        self._clock.append(time.perf_counter() - spent["validation"] - spent["saving"])
        if self.step >= self._notes.last:
            self._stopped = True
            self._notes.loose = self.state.loose_paths()

    def _note_gradients(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            if parameter.requires_grad:
                had = self._has_gradient.get(id(parameter), False)
                self._has_gradient[id(parameter)] = had or parameter.grad is not None

    def _estimate(self) -> None:
        notes, total, minutes = self._notes, self._notes.total_steps or 0, self._config.checkpoint.every_minutes
        spent = division([self._timings])
        step = statistics.median([b - a for a, b in itertools.pairwise(self._clock)] or [spent["compute"]])
        seconds, validations = step * total, 0
        if self._config.validates and (done := self._timings.counts["validation"]):
            validations, size = self._times_due(self._validation_schedule, total), self.validation_splits[0].total or 0
            seconds += validations * spent["validation"] / done * max(size / SCORED_EXAMPLES, 1)
        timed = int(seconds / 60 / minutes) if minutes else 0
        notes.saves = max(validations, self._times_due(self._checkpoint_schedule, total), timed)
        notes.seconds = seconds

    def _times_due(self, schedule: Schedule, total: int) -> int:
        epochs = self._config.epochs or 1
        if isinstance(self.feed, CountedFeed) and not self._config.epochs:
            epochs = -(-total // self.feed.steps_in(1))
        if schedule.every_steps:
            return -(-total // schedule.every_steps)
        return -(-epochs // schedule.every_epochs) if schedule.every_epochs else 1


def _checksums(items: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name, item in capture(items).items():
        for key, tensor in item.tensors.items():
            yield f"{name}.{key}", checksum([as_bytes(flattened(local_part(tensor)[0]).cpu())])
