"""Getting the calling process out of a step that hangs. Any other worker is simply ended."""

import contextlib
import logging
import signal
import threading
from collections.abc import Callable, Iterator

from keepbest.errors import HungError
from keepbest.executors.inline.processes import Processes

log = logging.getLogger(__name__)

_SIGNAL = signal.SIGURG  # Ignored by default, so one that comes late does no harm.
_PYTHON_SECONDS, _NATIVE_SECONDS = 1, 10


class _Interrupted(BaseException):
    """No `except Exception` of the recipe may catch it."""


@contextlib.contextmanager
def interruptible(others: Processes) -> Iterator[Callable[[HungError], None]]:
    """Gives a function by which another thread ends the block. Its error is then the first of `others.failures`."""
    is_main, has_left = threading.current_thread() is threading.main_thread(), threading.Event()
    is_wanted = False

    def hear(*_: object) -> None:
        if is_wanted and not has_left.is_set():
            has_left.set()
            raise _Interrupted

    def abandon(error: HungError) -> None:
        nonlocal is_wanted
        others.fail(error)
        if is_wanted := is_main:
            signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)
            has_left.wait(_PYTHON_SECONDS)
        others.kill()  # This worker may be waiting for them, in native code.
        if not is_main:
            log.warning("%s Only a job on the main thread can be interrupted.", error)
        elif not has_left.wait(_NATIVE_SECONDS):
            log.warning("%s It cannot be interrupted, so the job stops. Train again to resume it.", error)
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    before = signal.signal(_SIGNAL, hear) if is_main else None
    try:
        with contextlib.suppress(_Interrupted):
            yield abandon
    finally:
        has_left.set()
        if before is not None:
            signal.signal(_SIGNAL, before)
