"""This machine's GPUs. Each embedded Ray believes that it has them all, so runs divide them by file locks."""

import contextlib
import functools
import logging
import math
import os
import subprocess
import sys
import time
from collections.abc import Collection
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from keepbest.config.schema import Resources
from keepbest.errors import InputError, KeepbestError

log = logging.getLogger(__name__)

# Shared by all users and home folders of the machine.
LOCKS = Path("/tmp/keepbest-gpu-locks")
_held: dict[str, FileLock] = {}  # Until released, or until this process ends, however it ends.


# In a process of its own, since one that has started CUDA can neither fork loaders nor choose other GPUs.
_ASK_CUDA = """
import torch
torch.cuda.init()
print(*(torch.cuda.get_device_properties(index).uuid for index in range(torch._C._cuda_getDeviceCount())))
"""


def visible(*, must: bool = False) -> list[str]:
    """The GPUs that torch can use, in its order. Named by UUID, which is the same for every job on the machine."""
    if not (count := torch.cuda.device_count()):  # The driver's count, which may include GPUs that CUDA cannot start.
        return []
    given = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    uuids, trouble = _ask_cuda(given)
    if trouble:
        found = f"This machine has {count} GPU{'s' * (count > 1)}, but torch {torch.__version__} cannot start CUDA"
        if must:
            raise InputError(f"{found}: {trouble} Mend the driver, install a torch that suits it, or set device=cpu.")
        log.warning("%s, so the job runs on the CPU: %s", found, trouble)
    slices = [name.strip() for name in given.split(",") if name.strip().startswith("MIG-")]  # They share a UUID.
    return slices[: len(uuids)] or [f"GPU-{uuid}" for uuid in uuids]


@functools.cache
def _ask_cuda(_visible_devices: str) -> tuple[list[str], str]:
    answer = subprocess.run([sys.executable, "-P", "-c", _ASK_CUDA], capture_output=True, text=True, check=False)
    if answer.returncode:
        return [], (answer.stderr.strip().splitlines() or [f"It ended with status {answer.returncode}."])[-1][:400]
    return answer.stdout.splitlines()[-1].split(), ""


def trouble_here() -> str | None:
    """For a process that was given a GPU, and may start CUDA: why it cannot, and what to do."""
    if not torch.backends.cuda.is_built():
        return "Install a CUDA build of torch on the cluster's nodes"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"{str(error).splitlines()[0][:300]} Give the nodes a driver and a torch that suit each other"
    return None


def sharing(resources: Resources) -> int:
    """How many workers fit on one GPU."""
    return math.floor(1 / resources.gpus_per_worker + 1e-9)


def needed(resources: Resources) -> int:
    return 0 if resources.device == "cpu" else math.ceil(resources.size / sharing(resources))


def reserve(each: Resources, most: int, more: int = 0) -> int:
    """Take free GPUs for one to `most` such jobs, and `more`. The rest are hidden from Ray. Returns for how many."""
    jobs_on = {needed(each.sized(jobs * each.size)) + more: jobs for jobs in range(1, most + 1)}
    if not any(jobs_on):
        return most
    taken = _take_most(visible(), jobs_on, each.timeouts.startup_seconds, LOCKS)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(taken)
    return jobs_on[len(taken)]


def release(names: list[str]) -> None:
    for name in names:
        _held.pop(name).release()


def take(names: list[str], count: int, patience: float, folder: Path = LOCKS) -> list[str]:
    return _take_most(names, [count], patience, folder)


def _take_most(names: list[str], counts: Collection[int], patience: float, folder: Path) -> list[str]:
    """As many as the largest of `counts` that is free. Locking them is what counts them, so no job comes between."""
    with contextlib.suppress(FileExistsError):
        folder.mkdir()
        folder.chmod(0o777)
    deadline, told = time.monotonic() + patience, False
    while True:
        locks: dict[str, FileLock] = {}
        for name in names:
            with contextlib.suppress(Timeout):
                lock = FileLock(folder / f"{name.replace('/', '_')}.lock", mode=0o666)
                lock.acquire(blocking=False)
                locks[name] = lock
            if len(locks) == max(counts):
                break
        busy, usable = len(names) - len(locks), max((count for count in counts if count <= len(locks)), default=0)
        for name in list(locks)[usable:]:  # None is held while waiting, or two jobs could wait for each other's.
            locks.pop(name).release()
        if locks:
            _held.update(locks)
            return list(locks)
        shortage = f"{min(counts)} of this machine's {len(names)} GPUs; other keepbest jobs hold {busy}"
        if time.monotonic() >= deadline:
            raise KeepbestError(
                f"Waited {patience:g} seconds for {shortage}. Try later, or raise timeouts.startup_seconds."
            )
        if not told:
            log.info("Waiting up to %g seconds for %s.", patience, shortage)
        told = True
        time.sleep(0.5)
