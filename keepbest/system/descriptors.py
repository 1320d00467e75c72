"""Open files and connections, which a forked process would otherwise share with its parent and its siblings.

Only Linux lists them in /proc and can open them again there. Elsewhere none is found.
"""

import contextlib
import fcntl
import os
import socket
import stat
from collections.abc import Callable, Mapping

_LISTED = "/proc/self/fd"


def reading_positions() -> dict[int, int]:
    """By descriptor, for the files that are open only for reading."""
    positions = {}
    for descriptor in _open(stat.S_ISREG):
        with contextlib.suppress(OSError):
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                positions[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return positions


def read_apart(positions: Mapping[int, int]) -> None:
    """After a fork, given the positions from before it. From now on, no other process moves them."""
    for descriptor in positions.keys() & reading_positions().keys():
        with contextlib.suppress(OSError), open(f"{_LISTED}/{descriptor}", "rb", buffering=0) as again:
            again.seek(positions[descriptor])
            _replace(descriptor, again.fileno())


def drop_connections() -> None:
    """After a fork. Each inherited TCP connection seems closed by its server, so a client's pool makes a new one."""
    usual = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)  # Or looking at a socket would make it non-blocking, for the parent too.
    for descriptor in _open(stat.S_ISSOCK):
        with socket.socket(fileno=os.dup(descriptor)) as found:
            is_tcp = found.family in (socket.AF_INET, socket.AF_INET6) and found.type == socket.SOCK_STREAM
        if is_tcp:
            near, far = socket.socketpair()
            with near, far:
                _replace(descriptor, near.fileno())
    socket.setdefaulttimeout(usual)


def _replace(descriptor: int, other: int) -> None:
    os.dup2(other, descriptor, os.get_inheritable(descriptor))


def _open(is_wanted: Callable[[int], bool]) -> list[int]:
    found = []
    for descriptor in map(int, os.listdir(_LISTED) if os.path.isdir(_LISTED) else ()):
        with contextlib.suppress(OSError):  # Such as the listing's own, which is closed by now.
            found += [descriptor] * is_wanted(os.fstat(descriptor).st_mode)
    return found
