"""Getting the calling process out of a step that hangs. Any other worker is simply ended."""

import contextlib
import logging
import signal
import threading
from collections.abc import Callable, Iterator

from keepbest.errors import HungError
from keepbest.executors.inline.processes import Processes
from keepbest.system import stopping

log = logging.getLogger(__name__)

_SIGNAL = signal.SIGURG  # Ignored by default, so one that comes late does no harm.
_TRIES = 10  # A second apart. One may lead only into a handler, or an `__exit__`, that waits for the same thing.


class _Interrupted(BaseException):
    """No `except Exception` of the recipe may catch it."""


@contextlib.contextmanager
def interruptible(others: Processes) -> Iterator[Callable[[HungError, threading.Event], None]]:
    """Gives a `WorkerContext.abandon` that ends the block. Its error is then the first of `others.failures`."""
    main, awaited = threading.main_thread(), list[threading.Event]()
    is_main = threading.current_thread() is main

    def hear(*_: object) -> None:
        if awaited and not awaited[0].is_set():
            raise _Interrupted

    def abandon(error: HungError, has_left: threading.Event) -> None:
        others.fail(error)
        awaited.append(has_left)
        stopping.has_abandoned_work.set()
        for _ in range(_TRIES):
            if is_main:
                signal.pthread_kill(main.ident or 0, _SIGNAL)
            if has_left.wait(1):
                break
            others.kill()  # This worker may be waiting for them, in native code.
        others.kill()
        if not has_left.is_set():
            fate = "so the job stops. Train again to resume it" if is_main else "since it is not on the main thread"
            log.warning("%s It cannot be interrupted, %s.", error, fate)
            if is_main:
                signal.pthread_kill(main.ident or 0, signal.SIGINT)

    before = signal.signal(_SIGNAL, hear) if is_main else None
    try:
        with contextlib.suppress(_Interrupted):
            yield abandon
    finally:
        if before is not None:
            signal.signal(_SIGNAL, before)
