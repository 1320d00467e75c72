"""Saying which examples an error came from. Nothing here runs until something has been raised."""

import re
from collections.abc import Sequence
from typing import Any

from keepbest.errors import listing

_MARK = "It was raised "
_MOST_NAMED = 128
_BELOW_THE_ERROR = re.compile(rf'(?s)\A(.*\n  File "[^\n]*\n(?:  [^\n]*\n)*)(.*)\n({_MARK}[^\n]*)\Z')


def blame(error: Exception, where: str) -> None:
    """Note the place on an error, which the caller then raises on. A note survives the trip from a loader process.

    A `StopIteration` is raised from here as another error, since any loop above would take it for the data's end.
    """
    if isinstance(error, StopIteration):
        failure = RuntimeError("StopIteration was raised, as next() does on something empty.")
        failure.add_note(f"{_MARK}{where}.")
        raise failure.with_traceback(error.__traceback__) from None
    error.add_note(f"{_MARK}{where}.")


def examples_of(split: str, ids: Sequence[Any]) -> str:
    """In the order of their batch."""
    is_stretch = len(ids) > 1 and isinstance(ids, range) and ids.step == 1
    named = f"{ids[0]} to {ids[-1]}" if is_stretch else listing(ids, _MOST_NAMED)
    return f"example{'s' * (len(ids) > 1)} {named}" + (f' of "{split}"' if split else "")


def with_the_error_last(traceback: str) -> str:
    """Lists of runs show only a failure's last line, so the place moves up to the end of the frames."""
    return _BELOW_THE_ERROR.sub(r"\1  \3\n\2", traceback)
