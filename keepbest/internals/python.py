"""What keepbest needs of the interpreter and its debuggers that has no public name."""

import sys
from types import FrameType

# The first is the base of pdb and ipdb, and the second that of the debuggers of VS Code and PyCharm.
_DEBUGGERS = {"bdb", "_pydevd_bundle"}


def frame_of(thread: int) -> FrameType:
    """Where a running thread is now."""
    return sys._current_frames()[thread]


def is_a_debuggers(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in _DEBUGGERS
