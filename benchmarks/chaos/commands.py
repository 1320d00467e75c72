"""A `keepbest` command as a process that can be watched, frozen and killed."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from benchmarks.chaos import forked
from benchmarks.chaos.verdicts import require
from tests.support.commands import BIN
from tests.support.views import family

_PATIENCE = 300.0

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload([forked.__name__])


def start_fork_server() -> None:
    (process := _forks.Process()).start()
    process.join()


def wait_for(condition: Callable[[], object], what: str, seconds: float = _PATIENCE) -> None:
    began = time.monotonic()
    while not condition():
        waited = time.monotonic() - began
        require(waited < seconds, f"gave up waiting for {what} after {seconds:.0f} s")
        time.sleep(min(0.004 + waited / 200, 0.05))


class Command:
    """An inline one is forked, which costs milliseconds. Any other is a new process, as from a shell."""

    def __init__(
        self,
        arguments: Sequence[str],
        environment: Mapping[str, str],
        log: Path,
        *,
        is_forked: bool,
        fault: tuple[int, str] | None = None,
    ) -> None:
        self._log, self._pulse = log, log.with_suffix(".pulse")
        self._pulse.touch()
        environment = {**environment, "KEEPBEST_CHAOS_PULSE": str(self._pulse)}
        self.status: Callable[[], int | None]
        if is_forked:
            child = _forks.Process(target=forked.run, args=(arguments, environment, log, fault))
            child.start()
            self.pid, self.status, self._kill = child.pid, lambda: child.exitcode, child.kill
        else:
            with log.open("w") as file:
                process = subprocess.Popen(
                    [BIN / "keepbest", *arguments],
                    env=os.environ | environment,
                    cwd=log.parent,
                    stdout=file,
                    stderr=file,
                )
            self.pid, self.status, self._kill = process.pid, process.poll, process.kill
        self.began = time.monotonic()

    @property
    def has_ended(self) -> bool:
        return self.status() is not None

    @property
    def output(self) -> str:
        return self._log.read_text() if self._log.exists() else ""

    def family(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            return [] if self.has_ended else list(family(self.pid))
        return []

    def steps(self, rank: int | str = 0) -> list[int]:
        """For each step that this rank has begun, the id of its process. Likewise for "scoring" and a split's name."""
        lines = (line.split() for line in self._pulse.read_text().split("\n")[:-1])
        return [int(pid) for whose, pid in lines if whose == str(rank)]

    def wait_for_steps(self, count: int, rank: int | str = 0) -> None:
        """That many more, or its end."""
        wanted = len(self.steps(rank)) + count
        wait_for(lambda: self.has_ended or len(self.steps(rank)) >= wanted, f"steps in {self._log}")

    def scorers(self) -> list[int]:
        """The processes that have scored and never trained."""
        return [pid for pid in dict.fromkeys(self.steps("scoring")) if pid not in {*self.steps(0), *self.steps(1)}]

    def wait(self) -> int | None:
        wait_for(lambda: self.has_ended, f"the end of {self._log}")
        return self.status()

    def expect(self, *statuses: int) -> None:
        require(self.wait() in statuses, self.complaint(f"ended with status {self.status()}"))

    def complaint(self, what: str) -> str:
        return f"a command {what}; see {self._log}\n{self.output[-2000:]}"

    def kill(self) -> bool:
        """False if it had ended well before the signal came."""
        self._kill()
        self.expect(0, -signal.SIGKILL)
        return self.status() != 0

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """With all its workers."""
        _send(processes := self.family(), signal.SIGSTOP)
        try:
            yield
        finally:
            _send(processes, signal.SIGCONT)


def _send(processes: Sequence[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
