"""What happens by the clock: stops, timed saves and log flushes. Rank 0 decides, so that all ranks agree."""

import logging
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from keepbest.distributed.peers import Peers
from keepbest.errors import KeepbestError
from keepbest.store.liveness import stop_file
from keepbest.store.location import Location
from keepbest.training.metrics import CurveWriter

log = logging.getLogger(__name__)

_CHECK_SECONDS = 0.2
_MOST_STEPS_BETWEEN_CHECKS = 32
_FLUSH_SECONDS = 1.0


class Decision(NamedTuple):
    stop: bool = False
    save: bool = False
    flush: bool = False


class Pacer:
    """Slow steps confer at every boundary. Fast ones confer about five times a second, which costs nothing."""

    def __init__(
        self,
        peers: Peers,
        stop: threading.Event,
        save_seconds: float | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._peers, self._stop, self._save_seconds, self._clock = peers, stop, save_seconds, clock
        self._next_step = 0
        self._checked = self._saved = self._flushed = clock()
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
        # A flush waits for the device, so it is not done for every step unless steps are very slow.
        enough = step - self._flushed_step >= 8 or now - self._flushed >= 10 * _FLUSH_SECONDS
        flush = self._flushed_step < 0 or (enough and now - self._flushed >= _FLUSH_SECONDS)
        save = self._save_seconds is not None and now - self._saved >= self._save_seconds
        message = torch.tensor([self._stop.is_set(), save, flush, step + max(gap, 1)], dtype=torch.int64, device="cpu")
        self._peers.share_tensor(message)
        *flags, self._next_step = message.tolist()
        decision = Decision(*map(bool, flags))
        self._checked, self._checked_step = now, step
        if decision.flush:
            self._flushed, self._flushed_step = now, step
        return decision


class Watcher(threading.Thread):
    """Rank 0's slow business with the store: it looks for a stop marker, and writes the curves."""

    def __init__(self, run: Location, token: str, logbook: CurveWriter) -> None:
        super().__init__(name="keepbest-watch", daemon=True)
        self.stop_requested = threading.Event()
        self._marker, self._logbook = stop_file(run, token), logbook
        self._done = threading.Event()

    def run(self) -> None:
        started = written = time.monotonic()
        while not self._done.wait(0.1 if self._marker.is_local else 1.0):
            try:
                if self._marker.read_if_present() is not None:
                    self.stop_requested.set()
                # Often at first, for whoever is watching; once a minute in the end, to keep files few.
                if time.monotonic() - written > min(max((written - started) / 20, 3), 60):
                    written = time.monotonic()
                    self._logbook.write()
            except KeepbestError as error:
                log.debug("The store did not answer: %s", error)

    def close(self) -> None:
        self._done.set()
