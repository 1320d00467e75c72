"""What is logged unasked beside somebody else's loop, and its progress. Only rank 0 does any of this."""

import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any

from keepbest.checkpoint.writer import CheckpointWriter
from keepbest.distributed.peers import Peers
from keepbest.store.curves import Point
from keepbest.system.logs import Pace
from keepbest.system.sensors import seconds_between
from keepbest.training.learning_rates import LearningRates
from keepbest.training.vitals import Totals, Vitals

_SECONDS_BETWEEN_REPORTS = 0.25


class Watch:
    """It knows of the steps that are logged or saved, and of no others."""

    def __init__(
        self, writer: CheckpointWriter, ending: contextlib.ExitStack, progress: Callable[..., None] | None
    ) -> None:
        """What it starts is stopped by `ending`."""
        self.total: int | None = None
        self._writer, self._ending, self._progress = writer, ending, progress
        self._rates, self._pace = LearningRates(), Pace()
        self._vitals: Vitals | None = None
        self._totals = Totals(-1, 0)
        self._started = self._next_measure = self._next_report = 0.0
        if writer.is_first:
            ending.enter_context(self._rates.watching())

    def follow(self, items: Mapping[str, Any]) -> None:
        self._rates.follow(items)

    def reached(self, step: int, values: Mapping[str, float], *, scored: bool) -> None:
        now = time.perf_counter()
        if step > self._totals.step:
            self._totals = Totals(step, now)
            self._log_rates(step)
            self._measure(now)
        if self._progress and values and (scored or now > self._next_report):
            self._next_report, rate = now + _SECONDS_BETWEEN_REPORTS, self._pace.rate(step)
            self._progress(done=step, total=self.total, unit="step", metrics=values, scored=scored, rate=rate)

    def _log_rates(self, step: int) -> None:
        """Those of the last step that each optimizer took."""
        if not self._rates.has_news:
            self._rates.read()
        if rates := self._rates.take():
            self._writer.record({name: [Point(step, float(rate), time.time())] for name, rate in rates.items()})

    def _measure(self, now: float) -> None:
        if self._vitals is None:
            self._started, self._vitals = now, (vitals := Vitals(Peers(), lambda: self._totals))
            self._ending.callback(lambda: self._writer.record(vitals.collect()))
            self._ending.enter_context(vitals.running())
        if now >= self._next_measure:
            self._next_measure = now + seconds_between(now - self._started)
            self._writer.record(self._vitals.collect())
