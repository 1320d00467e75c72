"""A further worker of an inline job: a process that reports over a socket, and ends when that closes.

`python -m keepbest.executors.inline.worker RANK DESCRIPTOR` is one that was not forked.
"""

import contextlib
import logging
import os
import pickle
import signal
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from keepbest.executors.inline.rank import RankSetup, joined
from keepbest.executors.work import classify, do
from keepbest.recipe.importing import UsersCode
from keepbest.system import logs

# Destroying an NCCL group waits for the other ranks, so a group ends only with its processes, and all of them together.
_never_left = contextlib.ExitStack()


class _Line(logging.Handler):
    """Plain pickle: torch's own would share memory with a process that is about to end."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(logging.INFO)
        self._connection = connection

    def send(self, kind: str, value: Any = None) -> None:
        data = pickle.dumps((kind, value))
        self.acquire()
        try:
            self._connection.send_bytes(data)
        finally:
            self.release()

    def emit(self, record: logging.LogRecord) -> None:
        self.send("log", (record.levelno, record.getMessage()))


def main(rank: int, connection: Connection, inherited: tuple[RankSetup, UsersCode] | None = None) -> NoReturn:
    try:
        _leave_the_terminal()
        plan = inherited[0] if inherited else pickle.loads(connection.recv_bytes())
        pause = threading.Event()
        parent = threading.Thread(target=_obey_parent, args=(connection, pause), daemon=True)
        parent.start()
        if _serve(rank, _Line(connection), plan, inherited[1] if inherited else UsersCode(plan.bundle), pause):
            parent.join()  # Another rank may still be at work, and must not see this one vanish.
    finally:
        os._exit(1)  # Without the exit handlers, which a forked process has from its parent.


def _serve(rank: int, line: _Line, plan: RankSetup, code: UsersCode, pause: threading.Event) -> bool:
    logs.log.handlers, logs.log.propagate = [line], False
    logs.log.setLevel(logging.INFO)
    line.send("ready")
    means = {
        "progress": lambda **fields: line.send("progress", fields),
        "abandon": lambda error, _: line.send("error", (error, None)),
    }
    try:
        context = _never_left.enter_context(joined(plan, rank, pause=pause, **means))
        kind, value = "result", do(plan.work, code, context, plan.resources)
    except BaseException as error:
        failure, cause = classify(error, rank), None
        with contextlib.suppress(Exception):
            cause = pickle.dumps(failure.__cause__)
        kind, value = "error", (failure, cause)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    line.send(kind, value)
    return kind == "result"


def _leave_the_terminal() -> None:
    """Ctrl-C and the debugger are the caller's."""
    with contextlib.suppress(PermissionError):
        os.setsid()
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    sys.settrace(None)
    sys.setprofile(None)
    sys.breakpointhook = lambda *arguments, **options: None


def _obey_parent(connection: Connection, pause: threading.Event) -> None:
    with contextlib.suppress(EOFError, OSError):
        while connection.recv_bytes():
            pause.set()
    os.killpg(os.getpid(), signal.SIGKILL)  # This process leads a group of its own, with its loader processes.


if __name__ == "__main__":
    main(int(sys.argv[1]), Connection(int(sys.argv[2])))
