"""`timeouts.stop_seconds` for work in the calling process: the caller's side of the watchdog."""

import contextlib
import functools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from keepbest.errors import StoppedError
from keepbest.executors.inline import watchdog
from keepbest.system.stopping import Stops

_wakeups: list[IO[bytes]] = []  # The pipe to the watchdog, while there is one.


@contextlib.contextmanager
def stop_deadline(
    stops: Stops, seconds: float, end_workers: Callable[[], None], path: Sequence[str], **orders: Any
) -> Iterator[None]:
    """That long after a stop, the other workers are ended and this one is interrupted.

    Python writes each signal's number to its wake-up pipe at once, even where the handler has to wait for native code.
    """
    if not stops.is_listening:
        yield
        return
    orders |= {"job": os.getpid(), "seconds": seconds, "fatal": sorted(stops.fatal)}
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", watchdog.__name__, json.dumps(orders)],
        env=dict(os.environ) | {"PYTHONPATH": os.pathsep.join(path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        start_new_session=True,
    )
    assert process.stdin is not None and process.stdout is not None
    pipe, answers, is_overdue = process.stdin, process.stdout, False
    callers_own = set(multiprocessing.active_children())

    def obey() -> None:
        nonlocal is_overdue
        first = 0
        while byte := answers.read(1):
            if byte[0] == watchdog.EXIT:
                os._exit(1)
            elif byte[0] == watchdog.OVERDUE:
                is_overdue = True
                stops.interrupt(first)
                end_workers()  # This one may be waiting for them, in native code.
                for loader in set(multiprocessing.active_children()) - callers_own:
                    loader.terminate()
            else:
                first = first or (byte[0] if byte[0] in watchdog.STOPS else 0)
                with contextlib.suppress(OSError):  # An event loop of the caller's hears of its signals that way.
                    os.write(before, byte)

    os.set_blocking(pipe.fileno(), False)
    before = signal.set_wakeup_fd(pipe.fileno(), warn_on_full_buffer=False)
    _install_fork_hook()
    _wakeups.append(pipe)
    thread = threading.Thread(target=obey, name="keepbest-deadline", daemon=True)
    try:
        try:
            thread.start()
            if stops.since is not None:  # It came before there was a pipe.
                pipe.write(bytes([signal.SIGINT if stops.by_keyboard else signal.SIGTERM]))
            yield
        finally:
            _wakeups.clear()
            signal.set_wakeup_fd(before)
            process.kill()
            process.wait()
            pipe.close()
            if thread.ident:
                thread.join()
            answers.close()
    except BaseException:
        if is_overdue:  # Whatever the interruption has turned into on its way.
            raise StoppedError(watchdog.lateness(seconds)) from None
        raise


def _disown() -> None:
    """A signal to a forked process, as when a pool is ended, is no stop of the job."""
    while _wakeups:
        signal.set_wakeup_fd(-1)
        _wakeups.pop().close()


@functools.cache
def _install_fork_hook() -> None:
    """Python cannot remove a fork hook, so the first job installs one, which does nothing between jobs."""
    os.register_at_fork(after_in_child=_disown)
