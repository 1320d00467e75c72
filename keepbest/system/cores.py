"""How many cores this process may use."""

import contextlib
import math
import os
from pathlib import Path

import psutil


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
