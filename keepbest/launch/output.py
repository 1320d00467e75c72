"""A driver's output, through which Ray forwards that of the workers."""

import contextlib
import threading
import time
from typing import Any, TextIO

from keepbest.system import events
from keepbest.system.secrets import redact


class Output:
    """A stream that notes the workers' last words as Ray prints them, and outlives a closed pipe."""

    def __init__(self, stream: TextIO) -> None:
        self._ended: list[str] = []
        self._stream = stream
        self._partial = threading.local()

    def wait_for_workers(self, attempt: str, workers: int) -> None:
        """Ray forwards the workers' output with a delay, and their last lines may matter most."""
        deadline = time.monotonic() + 1.5
        while self._ended.count(attempt) < workers and time.monotonic() < deadline:
            time.sleep(0.02)

    def write(self, text: str) -> int:
        # Whole lines only: `print` writes a line and its end separately, and an event could come between.
        lines, newline, self._partial.text = (getattr(self._partial, "text", "") + text).rpartition("\n")
        if newline:
            if (event := events.decode(lines)) and event["kind"] == "end":
                self._ended.append(event["attempt"])
            # Only this process knows which parameters the recipe calls secret. An event's sender has redacted it.
            shown = (line if events.decode(line) else redact(line) for line in lines.split("\n"))
            with contextlib.suppress(OSError):
                self._stream.write("\n".join(shown) + newline)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
