"""A recipe's own output, on its way to a flow. Showing a line there costs far more than printing it did."""

import logging
import threading
import time
from collections import deque

from keepbest.system.events import Channel

_BURST_LINES, _LINES_PER_SECOND = 1000, 10
_BATCH_CHARACTERS, _LAST_LINES = 2**16, 20


class Throttle(logging.Filter):
    """Sends lines at once while they are few. A flood goes to the flow's log file alone, in batches."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel, self._lock = channel, threading.RLock()
        self._allowance, self._then = float(_BURST_LINES), time.monotonic()
        self._batch: list[str] = []
        self._characters = 0
        self._unshown: deque[str] = deque(maxlen=_LAST_LINES)

    def filter(self, record: logging.LogRecord) -> bool:
        """What a recipe logs is passed on under the name "keepbest". keepbest's own messages always pass."""
        return record.name != "keepbest" or hasattr(record, "progress") or self.admits(record.getMessage())

    def admits(self, line: str) -> bool:
        with self._lock:
            now = time.monotonic()
            self._allowance = min(self._allowance + (now - self._then) * _LINES_PER_SECOND, _BURST_LINES)
            self._then = now
            if self._allowance >= 1:
                self._allowance -= 1
                self._send_batch()
                self._unshown.clear()
                return True
            self._batch.append(line)
            self._unshown.append(line)
            self._characters += len(line)
            if self._characters > _BATCH_CHARACTERS:
                self._send_batch()
            return False

    def close(self) -> None:
        """The last lines are shown after all, since they may say why the work ended."""
        with self._lock:
            self._send_batch()
            if self._unshown:
                self._channel.send("log", level=logging.INFO, message="\n".join(self._unshown))

    def _send_batch(self) -> None:
        if self._batch:
            self._channel.send("flood", text="\n".join(self._batch))
            self._batch, self._characters = [], 0
