"""A folder as a store that fails, or lets something else happen, at one of its operations."""

import contextlib
import errno
import itertools
import threading
from unittest import mock

from keepbest.store.backends.local import LocalBackend

OPERATIONS = ("read", "read_into", "names", "files", "write", "replace", "create", "delete", "link", "remove_if_empty")


class Killed(BaseException):
    """The process ends here."""


@contextlib.contextmanager
def at_operation(number, how):
    """`how` is "kill", "outage", "lose the answer", or a function to call first. What is yielded is true after it."""
    counter, happened = itertools.count(), []

    def failing(original):
        def operation(self, *arguments):
            if threading.current_thread().name in ("keepbest-heartbeat", "keepbest-watch"):
                return original(self, *arguments)
            if callable(how) and happened:
                return original(self, *arguments)
            is_due = next(counter) == number
            happened.extend([True] * is_due)
            if is_due and callable(how):
                how()
            elif is_due and how == "lose the answer":
                with contextlib.suppress(OSError):
                    original(self, *arguments)
                raise OSError(errno.EIO, "Input/output error")
            elif happened and how != "lose the answer":
                raise Killed if how == "kill" else OSError(errno.EIO, "Input/output error")
            return original(self, *arguments)

        return operation

    with contextlib.ExitStack() as stack:
        for name in OPERATIONS:
            stack.enter_context(mock.patch.object(LocalBackend, name, failing(getattr(LocalBackend, name))))
        yield happened
