"""Whether a request fits this machine."""

import os

import psutil

from keepbest.config.schema import Resources
from keepbest.errors import InputError
from keepbest.executors import gpus

NCCL_NEEDS_GPUS = "backend: nccl needs GPUs, and there are none. Use gloo, or leave backend out."


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1


def settle(resources: Resources) -> Resources:
    """Fill in the device and the CPUs, and refuse what this machine cannot give."""
    workers, found = resources.workers, len(gpus.visible())
    needed = gpus.needed(resources)
    device = resources.device if resources.device != "auto" else "gpu" if found else "cpu"
    if device == "gpu" and needed > found:
        fix = (
            "Set device=cpu, or use a cluster with GPUs"
            if not found
            else "Lower workers or gpus_per_worker, or set device=cpu"
        )
        raise InputError(f"Asked for {needed} GPU{'s' * (needed > 1)}, and this machine has {found or 'none'}. {fix}.")
    most = max(4, 2 * cores())  # A few more workers than cores is slow, but lets anyone try several.
    cpus = resources.cpus_per_worker or max(1, cores() // workers)
    if workers * cpus > most:
        raise InputError(
            f"Asked for {workers} workers with {cpus} CPU each, and this machine has {cores()} cores, which keepbest "
            f"counts as at most {most} CPUs. Lower workers or cpus_per_worker, or give a cluster's address."
        )
    if resources.resources_per_worker:
        raise InputError(
            f"Asked for the custom resources {', '.join(resources.resources_per_worker)}, which only a cluster "
            "can have. Remove resources_per_worker, or give a cluster's address."
        )
    if resources.backend == "nccl" and device != "gpu":
        raise InputError(NCCL_NEEDS_GPUS)
    return resources.model_copy(update={"device": device, "cpus_per_worker": cpus})
