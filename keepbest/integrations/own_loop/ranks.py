"""The ranks of somebody else's training loop, which may or may not all call keepbest. Every wait is bounded."""

import logging
import os
import sys
import time
from collections.abc import Mapping
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import nn

from keepbest.distributed.shards import is_sharded
from keepbest.errors import InputError
from keepbest.store.location import Location
from keepbest.store.runs import read_run
from keepbest.system.home import seconds_setting

log = logging.getLogger(__name__)

_SECONDS_FOR_TASK_0 = 30


def rank() -> int:
    """Launchers set the environment before a framework starts the process group."""
    if dist.is_initialized():
        return dist.get_rank()
    if _slurm_gives_ranks():
        return int(os.environ["SLURM_PROCID"])
    return int(os.environ.get("RANK") or 0) or int(os.environ.get("LOCAL_RANK") or 0) + int(
        os.environ.get("NODE_RANK") or 0
    )


def count() -> int:
    if dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ.get("WORLD_SIZE") or (_slurm_gives_ranks() and os.environ.get("SLURM_NTASKS")) or 1)


def writes(folder: Location) -> bool:
    """Whether this process is to claim the run. The tasks of one `srun` may share a run, or each have their own."""
    if rank() or dist.is_initialized() or not _is_slurm_task() or os.environ["SLURM_PROCID"] == "0":
        return rank() == 0
    log.info("Waiting to see whether Slurm's task 0 writes to %s.", folder)
    began, deadline = psutil.Process().create_time(), time.monotonic() + min(_patience(), _SECONDS_FOR_TASK_0)
    while time.monotonic() < deadline:
        if (run := read_run(folder)) and (run.status == "running" or (run.state.ended or 0) > began):
            return False
        time.sleep(0.2)
    return True


def _is_slurm_task() -> bool:
    """Unless a launcher within the task, such as torchrun, has given ranks of its own."""
    return "SLURM_PROCID" in os.environ and not {"RANK", "LOCAL_RANK"} & set(os.environ)


def _slurm_gives_ranks() -> bool:
    """Lightning makes one process group of the tasks, and so does a script that has named a place to meet."""
    meets = "MASTER_ADDR" in os.environ or bool({"lightning", "pytorch_lightning"} & set(sys.modules))
    return meets and _is_slurm_task()


def device_of(items: Mapping[str, Any]) -> torch.device:
    weights = (weight for item in items.values() if isinstance(item, nn.Module) for weight in item.parameters())
    return next((weight.device for weight in weights), torch.device("cpu"))


def need_each_other(items: Mapping[str, Any]) -> bool:
    modules = [item for item in items.values() if isinstance(item, nn.Module)]
    if any(type(inner).__name__ == "FullyShardedDataParallel" for module in modules for inner in module.modules()):
        raise InputError(
            "keepbest saves models that are sharded with fully_shard (FSDP2), not FullyShardedDataParallel."
        )
    parameters = [parameter for module in modules for parameter in module.parameters()]
    parameters += [p for item in items.values() for group in getattr(item, "param_groups", ()) for p in group["params"]]
    return count() > 1 and any(map(is_sharded, parameters))


def meet(key: str, action: str) -> None:
    """Wait for all ranks to show up. A collective would hang if one never does."""
    world: Any = dist.group.WORLD
    store, patience = world.get_group_store(), _patience()
    round_number = (store.add(f"keepbest/{key}", 1) - 1) // count()
    deadline = time.monotonic() + patience
    while (arrived := store.add(f"keepbest/{key}", 0) - round_number * count()) < count():
        if time.monotonic() > deadline:
            raise InputError(
                f"The model is sharded, so every rank must call {action}; only {arrived} of {count()} did within "
                f"{patience:g} seconds. Move the call out of any `if rank == 0`."
            )
        time.sleep(0.02)


def confirm_saved(folder: Location, step: int, opened: float) -> None:
    """On a rank other than 0, whose `save` wrote nothing: it must not believe in a save that nobody made."""
    deadline = time.monotonic() + _patience()
    while (run := read_run(folder)) is None or not run.state.checkpoints or run.state.step < step:
        if (run and (run.state.ended or 0) > opened) or time.monotonic() > deadline:
            raise InputError(
                f"Rank {rank()} saved step {step}, but rank 0, which does the writing, did not. "
                "Call save on rank 0 or on all."
            )
        time.sleep(0.2)


def _patience() -> float:
    return seconds_setting("KEEPBEST_RANK_WAIT_SECONDS", 300)
