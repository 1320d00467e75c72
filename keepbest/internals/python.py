"""What keepbest needs of the interpreter and its debuggers that has no public name."""

import ctypes
import random
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

# The first is the base of pdb and ipdb, and the second that of the debuggers of VS Code and PyCharm.
_DEBUGGERS = {"bdb", "_pydevd_bundle"}


def frame_of(thread: int) -> FrameType:
    """Where a running thread is now."""
    return sys._current_frames()[thread]


def is_a_debuggers(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in _DEBUGGERS


def reader_of_random() -> Callable[[], object]:
    """What it gives changes whenever the state of `random` does. `getstate` would make 625 objects each time."""
    generator: Any = random.random.__self__  # type: ignore[attr-defined]
    start, end = object.__basicsize__, random.Random.__base__.__basicsize__  # type: ignore[union-attr]
    memory = (ctypes.c_char * (end - start)).from_address(id(generator) + start)
    return lambda: (memory.raw, generator.gauss_next)
