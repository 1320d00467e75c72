"""A thread that does one piece of work after another, for a caller who may be interrupted anywhere.

A future that Ctrl-C makes its caller lose is never waited for, and an interrupt inside `threading`'s conditions can
leave them locked. Here the caller keeps no record and holds no lock: each of its steps is one call of a `SimpleQueue`.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue

Work = Callable[[], object]


class Background:
    def __init__(self, name: str) -> None:
        self._queue: SimpleQueue[Work | None] = SimpleQueue()
        weakref.finalize(self, self._queue.put, None).atexit = False
        self._thread = threading.Thread(target=_serve, args=(self._queue,), name=name, daemon=True)
        self._thread.start()

    def submit(self, *steps: Work) -> None:
        """All of them or, if this is interrupted, none. They must not raise."""
        self._queue.put(lambda: [step() for step in steps])

    def drain(self) -> None:
        """Wait for all that has been submitted."""
        if self._thread.is_alive() and not sys.is_finalizing():  # By then the thread no longer runs.
            done: SimpleQueue[None] = SimpleQueue()
            self._queue.put(lambda: done.put(None))
            done.get()

    def close(self) -> None:
        """Wait for all that has been submitted, and end the thread."""
        self._queue.put(None)
        if not sys.is_finalizing():
            self._thread.join()


def _serve(queue: SimpleQueue[Work | None]) -> None:
    while (work := queue.get()) is not None:
        work()
        del work  # It may hold the last reference to its owner, and to much memory.
