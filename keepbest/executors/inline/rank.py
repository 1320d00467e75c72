"""One rank of an inline job, in the calling process or in one of its own."""

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from keepbest.config.schema import Resources
from keepbest.distributed.peers import Peers
from keepbest.executors.isolation import leave_process_groups
from keepbest.executors.work import backend_of, shares_a_core_with_gloo
from keepbest.jobs.executor import Work
from keepbest.recipe.context import WorkerContext
from keepbest.recipe.source import Bundle
from keepbest.system import devices
from keepbest.system.cores import patient_threads


@dataclass(frozen=True)
class RankSetup:
    """What all ranks are told."""

    work: Work[Any]
    bundle: Bundle
    resources: Resources  # Settled.
    meeting_file: str
    gpus: int  # How many the workers see, which are those of the job.


@contextlib.contextmanager
def joined(plan: RankSetup, rank: int, **means: Any) -> Iterator[WorkerContext]:
    """Even a single worker has a process group, as it has on Ray, so that a recipe's `barrier` works.

    `means` are further fields of the context.
    """
    resources, size = plan.resources, plan.resources.size
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "NODE_RANK": 0, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update({name: str(value) for name, value in ranks.items()})
    os.environ.update(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo", NCCL_SOCKET_IFNAME="lo")
    device = devices.of_worker(rank % plan.gpus if plan.gpus else None)  # Accelerate chooses by the same rule.
    seconds = resources.timeouts.collective_seconds
    store = dist.FileStore(plan.meeting_file, size) if size > 1 else dist.HashStore()  # type: ignore[attr-defined]
    with devices.as_current(device):
        with patient_threads(patient := shares_a_core_with_gloo(resources)):
            dist.init_process_group(
                backend_of(resources), store=store, rank=rank, world_size=size, timeout=timedelta(seconds=seconds)
            )
        try:
            peers = Peers.of_world(seconds, patient=patient)
            yield WorkerContext(device, peers, resources.strategy, resources.loader_workers, **means)
        finally:
            leave_process_groups()
