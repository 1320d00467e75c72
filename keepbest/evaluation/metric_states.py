"""The states of a torchmetrics object, taken out of it and merged as they would be between devices."""

import contextlib
import copy
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from keepbest.data.batches import moved
from keepbest.errors import InputError, listing
from keepbest.evaluation.metric_inputs import Piece
from keepbest.internals import torchmetrics as internals

# By the inner metric's path and the state's name: the entries of a list, or else the tensors that are to be merged.
States = dict[tuple[str, str], list[Any]]

REFUSALS = (ValueError, RuntimeError, IndexError, ZeroDivisionError)  # What metrics raise for too few examples.


class Value(NamedTuple):
    number: float
    reason: str = ""  # Why it is undefined.


class Meter:
    """A metric, with those that it wraps. Each use starts it afresh, so one object may serve several keys."""

    def __init__(self, key: str, metric: Any) -> None:
        self.key, self.metric = key, metric
        self._holders = holders(metric)
        self.has_states = any(holder.metric_state for holder in self._holders.values())

    def reset(self) -> None:
        for holder in self._holders.values():
            holder.reset()

    def fed(self, pieces: Iterable[Piece]) -> "Meter":
        self.reset()
        for piece in pieces:
            self.metric.update(*piece.to(self.metric.device).arguments)
        return self

    def states(self) -> States:
        """Empty if it has had no update."""
        return {
            (path, name): list(state) if isinstance(state, list) else [state]
            for path, holder in self._holders.items()
            if holder.update_count
            for name, state in holder.metric_state.items()
        }

    def is_sum(self, place: tuple[str, str]) -> bool:
        holder = self._holders[place[0]]
        return internals.is_summed(holder, place[1]) and not isinstance(getattr(holder, place[1]), list)

    def add(self, total: States, more: States) -> None:
        """Changes no tensor, since several totals may hold it."""
        for place, parts in more.items():
            if place in total and self.is_sum(place):
                total[place] = [total[place][0] + parts[0]]
            else:
                total.setdefault(place, []).extend(parts)

    def merged(self, several: Iterable[States]) -> "Meter":
        """torchmetrics' own merge hangs or fails when a worker has seen no example."""
        self.reset()
        every: States = {}
        for place, parts in (entry for states in several for entry in states.items()):
            every.setdefault(place, []).extend(parts)
        for (path, name), parts in every.items():
            holder = self._holders[path]
            state: Any = parts
            if not isinstance(getattr(holder, name, None), list):
                reduce = internals.reductions(holder).get(name) or (lambda stacked: stacked)
                state = reduce(torch.stack(parts)) if len(parts) > 1 else parts[0].clone()
            setattr(holder, name, moved(state, holder.device))
            internals.set_update_count(holder, 1)
        return self

    def value(self) -> Value:
        value, reason = internals.computed(self.metric)
        self.reset()
        if isinstance(value, dict):
            raise InputError(
                f'The metric "{self.key}" must compute one number, and has the outputs {listing(value, 20)}. '
                f'Pick one for each key of metrics(split), as in metric["{next(iter(value))}"].'
            )
        if not isinstance(value, torch.Tensor | float | int) or torch.as_tensor(value).numel() != 1:
            raise InputError(
                f'The metric "{self.key}" must compute one number. Set its average, or pick one, as in metric[0].'
            )
        return Value(math.nan, reason) if reason else Value(float(value))


def holders(metric: Any) -> dict[str, Any]:
    """It and the metrics that it wraps, by their paths."""
    return {path: inner for path, inner in metric.named_modules() if hasattr(inner, "metric_state")}


@contextlib.contextmanager
def unchanged(metrics: Iterable[Any]) -> Iterator[None]:
    """Whatever these metrics are told meanwhile is forgotten."""
    every = [inner for metric in metrics for inner in holders(metric).values()]
    before = [
        (
            metric.update_count,
            {name: copy.copy(s) if isinstance(s, list) else s.clone() for name, s in metric.metric_state.items()},
        )
        for metric in every
    ]
    yield
    for metric, (count, states) in zip(every, before, strict=True):
        internals.set_update_count(metric, count)
        for name, state in states.items():
            setattr(metric, name, state)
