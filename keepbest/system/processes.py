"""Child processes that never outlive their parent, and leave none of their own behind.

A child leads a session of its own, so that Ctrl-C reaches only the parent, which decides what to do.
A small guard process holds a pipe from the parent. When the child ends, or the pipe closes because the
parent was killed, the guard ends what is left of that session, by process id, and nothing else.
"""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

import psutil

from keepbest.system.forks import Fork


class Child:
    def __init__(self, command: Sequence[str] | Fork, *, grace: float, scratch: str = "", **options: Any) -> None:
        """`grace` is how long the child gets between SIGTERM and SIGKILL. `scratch` is removed at its end.

        A fork is running already, in a session of its own, and has no use for `Popen`'s options.
        """
        self.process = (
            command if isinstance(command, Fork) else subprocess.Popen(command, start_new_session=True, **options)
        )
        self._grace, self._scratch = grace, scratch
        self._guard = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(self.process.pid), str(grace), scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def ask_to_stop(self) -> None:
        self.process.terminate()

    def stop(self) -> None:
        """Ask, wait out the grace period if need be, and clear up."""
        try:
            self.ask_to_stop()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(self._grace)
        finally:
            self.kill()

    def kill(self) -> None:
        if self._guard.returncode is not None:  # Done before; by now the session's number may be another's.
            return
        _clear_up(self.process.pid, self._scratch)
        self.process.wait()
        self._guard.kill()
        self._guard.communicate()


def session_members(session: int) -> list[int]:
    members = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if os.getsid(pid) == session and lives(pid):
                members.append(pid)
    return members


def lives(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _clear_up(session: int, scratch: str) -> None:
    deadline = time.monotonic() + 10
    while (members := session_members(session)) and time.monotonic() < deadline:
        for pid in members:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)


def _guard(leader: int, grace: float, scratch: str) -> None:
    deadline = float("inf")
    while lives(leader) and time.monotonic() < deadline:
        if deadline < float("inf"):
            time.sleep(0.1)
        elif select.select([sys.stdin], [], [], 0.25)[0]:
            deadline = time.monotonic() + grace
            with contextlib.suppress(OSError):
                os.kill(leader, signal.SIGTERM)
    _clear_up(leader, scratch)


if __name__ == "__main__":
    _guard(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3])
