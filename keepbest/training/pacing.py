"""What happens by the clock: stops, timed saves and log flushes. Rank 0 decides, so that all ranks agree."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from keepbest.distributed.peers import Peers
from keepbest.system.sensors import seconds_between

_CHECK_SECONDS = 0.2
_MOST_STEPS_BETWEEN_CHECKS = 32
_FLUSH_SECONDS = 1.0


class Decision(NamedTuple):
    stop: bool = False
    save: bool = False
    flush: bool = False
    measure: bool = False  # The run's speed and its nodes. Only along with a flush.


class Pacer:
    """Slow steps confer at every boundary. Fast ones confer about five times a second, which costs nothing."""

    def __init__(
        self,
        peers: Peers,
        stops: Sequence[threading.Event],
        save_seconds: float | None,
        clock: Callable[[], float] = time.monotonic,
        *,
        on_gpu: bool = False,
    ) -> None:
        self._peers, self._stops, self._save_seconds, self._clock = peers, stops, save_seconds, clock
        self._next_step = 0
        self._on_gpu = on_gpu
        self._started = self._checked = self._saved = self._flushed = self._measured = clock()
        self._checked_step = self._flushed_step = -1

    def saved(self) -> None:
        self._saved = self._clock()

    def decide(self, step: int) -> Decision | None:
        """Call after every step. None where the ranks did not confer."""
        if step < self._next_step:
            return None
        now = self._clock()
        steps = step - self._checked_step if self._checked_step >= 0 else 0
        gap = min(int(_CHECK_SECONDS * steps / max(now - self._checked, 1e-9)), 2 * steps, _MOST_STEPS_BETWEEN_CHECKS)
        # A flush waits for the device, so on a GPU it is not done for every step unless steps are very slow.
        enough = not self._on_gpu or step - self._flushed_step >= 8 or now - self._flushed >= 10 * _FLUSH_SECONDS
        flush = self._flushed_step < 0 or (enough and now - self._flushed >= _FLUSH_SECONDS)
        measure = flush and now - self._measured >= seconds_between(now - self._started)
        save = self._save_seconds is not None and now - self._saved >= self._save_seconds
        stop = any(event.is_set() for event in self._stops)
        message = torch.tensor([stop, save, flush, measure, step + max(gap, 1)], dtype=torch.int64, device="cpu")
        self._peers.share_tensor(message)
        *flags, self._next_step = message.tolist()
        decision = Decision(*map(bool, flags))
        self._checked, self._checked_step = now, step
        if decision.flush:
            self._flushed, self._flushed_step = now, step
        if decision.measure:
            self._measured = now
        return decision
