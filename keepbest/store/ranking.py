"""Which checkpoints are best, and which to keep: pure functions over records."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from keepbest.store.records import Extreme, Mode, RunState, Saved


@dataclass(frozen=True)
class Retention:
    """How many checkpoints to keep. None keeps all."""

    keep_best: int | None = 3
    keep_last: int | None = 2
    step: int | None = None  # One more, which a trainer means to load at its end.


def cost(value: float, mode: Mode) -> float:
    """A score as a number of which less is better."""
    return value if mode == "min" else -value


def scored(checkpoints: Iterable[Saved], metric: str) -> list[Saved]:
    return [saved for saved in checkpoints if math.isfinite(saved.metrics.get(metric, math.nan))]


def ranked(checkpoints: Iterable[Saved], metric: str, mode: Mode, data: str | None) -> list[Saved]:
    """One run's checkpoints with a finite score on this data, best first. Ties go to the earlier."""
    comparable = (saved for saved in scored(checkpoints, metric) if saved.data_of(metric) == data)
    return sorted(comparable, key=lambda saved: (cost(saved.metrics[metric], mode), saved.step))


def best_of_run(state: RunState) -> Saved | None:
    """By the run's own metric, on the data that it scored last."""
    if state.metric is None or state.mode is None:
        return None
    candidates = scored(state.checkpoints, state.metric)
    return ranked(candidates, state.metric, state.mode, candidates[-1].data_of(state.metric))[0] if candidates else None


def as_good_as(saved: Saved, state: RunState) -> list[Saved] | None:
    """The listed checkpoints that rank no lower than this one, best first. None if it has no rank."""
    if not (state.metric and state.mode and scored([saved], state.metric)):
        return None
    order = ranked([*state.checkpoints, saved], state.metric, state.mode, saved.data_of(state.metric))
    return list(itertools.takewhile(lambda other: other is not saved, order))


def to_keep(state: RunState, retention: Retention, now: float) -> set[str]:
    """The ids that stay: the last, the best on each version of the validation data, the pinned and the unscored.

    Saving a step again replaces its earlier save, but never a better score with a worse one or with none.
    """
    by_step = _one_per_step(state.checkpoints)
    kept = by_step[-retention.keep_last :] if retention.keep_last else by_step
    last_steps = {saved.step for saved in kept}
    kept += _one_per_step(saved for saved in state.checkpoints if saved.metrics and saved.step in last_steps)
    kept += [saved for saved in state.checkpoints if saved.step == retention.step or saved.awaits_scores]
    if state.metric and state.mode and (candidates := scored(state.checkpoints, state.metric)):
        for data in {saved.data_of(state.metric) for saved in candidates}:
            count = retention.keep_best if data == candidates[-1].data_of(state.metric) else 1
            worst_first = reversed(ranked(reversed(candidates), state.metric, state.mode, data))
            kept += ranked(_one_per_step(worst_first), state.metric, state.mode, data)[:count]
    return {saved.id for saved in kept} | state.pinned(now)


def _one_per_step(checkpoints: Iterable[Saved]) -> list[Saved]:
    """The last of each step."""
    return list({saved.step: saved for saved in checkpoints}.values())


def with_pruned(known: Sequence[Extreme], retired: Iterable[Saved]) -> tuple[Extreme, ...]:
    """Remember the extremes of what is pruned, so that `@best` by another metric can warn."""
    extremes = {(extreme.metric, extreme.mode): extreme for extreme in known}
    modes: tuple[Mode, ...] = ("min", "max")
    for saved in retired:
        for metric, value in saved.metrics.items():
            for mode in modes if math.isfinite(value) else ():
                old = extremes.get((metric, mode))
                if old is None or old.data != saved.data_of(metric) or cost(value, mode) < cost(old.value, mode):
                    extremes[metric, mode] = Extreme(
                        metric=metric, mode=mode, data=saved.data_of(metric), value=value, step=saved.step
                    )
    return tuple(extremes.values())
