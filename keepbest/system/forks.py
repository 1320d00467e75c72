"""Asking a process that has done its imports for a fork of itself, in place of starting a new one.

The server does nothing but fork, so no fork sees what another has done. Each fork has a parent of its own, which tells
the asker the fork's id and then how it ended. This module is imported where every millisecond shows.
"""

import contextlib
import json
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

_PATIENCE_SECONDS = 120  # For a server that is still importing.


class Fork:
    """The asker's side, with the parts of `Popen` that keepbest uses."""

    def __init__(self, pid: int, connection: socket.socket) -> None:
        self.pid, self._connection = pid, connection
        self.returncode: int | None = None
        self.stdin: Any = None
        self.stdout: Any = None

    def wait(self, timeout: float | None = None) -> int | None:
        if self.returncode is None:
            self._connection.settimeout(timeout)
            with contextlib.suppress(TimeoutError, BlockingIOError):
                status = _hear_number(self._connection)
                self.returncode = -signal.SIGKILL if status is None else status
                self._connection.close()
        return self.returncode

    def poll(self) -> int | None:
        return self.wait(0)

    def terminate(self) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)


def ask(path: str, variables: Mapping[str, str], streams: Sequence[int], about: Any) -> Fork | None:
    """A fork in this folder, with these variables and standard streams. None if there is no server, or it declines."""
    connection = socket.socket(socket.AF_UNIX)
    with contextlib.suppress(OSError), _shortened(path) as address:
        connection.settimeout(_PATIENCE_SECONDS)
        connection.connect(address)
        socket.send_fds(connection, [b"."], streams)
        connection.sendall(json.dumps([os.getcwd(), dict(variables), about]).encode())
        connection.shutdown(socket.SHUT_WR)
        if pid := _hear_number(connection):
            return Fork(pid, connection)
    connection.close()
    return None


def listen(path: str) -> socket.socket:
    """The folder must be closed to other accounts, since whoever connects can run code as this one."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    listener = socket.socket(socket.AF_UNIX)
    with _shortened(path) as address:
        listener.bind(address)
    listener.listen()
    return listener


def serve(listener: socket.socket, admits: Callable[[dict[str, str], Any], bool], *, new_session: bool) -> Any:
    """Returns only in a fork, with what its asker said `about` it."""
    while True:
        connection, streams = listener.accept()[0], list[int]()
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:  # The parents of forks that have ended.
                pass
        with connection:
            try:
                connection.settimeout(_PATIENCE_SECONDS)
                streams = socket.recv_fds(connection, 1, 3)[1]
                with connection.makefile("rb") as file:
                    folder, variables, about = json.load(file)
            except (OSError, ValueError):  # The asker was killed.
                folder = None
            for stream in streams:
                os.set_inheritable(stream, False)
            if folder and admits(variables, about) and _is_the_child():
                listener.close()
                _become(connection, streams, folder, new_session)
                os.environ.clear()
                os.environ.update(variables)
                return about
            for stream in streams:
                os.close(stream)


def _become(connection: socket.socket, streams: Sequence[int], folder: str, new_session: bool) -> None:
    """Returns in the fork. Its parent ends here."""
    if new_session:  # The fork may outlive the server, and its asker must still hear of its end.
        os.setsid()
    if pid := os.fork():
        try:
            for stream in streams:
                os.close(stream)
            connection.sendall(_number(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
        finally:
            os._exit(0)
    os.setsid() if new_session else os.setpgid(0, 0)
    os.chdir(folder)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    connection.sendall(_number(os.getpid()))


def _is_the_child() -> bool:
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    return os.fork() == 0


def _number(value: int) -> bytes:
    return value.to_bytes(4, signed=True)


def _hear_number(connection: socket.socket) -> int | None:
    """None if the other side has gone."""
    data = connection.recv(4)
    return int.from_bytes(data, signed=True) if data else None


@contextlib.contextmanager
def _shortened(path: str) -> Iterator[str]:
    """A socket's address may have only about 100 bytes, and a home folder's path may be longer."""
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)
