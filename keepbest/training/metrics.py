"""What is logged, on its way from the device to the store."""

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
from keepbest.store.media import Unsaved
from keepbest.store.names import check_metric_name
from keepbest.system.logs import Warnings
from keepbest.training.media import is_media, on_host


class MetricBuffer:
    """What `run.log` was given. Tensors stay on their device until `collect`, so that logging never waits for it."""

    def __init__(self) -> None:
        self._values: dict[str, list[tuple[int, Any, float]]] = {}
        self._weights: dict[int, float] = {}  # By step, where this worker's part of the batch was not the mean.
        self._media: dict[tuple[str, int], tuple[Any, float]] = {}
        self._rates: dict[str, list[tuple[int, Any, float]]] = defaultdict(list)
        self._warnings = Warnings()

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
            if not isinstance(value, torch.Tensor) and is_media(key, value):
                self._media[key, step] = (value, now)
            else:
                self._values[key].append((step, _scalar(key, value), now))

    def add_rates(self, step: int, rates: Mapping[str, Any]) -> None:
        """Rank 0's, which are no mean."""
        now = time.time()
        for name, rate in rates.items():
            self._rates[name].append((step, rate, now))

    def collect(self, peers: Peers) -> tuple[Curves, list[Unsaved]]:
        """The means over the workers, since the last call, and on rank 0 all that is no number. A collective."""
        mine = {f"train_{key}": _as_floats(entries) for key, entries in self._values.items() if entries}
        for entries in self._values.values():
            entries.clear()
        by_step: dict[str, dict[int, list[tuple[float, float, float]]]] = defaultdict(lambda: defaultdict(list))
        parts = peers.gather((mine, self._weights, set(self._media)))
        for curves, weights, _ in parts:
            for name, points in curves.items():
                for step, value, when in points:
                    by_step[name][step].append((value, weights.get(step, 1), when))
        self._weights = dict(list(self._weights.items())[-1:])  # More may be logged for the present step.
        means = {name: [_mean(*same) for same in sorted(steps.items())] for name, steps in by_step.items()}
        rates = {name: [Point(*one) for one in _as_floats(entries)] for name, entries in self._rates.items()}
        self._rates.clear()
        return means | rates, self._collect_media([keys for _, _, keys in parts], peers)

    def _collect_media(self, logged: list[set[tuple[str, int]]], peers: Peers) -> list[Unsaved]:
        """Each is the lowest rank's that logged it, so nothing travels where rank 0 did."""
        lower, pending, self._media = set().union(*logged[: peers.rank]), self._media, {}
        mine = [
            Unsaved(name, step, when, on_host(name, value, self._warnings))
            for (name, step), (value, when) in pending.items()
            if (name, step) not in lower
        ]
        if all(keys <= logged[0] for keys in logged):
            return mine
        return mine + [one for some in peers.gather(mine if peers.rank else []) for one in some]


def _mean(step: int, weighed: list[tuple[float, float, float]]) -> Point:
    total = count = 0.0
    for value, weight, _ in weighed:
        if weight:  # A value that weighs nothing may be NaN.
            total, count = total + value * weight, count + weight
    first, _, when = weighed[0]
    return Point(step, total / count if count else first, when)


def _scalar(key: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        whole = value.full_tensor() if is_sharded(value) else value  # type: ignore[attr-defined]
        if whole.is_cpu:  # There is no device to wait for.
            return whole.item()
        copy = whole.detach().clone()  # The original may be a parameter, or be changed in place.
        return copy.reshape(()) if copy.ndim else copy
    try:
        if not isinstance(value, bytes | torch.Tensor):
            return float(value)
    except (TypeError, ValueError):
        pass
    found = f"shape {list(value.shape)}" if hasattr(value, "shape") else type(value).__name__
    raise InputError(
        f'"{key}" cannot be logged: it must be one number, such as a mean, and is of {found}. '
        "Text, a keepbest.Image and a keepbest.Histogram can be logged too."
    )


def _as_floats(entries: list[tuple[int, Any, float]]) -> list[tuple[int, float, float]]:
    """Plain tuples, which travel between workers several times as fast as points."""
    values = [value for _, value, _ in entries]
    if all(isinstance(value, torch.Tensor) and value.device == values[0].device for value in values):
        values = torch.stack(values).tolist()
    return [(step, float(value), when) for (step, _, when), value in zip(entries, values, strict=True)]


def all_finite(curves: Curves) -> bool:
    return all(math.isfinite(point.value) for points in curves.values() for point in points)
