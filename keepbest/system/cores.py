"""How many cores this process may use, and keeping helper processes and threads out of training's way."""

import contextlib
import math
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

_GROUP = Path("/proc/self/autogroup")


def present() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1


def allowed(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """A container sees every core of its machine, and is throttled once it has used its quota of their time."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # Versions 2 and 1 of cgroups.
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in names).split())
            if quota > 0:
                return min(present(), math.ceil(quota / period))
    return present()


def stand_back(is_idle: bool) -> None:
    """For a process with a session of its own. Linux weighs sessions against each other, whatever `nice` says.

    Unlike `nice`, this can be undone, for when somebody is waiting.
    """
    with contextlib.suppress(OSError):
        for _ in range(5):
            with contextlib.suppress(BlockingIOError):  # It takes ten changes a second, from all processes together.
                _GROUP.write_text("19" if is_idle else "0")
                return
            time.sleep(0.1)


@contextlib.contextmanager
def patient_threads(wanted: bool) -> Iterator[None]:
    """Threads that are started meanwhile get their usual share of the CPU, but interrupt nobody when they wake."""
    with contextlib.ExitStack() as stack:
        if wanted and sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with contextlib.suppress(OSError):  # Some sandboxes refuse, and it only costs speed.
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
