"""What a job tells its flow: marked lines of JSON on standard output.

Ray forwards a worker's output to the driver, and a cluster forwards the driver's, so one channel serves
everywhere, and it works for someone who may not write to the store. Unmarked lines are library chatter.
"""

import contextlib
import json
import logging
import threading
import time
from collections import deque
from typing import Any, TextIO

from keepbest import errors
from keepbest.system.secrets import redact

MARK = "@keepbest "

_BURST_LINES, _LINES_PER_SECOND = 1000, 10
_BATCH_CHARACTERS, _LAST_LINES = 2**16, 20


def encode(kind: str, **fields: Any) -> str:
    return MARK + json.dumps({"kind": kind, **fields})


def decode(line: str) -> dict[str, Any] | None:
    _, marked, text = line.partition(MARK)
    with contextlib.suppress(ValueError):
        event = json.JSONDecoder().raw_decode(text)[0] if marked else None
        if isinstance(event, dict) and "kind" in event:
            return event
    return None


def describe_error(error: errors.KeepbestError) -> dict[str, str]:
    known = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
    return {"type": known.__name__, "message": str(error)}


def rebuild_error(event: dict[str, Any]) -> errors.KeepbestError:
    kind: type[errors.KeepbestError] = getattr(errors, event["type"], errors.KeepbestError)
    return kind(event["message"])


class Channel(logging.Handler):
    """Sends events, and as a logging handler sends log records as events."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__(logging.INFO)
        self._stream = stream

    def send(self, kind: str, **fields: Any) -> None:
        texts = {name: redact(fields[name]) for name in ("message", "text") if name in fields}
        with contextlib.suppress(OSError):  # The flow may be gone, and the job must still end well.
            self._stream.write(encode(kind, **fields | texts) + "\n")
            self._stream.flush()

    def emit(self, record: logging.LogRecord) -> None:
        if update := getattr(record, "progress", None):
            self.send("progress", **vars(update))
        else:
            self.send("log", level=record.levelno, message=record.getMessage(), hung=getattr(record, "hung", None))

    def listen_to(self, logger_name: str) -> None:
        logger = logging.getLogger(logger_name)
        logger.setLevel(logging.INFO)
        logger.addHandler(self)
        logger.propagate = False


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
