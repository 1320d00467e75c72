"""The `system/` curves: how fast a run goes, and how busy its nodes are."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from keepbest.distributed.peers import Peers
from keepbest.store.curves import Curves, Point
from keepbest.system.sensors import CPU, Sensors


class Totals(NamedTuple):
    """One worker's. Somebody else's loop tells only its step."""

    step: int
    time: float  # When it had come so far, by `perf_counter`.
    examples: float | None = None
    waited: float | None = None  # For data, in seconds.


class Vitals:
    """Every rank makes one and calls it alike. The first rank on each node reads that node."""

    def __init__(self, peers: Peers, totals: Callable[[], Totals]) -> None:
        self._peers, self._totals = peers, totals
        nodes = peers.nodes()
        self._reads, self._sensors = nodes.index(nodes[peers.rank]) == peers.rank, Sensors(lambda: totals().step)
        self._prefix = f"system/node_{nodes[peers.rank]}/" if max(nodes) else "system/"
        self._before: list[Totals] | None = None
        self._cpu: dict[str, tuple[float, int]] = defaultdict(lambda: (0, 0))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if self._reads:
            self._sensors.start()
        with contextlib.closing(self._sensors):
            yield

    @property
    def mean_cpu(self) -> float:
        """Of this rank's node, in percent."""
        total, count = self._cpu[self._prefix]
        return total / max(count, 1)

    def collect(self) -> Curves:
        """Since the last call. A collective."""
        parts = self._peers.gather((self._totals(), self._prefix, self._sensors.take()))
        curves: Curves = defaultdict(list)
        for prefix, reading in ((prefix, reading) for _, prefix, readings in parts for reading in readings):
            self._cpu[prefix] = (self._cpu[prefix][0] + reading.values[CPU], self._cpu[prefix][1] + 1)
            for name, value in reading.values.items():
                curves[prefix + name].append(Point(reading.step, value, reading.time))
        now = [totals for totals, _, _ in parts]
        if self._before and now[0].step > self._before[0].step:
            rates = _rates(self._before, now)
            curves |= {f"system/{name}": [Point(now[0].step, value, time.time())] for name, value in rates.items()}
        self._before = now
        return dict(curves)


def _rates(before: list[Totals], after: list[Totals]) -> dict[str, float]:
    """Workers go in step, so the one that waits longest for data holds all of them up."""
    seconds = after[0].time - before[0].time
    rates = {"steps_per_second": (after[0].step - before[0].step) / seconds}
    if after[0].examples is not None:
        pairs = list(zip(before, after, strict=True))
        rates["examples_per_second"] = sum((b.examples or 0) - (a.examples or 0) for a, b in pairs) / seconds
        rates["data_wait_percentage"] = 100 * max((b.waited or 0) - (a.waited or 0) for a, b in pairs) / seconds
    return rates
