"""What a job tells its flow: marked lines of JSON on standard output.

Ray forwards a worker's output to the driver, and a cluster forwards the driver's, so one channel serves
everywhere, and it works for someone who may not write to the store. Unmarked lines are library chatter.
"""

import contextlib
import json
import logging
from typing import Any, TextIO

from keepbest import errors
from keepbest.system.secrets import redact

MARK = "@keepbest "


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
            self.send("log", level=record.levelno, message=record.getMessage())

    def listen_to(self, logger_name: str) -> None:
        logger = logging.getLogger(logger_name)
        logger.setLevel(logging.INFO)
        logger.addHandler(self)
        logger.propagate = False
