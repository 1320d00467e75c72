"""This machine's GPUs. Each embedded Ray believes that it has them all, so runs divide them by file locks."""

import contextlib
import logging
import math
import os
import time
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from keepbest.config.schema import Resources
from keepbest.errors import KeepbestError

log = logging.getLogger(__name__)

# Shared by all users and home folders of the machine.
LOCKS = Path("/tmp/keepbest-gpu-locks")
_held: dict[str, FileLock] = {}  # Until released, or until this process ends, however it ends.


def visible() -> list[str]:
    """The GPUs that torch can use, named as CUDA_VISIBLE_DEVICES names them. Does not initialise CUDA."""
    count = torch.cuda.device_count()
    given = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
    return given[:count] or [str(index) for index in range(count)]


def needed(resources: Resources) -> int:
    return math.ceil(resources.workers / math.floor(1 / resources.gpus_per_worker + 1e-9))


def reserve(resources: Resources) -> int:
    """Take GPUs that no other keepbest job has, and hide the rest from Ray."""
    count = needed(resources)
    taken = take(visible(), count, resources.timeouts.startup_seconds)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(taken)
    return count


def release(names: list[str]) -> None:
    for name in names:
        _held.pop(name).release()


def take(names: list[str], count: int, patience: float, folder: Path = LOCKS) -> list[str]:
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
            if len(locks) == count:
                _held.update(locks)
                return list(locks)
        for lock in locks.values():  # All or none, or two jobs could wait for each other's.
            lock.release()
        shortage = f"{count} of this machine's {len(names)} GPUs; other keepbest jobs hold {len(names) - len(locks)}"
        if time.monotonic() >= deadline:
            raise KeepbestError(
                f"Waited {patience:g} seconds for {shortage}. Try later, or raise timeouts.startup_seconds."
            )
        if not told:
            log.info("Waiting up to %g seconds for %s.", patience, shortage)
        told = True
        time.sleep(0.5)
