"""A driver's life: its channel to the flow, requests to stop, and its one exit."""

import contextlib
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, TextIO

from keepbest.errors import KeepbestError, StoppedError
from keepbest.system import events

log = logging.getLogger(__name__)


class Control:
    def __init__(self) -> None:
        self.channel = events.Channel(sys.stdout)
        self.channel.listen_to("keepbest")
        self.stopping = threading.Event()
        #: Passes a stop on to the workers. False if they have nothing to save, so that waiting is pointless.
        self.pass_on_stop: Callable[[], bool] = lambda: False
        #: Called once, before the exit, if the job did not come to its end.
        self.on_failure: Callable[[KeepbestError], None] = lambda error: None
        self.stop_seconds = 0.0
        self._exiting = threading.RLock()
        sys.stdout = self._output = _Forwarded(sys.stdout)
        self.hear_signals()
        threading.Thread(target=self._enforce_stop, name="keepbest-stop", daemon=True).start()

    def hear_signals(self) -> None:
        """Call again after `ray.init`, which installs a handler that exits at once."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self.stopping.set())

    def stop_when(self, wait: Callable[[], object]) -> None:
        def watch() -> None:
            wait()
            self.stopping.set()

        threading.Thread(target=watch, name="keepbest-parent", daemon=True).start()

    def wait_for_output(self, attempt: str, workers: int) -> None:
        """Ray forwards the workers' output with a delay, and their last lines may matter most."""
        deadline = time.monotonic() + 1.5
        while self._output.ended.count(attempt) < workers and time.monotonic() < deadline:
            time.sleep(0.02)

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except KeepbestError as error:
            self.fail(error)
        except BaseException as error:
            traceback.print_exc()
            self.fail(
                KeepbestError(f"The job failed unexpectedly:\n{traceback.format_exception_only(error)[-1].strip()}")
            )

    @contextlib.contextmanager
    def finishing(self) -> Iterator[None]:
        """Keeps a stop's deadline from cutting in while the ending is recorded."""
        with self._exiting:
            yield

    def exit_with(self, result: Mapping[str, Any]) -> NoReturn:
        with self._exiting:
            self.channel.send("result", value=result)
            os._exit(0)

    def fail(self, error: KeepbestError) -> NoReturn:
        with self._exiting:
            try:
                self.on_failure(error)
            except KeepbestError as second:
                if str(second) != str(error):
                    log.warning("The failure could not be recorded in the store. %s", second)
            self.channel.send("error", **events.describe_error(error))
            os._exit(1)  # Not `ray.shutdown`, which takes seconds: Ray ends a job's actors with its driver.

    def _enforce_stop(self) -> None:
        self.stopping.wait()
        message = "Stopped."
        with contextlib.suppress(KeepbestError):
            if self.pass_on_stop():
                time.sleep(self.stop_seconds)
                message = f"Stopped without a last save, which did not finish within {self.stop_seconds:g} seconds."
        self.fail(StoppedError(message))


class _Forwarded:
    """Standard output, which notes the workers' last words as Ray prints them, and outlives a closed pipe."""

    def __init__(self, stream: TextIO) -> None:
        self.ended: list[str] = []
        self._stream = stream
        self._partial = threading.local()

    def write(self, text: str) -> int:
        # Whole lines only: `print` writes a line and its end separately, and an event could come between.
        lines, newline, self._partial.text = (getattr(self._partial, "text", "") + text).rpartition("\n")
        if newline:
            if (event := events.decode(lines)) and event["kind"] == "end":
                self.ended.append(event["attempt"])
            with contextlib.suppress(OSError):
                self._stream.write(lines + newline)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
