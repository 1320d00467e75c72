"""The caller's side of the further workers: starting them, hearing them, and ending them."""

import contextlib
import ctypes
import functools
import os
import pickle
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Iterable, Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import torch

from keepbest.errors import KeepbestError, WorkerLostError
from keepbest.executors.inline import worker
from keepbest.executors.inline.rank import RankSetup
from keepbest.internals.torch import native_library
from keepbest.recipe.importing import UsersCode
from keepbest.system import devices, logs, startup
from keepbest.system.processes import lives

_OPENMP_HARD_PAUSE = 2


class Surroundings(NamedTuple):
    """What a new process starts with."""

    variables: Mapping[str, str]
    folder: str

    @classmethod
    def now(cls) -> "Surroundings":
        return cls(dict(os.environ), os.getcwd())


class Processes:
    """A forked worker starts at once. Where forking is unsafe, or they are given `fresh` surroundings, each imports
    torch anew."""

    def __init__(self, plan: RankSetup, code: UsersCode, ranks: Iterable[int], fresh: Surroundings | None) -> None:
        self.results: dict[int, Any] = {}
        self.failures: list[KeepbestError] = []
        self._plan, self._code, self._ranks, self._fresh = plan, code, list(ranks), fresh
        self._pids: list[int] = []
        self._are_gone = False
        self._spawned: list[subprocess.Popen[bytes]] = []
        self._connections: dict[Connection, int] = {}
        self._ready, self._changed = 0, threading.Condition()
        self._listener = threading.Thread(target=self._listen, name="keepbest-workers", daemon=True)

    def start(self) -> None:
        forks = bool(self._ranks) and not self._fresh and _can_fork()
        if forks and self._plan.resources.size > 1:
            import torch._dynamo  # noqa: F401  Every optimizer imports it, so once will do for all.
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        for rank in self._ranks:
            mine, theirs = Pipe()
            self._connections[mine] = rank
            with theirs:
                self._pids.append(self._fork(rank, theirs) if forks else self._spawn(rank, mine, theirs))
        self._listener.start()
        self._wait_until(lambda: self._ready == len(self._ranks))

    def wait(self, timeout: float | None = None) -> bool:
        """Until all have their result, or one has failed. False if the time runs out first."""
        return self._wait_until(lambda: self.results.keys() >= set(self._ranks), timeout)

    def pause(self) -> None:
        for connection in self._connections:
            with contextlib.suppress(OSError):  # One that has died is noticed by the listener.
                connection.send_bytes(b"pause")

    def fail(self, error: KeepbestError) -> None:
        """Any thread may."""
        self._hear(0, "error", (error, None))

    def kill(self) -> None:
        """Any thread may. Once the workers have been waited for, their ids may be others'."""
        for pid in () if self._are_gone else self._pids:
            for kill in (os.killpg, os.kill):  # It may not yet lead its group.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    kill(pid, signal.SIGKILL)

    def end(self) -> None:
        self.kill()
        self._are_gone = True
        for process in self._spawned:
            process.wait()
        for pid in self._pids if not self._spawned else ():
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)
        if self._listener.is_alive():
            self._listener.join()
        for connection in self._connections:
            connection.close()

    def _wait_until(self, done: Any, timeout: float | None = None) -> bool:
        with self._changed:
            return bool(self._changed.wait_for(lambda: self.failures or done(), timeout))

    def _fork(self, rank: int, theirs: Connection) -> int:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Of our own heartbeat's thread.
            if pid := os.fork():
                return pid
        for connection in self._connections:
            connection.close()
        worker.main(rank, theirs, (self._plan, self._code))

    def _spawn(self, rank: int, mine: Connection, theirs: Connection) -> int:
        variables, folder = self._fresh or Surroundings.now()
        with _not_while_forking():
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", startup.__name__, worker.__name__, str(rank), str(theirs.fileno())],
                env={**startup.SAME_HASHES, **variables, "PYTHONPATH": os.pathsep.join(self._code.host_path())},
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=None if sys.stdout is sys.__stdout__ else 2,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._spawned.append(process)
        theirs.close()
        with contextlib.suppress(OSError):  # One that has died already is noticed by the listener.
            mine.send_bytes(pickle.dumps(self._plan))
        return process.pid

    def _listen(self) -> None:
        waiting = dict(self._connections)
        while waiting:
            ready: Any = wait(list(waiting), timeout=0.5)
            # Its loader processes hold the socket open, so a worker's death may show only in its id.
            for connection in ready or [c for c, rank in waiting.items() if self._has_ended(rank)]:
                try:
                    kind, value = pickle.loads(connection.recv_bytes()) if ready else ("died", None)
                except (EOFError, OSError):
                    kind, value = "died", None
                self._hear(waiting.pop(connection) if kind in ("result", "error", "died") else -1, kind, value)

    def _has_ended(self, rank: int) -> bool:
        return not lives(self._pids[self._ranks.index(rank)])

    def _hear(self, rank: int, kind: str, value: Any) -> None:
        if kind == "log":
            logs.log.log(value[0], "%s", value[1])
        elif kind == "progress":
            logs.progress(value)
        elif kind == "error" and value[1]:
            with contextlib.suppress(Exception):  # The user's own kind of exception may not survive the journey.
                value[0].__cause__ = pickle.loads(value[1])
        with self._changed:
            self._ready += kind == "ready"
            if kind == "result":
                self.results[rank] = value
            elif kind in ("error", "died"):
                self.failures.append(value[0] if value else WorkerLostError(f"Worker {rank} died."))
            self._changed.notify_all()
        if kind == "died":  # So that the others are not left waiting on sockets which its loaders hold.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pids[self._ranks.index(rank)], signal.SIGKILL)


@functools.cache
def _not_while_forking() -> threading.Lock:
    """`Popen` waits for a pipe to close, which a loader that another thread has just forked would hold open."""
    lock = threading.Lock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


def _can_fork() -> bool:
    """CUDA and a process group do not survive a fork. Nor do OpenMP's threads, which can be asked to end first."""
    if sys.platform != "linux" or devices.count() or torch.distributed.is_initialized():
        return False
    pause = getattr(ctypes.CDLL(native_library()), "omp_pause_resource_all", None)
    return pause is not None and pause(_OPENMP_HARD_PAUSE) == 0
