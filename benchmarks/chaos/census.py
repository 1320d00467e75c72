"""The check that a job leaves no process."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterable, Iterator

import psutil

from benchmarks.chaos.commands import wait_for
from benchmarks.chaos.verdicts import BrokenPromiseError
from tests.support.views import family, living

_PR_SET_CHILD_SUBREAPER = 36


def cpu_seconds() -> float:
    """Of this process and all that it has started, with those that have ended."""
    total = 0.0
    for process in family(os.getpid()):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


class Census:
    """Make it once the servers are up. Every later descendant of this process is a job's.

    On Linux, orphans become children of this process. Elsewhere only those that were `noted` can be found.
    """

    def __init__(self) -> None:
        arguments = map(ctypes.c_ulong, (1, 0, 0, 0))
        if sys.platform == "linux" and ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *arguments):
            raise OSError("Cannot adopt orphaned processes.")
        self._servers = set(psutil.Process().children(recursive=True))
        self._noted: set[psutil.Process] = set()

    @contextlib.contextmanager
    def allowing(self, servers: Iterable[psutil.Process]) -> Iterator[None]:
        before, self._servers = self._servers, self._servers.union(servers)
        try:
            yield
        finally:
            self._servers = before

    def note(self, processes: Iterable[psutil.Process]) -> None:
        self._noted.update(processes)

    def check(self, seconds: float) -> None:
        """After every command has been waited for."""
        try:
            wait_for(lambda: not self._strays(), "processes to end", seconds)
        except BrokenPromiseError:
            left = [process.as_dict(["pid", "cmdline"]) for process in self._strays()]
            raise BrokenPromiseError(f"processes are left {seconds:.0f} s after their job: {left}") from None
        self._noted.clear()
        for orphan in set(psutil.Process().children()) - self._servers:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(orphan.pid, os.WNOHANG)

    def end_strays(self) -> None:
        for process in self._strays():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def _strays(self) -> list[psutil.Process]:
        return list(living(self._noted.union(psutil.Process().children(recursive=True)) - self._servers))
