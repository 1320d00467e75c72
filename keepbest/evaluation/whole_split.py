"""Scores of a whole split, through torchmetrics objects, exact at any number of workers."""

import contextlib
import copy
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from keepbest.distributed.peers import Peers
from keepbest.errors import InputError
from keepbest.internals.torchmetrics import reductions, set_update_count, unsynchronised

_UPDATE_ROWS = 2**17


def from_inputs(key: str, metric: Any, inputs: Sequence[np.ndarray], rows: np.ndarray | None = None) -> float:
    """The metric over every example's inputs, or over a resample of them."""
    metric.reset()
    for start in range(0, len(inputs[0]), _UPDATE_ROWS):
        chosen = slice(start, start + _UPDATE_ROWS) if rows is None else rows[start : start + _UPDATE_ROWS]
        metric.update(*(_argument(column[chosen], metric.device) for column in inputs))
    return _compute(key, metric)


def if_defined(key: str, metric: Any, inputs: Sequence[np.ndarray], rows: np.ndarray | None = None) -> float:
    """`from_inputs` for a slice. NaN where the metric refuses it, as some do a single example."""
    try:
        return from_inputs(key, metric, inputs, rows)
    except (ValueError, RuntimeError, IndexError, ZeroDivisionError):
        return math.nan


def from_states(key: str, metric: Any, peers: Peers) -> float:
    """For a metric that `eval_step` updated itself: merge the workers' states, as torchmetrics would.

    Its own merge hangs or fails when a worker has seen no example.
    """
    states = [
        state for state in peers.gather(_on(metric.metric_state, "cpu") if metric.update_count else None) if state
    ]
    if not states:
        raise InputError(
            f'The metric "{key}" got no data. Return its inputs from eval_step, as in {{"{key}": (probabilities, y)}}, '
            "or keep it as an attribute and call its update method there."
        )
    for name, reduce in reductions(metric).items():
        values = [state[name] for state in states]
        merged: Any
        if isinstance(values[0], list):
            merged = [entry for value in values for entry in value]
        else:
            merged = reduce(torch.stack(values)) if reduce else torch.stack(values)
        setattr(metric, name, _on(merged, metric.device))
    set_update_count(metric, max(metric.update_count, 1))
    return _compute(key, metric)


@contextlib.contextmanager
def unchanged(metrics: Iterable[Any]) -> Iterator[None]:
    """Whatever these metrics are told meanwhile is forgotten."""
    every = [inner for metric in metrics for inner in metric.modules() if hasattr(inner, "metric_state")]
    before = [
        (
            metric.update_count,
            {name: copy.copy(s) if isinstance(s, list) else s.clone() for name, s in metric.metric_state.items()},
        )
        for metric in every
    ]
    yield
    for metric, (count, states) in zip(every, before, strict=True):
        set_update_count(metric, count)
        for name, state in states.items():
            setattr(metric, name, state)


def _compute(key: str, metric: Any) -> float:
    with unsynchronised(metric), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A resample may lack a class.
        value = metric.compute()
    metric.reset()
    if not isinstance(value, torch.Tensor | float | int) or torch.as_tensor(value).numel() != 1:
        raise InputError(f'The metric "{key}" must compute one number. Set its average, or pick one of its outputs.')
    return float(value)


def _argument(column: np.ndarray, device: torch.device) -> Any:
    return column.tolist() if column.dtype.kind in "OU" else torch.from_numpy(column).to(device)


def _on(value: Any, device: torch.device | str) -> Any:
    if isinstance(value, dict):
        return {name: _on(inner, device) for name, inner in value.items()}
    if isinstance(value, list):
        return [_on(inner, device) for inner in value]
    return value.to(device) if isinstance(value, torch.Tensor) else value
