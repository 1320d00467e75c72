"""Giving freed memory back to the system."""

import ctypes
import sys


def give_back() -> None:
    """glibc keeps what a batch has freed, and cannot use it again once small results that live on lie within it."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
