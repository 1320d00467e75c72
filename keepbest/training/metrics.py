"""Logged numbers, on their way from the device to the store."""

import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

import torch

from keepbest.distributed.peers import Peers
from keepbest.distributed.shards import is_sharded
from keepbest.errors import InputError
from keepbest.store.curves import Curves, Point, write_segment
from keepbest.store.names import check_metric_name
from keepbest.store.writer import AttemptWriter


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


class CurveWriter:
    """Rank 0's points that are not in the store yet. Threads may share it."""

    def __init__(self, writer: AttemptWriter) -> None:
        self._writer = writer
        self._added: deque[Curves] = deque()
        self._unwritten: deque[Curves] = deque()
        self._number = 0
        self._writing = threading.RLock()

    def add(self, curves: Curves) -> None:
        self._added.append(curves)

    def write(self) -> None:
        writer = self._writer
        with self._writing:
            segment: Curves = defaultdict(list)
            for _ in range(len(self._added)):
                for name, points in self._added.popleft().items():
                    segment[name] += points
            if segment:
                self._unwritten.append(segment)
            while self._unwritten:  # A segment that failed is tried again as it was: it may have arrived.
                writer.check_not_removed()
                if write_segment(writer.folder, writer.state.id, writer.attempt, self._number, self._unwritten[0]):
                    self._unwritten.popleft()
                self._number += 1


def all_finite(curves: Curves) -> bool:
    return all(math.isfinite(point.value) for points in curves.values() for point in points)
