"""Ctrl-C and SIGTERM during a job: a save and a stop where there is something to save, or else a stop at once."""

import contextlib
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator

from keepbest.errors import KeepbestError

log = logging.getLogger(__name__)

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_commands: list[None] = []
#: A step that hung in this process may have left threads that never end, and for which Python would wait at its exit.
has_abandoned_work = threading.Event()


@contextlib.contextmanager
def as_a_command() -> Iterator[None]:
    """The process exists for its job alone, so a stop that nothing else can carry out may end it."""
    _commands.append(None)
    try:
        yield
    finally:
        _commands.pop()


class Stops:
    """Whatever is not passed on to the workers is raised in the main thread, as `KeyboardInterrupt`."""

    def __init__(self) -> None:
        #: Asks the workers to save and stop. False if they have nothing to save, so that waiting is pointless.
        self.pass_on: Callable[[], bool] = lambda: False
        self.since: float | None = None
        self.by_keyboard = False
        #: The signals that may end the process. Of a caller's, those that would have done so without keepbest.
        self.fatal: set[int] = set()
        self._held = self._waiting = self._interrupting = self._has_listened = False

    @property
    def is_listening(self) -> bool:
        return self._has_listened and threading.current_thread() is threading.main_thread()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Only the main thread can. Elsewhere the job runs to its end."""
        before = {number: signal.getsignal(number) for number in _SIGNALS}
        self.fatal = {number for number, handler in before.items() if _commands or handler is signal.SIG_DFL}
        self.listen()
        try:
            yield
        finally:
            for number, handler in before.items():
                if handler is not None and threading.current_thread() is threading.main_thread():
                    signal.signal(number, handler)

    def listen(self) -> None:
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            signal.signal(number, self._hear)
            self._has_listened = True

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keeps a stop from cutting in while something is recorded."""
        self._held = True
        try:
            yield
        finally:
            self._held = False
        if self._waiting:
            self._waiting = False
            self._stop()

    @contextlib.contextmanager
    def ignored(self) -> Iterator[None]:
        """For the job's last entry. By then there is nothing left to stop."""
        with self.held():
            yield
            self._waiting = False

    def interrupt(self, number: int) -> None:
        """From another thread: the stop that this signal asked for waits no longer."""
        if self.since is None:  # The main thread has been in native code ever since.
            self.since, self.by_keyboard = time.monotonic(), number == signal.SIGINT
        self._interrupting = True
        signal.pthread_kill(threading.main_thread().ident or 0, number)

    def _hear(self, number: int, frame: object) -> None:
        if self._interrupting and not self._held:
            self._interrupting = False
            raise KeyboardInterrupt
        if self.since is None:
            self.since, self.by_keyboard = time.monotonic(), number == signal.SIGINT
            self._waiting = self._held
            if not self._held:
                self._stop()
        elif number == signal.SIGINT and not self._held:  # A second Ctrl-C does not wait. SIGTERM may just repeat.
            raise KeyboardInterrupt

    def _stop(self) -> None:
        with contextlib.suppress(KeepbestError):
            if self.pass_on():
                return
        raise KeyboardInterrupt
