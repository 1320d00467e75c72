"""Whether a request fits this machine."""

from typing import Any

from keepbest.config.schema import Resources
from keepbest.errors import InputError
from keepbest.executors import gpus
from keepbest.system import cores

NCCL_NEEDS_GPUS = "backend: nccl needs GPUs, and there are none. Use gloo, or leave backend out."


def settle(resources: Resources) -> Resources:
    """Fill in the workers, the device and the CPUs, and refuse what this machine cannot give."""
    found = len(gpus.visible(must=resources.device == "gpu")) if resources.device != "cpu" else 0
    device = resources.device if resources.device != "auto" else "gpu" if found else "cpu"
    room = found * gpus.sharing(resources) if device == "gpu" else cores.allowed() // (resources.cpus_per_worker or 1)
    resources = resources.sized(resources.most_within(room) or resources.sizes[0])
    workers, needed = resources.size, gpus.needed(resources.model_copy(update={"device": device}))
    if needed > found:
        fix = (
            "Set device=cpu, or use a cluster with GPUs"
            if not found
            else "Lower workers or gpus_per_worker, or set device=cpu"
        )
        raise InputError(f"Asked for {needed} GPU{'s' * (needed > 1)}, and this machine has {found or 'none'}. {fix}.")
    most = max(4, 2 * cores.present())  # A few more workers than cores is slow, but lets anyone try several.
    cpus = resources.cpus_per_worker or max(1, cores.allowed() // workers)
    if workers * cpus > most:
        raise InputError(
            f"Asked for {workers} workers with {cpus} CPU each, and this machine has {cores.present()} cores, which "
            f"keepbest counts as at most {most} CPUs. Lower workers or cpus_per_worker, or give a cluster's address."
        )
    if resources.resources_per_worker:
        raise InputError(
            f"Asked for the custom resources {', '.join(resources.resources_per_worker)}, which only a cluster "
            "can have. Remove resources_per_worker, or give a cluster's address."
        )
    if resources.backend == "nccl" and device != "gpu":
        raise InputError(NCCL_NEEDS_GPUS)
    return resources.model_copy(update={"device": device, "cpus_per_worker": cpus})


def settle_together(resources: Resources, beside: Resources | None) -> list[Resources]:
    """Training's request, and that of a detached validation if there is one."""
    both = [settle(one) for one in (resources, beside) if one]
    on_gpus = [gpus.needed(one) for one in both]
    if beside and all(on_gpus) and sum(on_gpus) > (found := len(gpus.visible())):
        raise InputError(
            f"A detached validation needs GPUs of its own: {on_gpus[1]} beside training's {on_gpus[0]}, and this "
            f"machine has {found}. Set evaluate.device=cpu, lower workers or evaluate.workers, or set "
            "validation.detached=false."
        )
    return both


def side_by_side(resources: Resources, wanted: int | None) -> tuple[int, dict[str, Any]]:
    """How many such jobs run at once if the machine is free, and the resources that must change for that.

    Unless more are wanted, each CPU job keeps the threads that it would have alone, since those decide its last bits.
    """
    alone = settle(resources)
    if alone.device == "gpu":
        fit = len(gpus.visible()) * gpus.sharing(alone) // alone.size
    else:
        fit = cores.allowed() // (alone.size * (alone.cpus_per_worker or 1))
    if (count := wanted or max(fit, 1)) == 1:
        return 1, {}
    size = resources.sizes[0]
    changes: dict[str, Any] = {
        "workers": size,
        "cpus_per_worker": resources.cpus_per_worker or max(1, cores.allowed() // (count * size)),
    }
    # As plain resources, since a config's sizes are only those that divide its batch.
    each = Resources.model_construct(**{name: getattr(resources, name) for name in Resources.model_fields} | changes)
    try:
        settle(each.sized(count * size))
    except InputError as error:
        raise InputError(f"sweep.parallel is {count}, which is too many. {error}") from None
    return count, {key: value for key, value in changes.items() if value != getattr(resources, key)}
