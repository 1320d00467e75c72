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

    def add(self, step: int, values: Mapping[str, Any] | None) -> None:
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
        by_step: dict[str, dict[int, list[Point]]] = defaultdict(lambda: defaultdict(list))
        for curves in peers.gather(mine):
            for name, points in curves.items():
                for point in points:
                    by_step[name][point.step].append(point)
        return {
            name: [
                Point(step, sum(p.value for p in same) / len(same), same[0].time)
                for step, same in sorted(steps.items())
            ]
            for name, steps in by_step.items()
        }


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
