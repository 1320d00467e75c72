"""Three kinds of output: messages for people, progress, and library chatter that goes to a file.

The first two are records of the "keepbest" logger. The terminal and Prefect each listen to it.
"""

import contextlib
import functools
import io
import logging
import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from keepbest.system.home import folder_with_room, home
from keepbest.system.secrets import redact

log = logging.getLogger("keepbest")

_PACE_SECONDS = 300


class Warnings:
    """Gives each warning once. Of a job's workers only one `speaks`, since all would say the same."""

    def __init__(self, *, speaks: bool = True) -> None:
        self._speaks = speaks
        self.given: set[str] = set()

    def once(self, message: str, subject: str = "") -> None:
        """Messages that have the same `subject` count as one."""
        if self._speaks and (subject or message) not in self.given:
            logging.getLogger(__name__).warning("%s", message)  # `collected_warnings` skips the records of `log`.
        self.given.add(subject or message)


@dataclass(frozen=True)
class Progress:
    done: int
    total: int | None
    unit: str
    metrics: Mapping[str, float] = field(default_factory=dict)
    scored: bool = False  # It carries fresh validation scores.
    table: Sequence[Sequence[str]] = ()  # A sweep's, with its header.
    ended: str | None = None  # The URI of a trial that has just ended or paused.
    rate: float | None = None  # In units a second.

    @property
    def count(self) -> str:
        return f"{self.unit} {self.done}" + (f"/{self.total}" if self.total else "")

    @property
    def speed(self) -> str:
        """The rate and the time left, as far as they are known."""
        if not self.rate:
            return ""
        rate = f"{_figure(self.rate)} {self.unit}s/s" if self.rate >= 1 else f"{_figure(1 / self.rate)} s/{self.unit}"
        if not self.total or self.done >= self.total:
            return rate
        minutes, seconds = divmod(math.ceil((self.total - self.done) / self.rate), 60)
        return f"{rate}  {minutes // 60}:{minutes % 60:02}:{seconds:02} left"

    def __str__(self) -> str:
        return "  ".join(filter(None, (self.count, self.speed, format_metrics(self.metrics))))


class Pace:
    """The rate over the last few minutes, pauses included. It begins at the first count, after any compiling."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._marks: deque[tuple[float, int]] = deque()

    def rate(self, done: int) -> float | None:
        now, marks = self._clock(), self._marks
        if not marks or done > marks[-1][1]:
            marks.append((now, done))
        while len(marks) > 2 and now - marks[1][0] > _PACE_SECONDS:
            marks.popleft()
        return (done - marks[0][1]) / (now - marks[0][0]) if done > marks[0][1] and now > marks[0][0] else None


def _figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def format_metrics(metrics: Mapping[str, float | None]) -> str:
    return "  ".join(f"{name} {'nan' if value is None else format(value, '.4g')}" for name, value in metrics.items())


def progress(event: Mapping[str, Any]) -> None:
    update = Progress(**{key: value for key, value in event.items() if key != "kind"})
    log.info("%s", update, extra={"progress": update})


def redacted(record: logging.LogRecord) -> bool:
    """A filter for each handler that shows or sends messages."""
    record.msg, record.args = redact(record.getMessage()), ()
    return True


class Occasionally(logging.Filter):
    """For plain lines: lets every message through, but progress only now and then."""

    def __init__(self, seconds: float = 10) -> None:
        super().__init__()
        self._seconds = seconds
        self._shown: tuple[float, Progress | None] = (float("-inf"), None)

    def filter(self, record: logging.LogRecord) -> bool:
        update: Progress | None = getattr(record, "progress", None)
        if update is None:
            return True
        (when, last), is_end = self._shown, update.done == update.total
        wait = 0 if is_end and (update.scored or update.unit != "step") else 1 if update.scored else self._seconds
        if (last and (last.done, last.metrics) == (update.done, update.metrics)) or record.created - when < wait:
            return False
        self._shown = (record.created, update)
        return True


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.name != log.name:  # What a recipe logs is passed on under that name.
            self.messages.append(record.getMessage())


@contextlib.contextmanager
def collected_warnings() -> Iterator[list[str]]:
    log.addHandler(handler := _Collector())
    try:
        yield handler.messages
    finally:
        log.removeHandler(handler)


def log_file() -> Path:
    """This process's file of library chatter."""
    return Path(log_stream().name)


def log_stream() -> TextIO:
    return _open(home())


def chatter(text: str) -> None:
    log_stream().write(text)


class _LogFile(io.FileIO):
    """What does not fit on the disk is dropped. No job is worth less than its log."""

    def write(self, data: Any) -> int:
        with contextlib.suppress(OSError):
            super().write(redact(bytes(data).decode()).encode(errors="replace"))
        return len(data)


@functools.cache
def _open(_home: Path) -> TextIO:
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
    return io.TextIOWrapper(_LogFile(folder_with_room("logs") / name, "a"), "utf-8", "replace", write_through=True)
