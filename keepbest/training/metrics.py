"""Logged numbers, on their way from the device to the store."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from keepbest.distributed.peers import Peers
from keepbest.distributed.shards import is_sharded
from keepbest.errors import InputError
from keepbest.store.curves import Curves, Point
from keepbest.store.names import check_metric_name


class MetricBuffer:
    """What `run.log` was given. Tensors stay on their device until `collect`, so that logging never waits for it."""

    def __init__(self) -> None:
        self._values: dict[str, list[tuple[int, Any, float]]] = {}
        self._weights: dict[int, float] = {}  # By step, where this worker's part of the batch was not the mean.

    def add(self, step: int, values: Mapping[str, Any] | None, weight: float = 1) -> None:
        if weight != 1:
            self._weights[step] = weight
        if values is None:
            return
        if not isinstance(values, Mapping):
            raise InputError(f'train_step returned a {type(values).__name__}. Return a dict, such as {{"loss": loss}}.')
        now = time.time()
        for key, value in values.items():
            if key not in self._values:
                self._values[check_metric_name(key)] = []
            self._values[key].append((step, _scalar(key, value), now))

    def collect(self, peers: Peers) -> Curves:
        """The means over the workers, since the last call. A collective."""
        mine = {f"train_{key}": _as_floats(entries) for key, entries in self._values.items() if entries}
        for entries in self._values.values():
            entries.clear()
        by_step: dict[str, dict[int, list[tuple[Point, float]]]] = defaultdict(lambda: defaultdict(list))
        for curves, weights in peers.gather((mine, self._weights)):
            for name, points in curves.items():
                for point in points:
                    by_step[name][point.step].append((point, weights.get(point.step, 1)))
        self._weights = dict(list(self._weights.items())[-1:])  # More may be logged for the present step.
        return {name: [_mean(same) for _, same in sorted(steps.items())] for name, steps in by_step.items()}


def _mean(weighed: list[tuple[Point, float]]) -> Point:
    counted = [(point, weight) for point, weight in weighed if weight] or [(weighed[0][0], 1)]
    value = sum(point.value * weight for point, weight in counted) / sum(weight for _, weight in counted)
    return Point(weighed[0][0].step, value, weighed[0][0].time)


def _scalar(key: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        whole = value.full_tensor() if is_sharded(value) else value  # type: ignore[attr-defined]
        return whole.detach().reshape(()).clone()  # The original may be a parameter, or be changed in place.
    try:
        if not isinstance(value, str | torch.Tensor):
            return float(value)
    except (TypeError, ValueError):
        pass
    found = f"shape {list(value.shape)}" if hasattr(value, "shape") else type(value).__name__
    raise InputError(f'"{key}" cannot be logged: it must be one number, such as a mean, and is of {found}.')


def _as_floats(entries: list[tuple[int, Any, float]]) -> list[Point]:
    values = [value for _, value, _ in entries]
    if all(isinstance(value, torch.Tensor) and value.device == values[0].device for value in values):
        values = torch.stack(values).tolist()
    return [Point(step, float(value), when) for (step, _, when), value in zip(entries, values, strict=True)]


def all_finite(curves: Curves) -> bool:
    return all(math.isfinite(point.value) for points in curves.values() for point in points)
