"""A sweep as its runs describe it, and what is left to do. No I/O happens here, except in `read_trials`."""

import math
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from keepbest.config.sweep import Sweep
from keepbest.errors import InputError
from keepbest.store.differences import differences, in_lines
from keepbest.store.finding import survey
from keepbest.store.location import Location
from keepbest.store.ranking import cost
from keepbest.store.records import Mode, Trial
from keepbest.store.runs import StoredRun


def trial_name(sweep: str, number: int) -> str:
    return f"{sweep}-{number:03d}"


def trial_of(run: StoredRun) -> Trial:
    assert run.state.trial is not None
    return run.state.trial


def read_trials(runs: Location, design: Sweep) -> dict[int, StoredRun]:
    """By number. Refuses runs that have a trial's name and belong to something else."""

    def is_named(name: str) -> bool:
        return bool(re.fullmatch(rf"{re.escape(design.name)}-(\d{{3}}|[1-9]\d{{3,}})", name))

    found = survey(runs, f"{design.name}-[0-9][0-9][0-9]*")
    for error in (error for folder, error in found.unreadable.items() if is_named(folder.name)):
        raise error
    trials = {}
    now = design.model_dump(mode="json", include={"space", "seeds", "repeat", *["prune"] * bool(design.prune)})
    for run in (run for run in found.runs if is_named(run.name)):
        if (trial := run.state.trial) is None or trial_name(trial.sweep, trial.number) != run.name:
            raise InputError(f"{run} exists, and is no trial of this sweep. Choose another name: sweep.name=NAME.")
        if changed := differences({key: trial.design.get(key, {}) for key in now}, now, "sweep"):
            raise InputError(
                f'The sweep "{design.name}" exists, with other settings:\n  '
                + "\n  ".join(in_lines(changed))
                + "\nPut them back to continue it, or choose another name: sweep.name=NAME."
            )
        trials[trial.number] = run
    return trials


@dataclass(frozen=True)
class Piece:
    """A trial to train, up to its first validation from `pause_at` on, or else to its end."""

    number: int
    pause_at: int | None = None


@dataclass(frozen=True)
class Study:
    """Trials are numbered setting by setting, with one for each seed or repetition."""

    design: Sweep
    mode: Mode
    runs: Mapping[int, StoredRun]
    again: frozenset[int] = frozenset()  # They have ended, and are to be taken up once more.
    given_up: frozenset[int] = frozenset()  # They have failed, whatever their status says.

    @property
    def settings(self) -> range:
        """A lower `trials` takes none away."""
        return range(max(self.design.settings, max(self.runs, default=-1) // self.design.repeats + 1))

    def numbers(self, setting: int) -> range:
        return range(setting * self.design.repeats, (setting + 1) * self.design.repeats)

    def runs_of(self, setting: int) -> list[StoredRun]:
        return [self.runs[number] for number in self.numbers(setting) if number in self.runs]

    def values(self, setting: int) -> dict[str, Any] | None:
        every = (trial_of(run).values for run in self.runs_of(setting))
        return next(({key: one[key] for key in one if key not in self.design.repeat} for one in every), None)

    def has_failed(self, number: int) -> bool:
        return number in self.given_up or self._has_status(number, "failed")

    def has_ended(self, number: int) -> bool:
        return self.has_failed(number) or self._has_status(number, "finished")

    def cost_at(self, setting: int, level: int | None) -> float | None:
        """The mean over its trials at a rung, or at the end. Endless if one has failed; None until all are there."""
        costs = []
        for number in self.numbers(setting):
            rungs = trial_of(self.runs[number]).rungs if number in self.runs else ()
            if level is not None and level < len(rungs):
                costs.append(cost(rungs[level].score, self.mode))
            elif self.has_ended(number):
                costs.append(math.inf if self.has_failed(number) else cost(best_score(self.runs[number]), self.mode))
            else:
                return None
        return statistics.fmean(costs) if all(map(math.isfinite, costs)) else math.inf

    def next_pieces(self) -> tuple[list[Piece], set[int]]:
        """What can be trained now, and the trials that halving has stopped.

        A rung is judged only once all have reached it, so the outcome does not depend on who was quicker.
        """
        rule, racing, pruned, level = self.design.prune, list(self.settings), set[int](), 0
        while rule and len(racing) > 1 and (going := self._unended(racing)):
            if late := [n for n in going if n not in self.runs or len(trial_of(self.runs[n]).rungs) <= level]:
                steps = [
                    trial_of(self.runs[n]).rungs[level - 1].step / rule.keep if level else rule.after_steps
                    for n in late
                ]
                return [Piece(number, math.ceil(step)) for number, step in zip(late, steps, strict=True)], pruned
            ranked = sorted(racing, key=lambda setting: (self.cost_at(setting, level), setting))
            kept = min(max(math.ceil(len(racing) * rule.keep - 1e-9), 1), len(racing) - 1)
            racing, level = sorted(ranked[:kept]), level + 1
            pruned |= set(self._unended(ranked[kept:]))
        return [Piece(number) for number in self._unended(racing)], pruned

    def _unended(self, settings: Sequence[int]) -> list[int]:
        return [number for setting in settings for number in self.numbers(setting) if not self.has_ended(number)]

    def _has_status(self, number: int, status: str) -> bool:
        return number in self.runs and number not in self.again and self.runs[number].state.status == status


def best_score(run: StoredRun) -> float:
    return run.best.saved.metrics[str(run.state.metric)] if run.best else math.nan
