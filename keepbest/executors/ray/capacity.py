"""Whether a request fits a cluster: pure functions over the resources of its nodes."""

import math
import re
from collections.abc import Mapping, Sequence

from keepbest.config.schema import Resources
from keepbest.errors import InputError

Node = Mapping[str, float]


def per_worker(resources: Resources) -> dict[str, float]:
    """What each worker asks of Ray. `resources` is settled."""
    request = {"CPU": float(resources.cpus_per_worker or 1), **resources.resources_per_worker}
    return request | ({"GPU": resources.gpus_per_worker} if resources.device == "gpu" else {})


def room_for(resources: Resources, nodes: Sequence[Node]) -> int:
    """How many such workers the nodes can hold under the requested placement."""
    request, kind = per_worker(resources), resources.accelerator_type

    def on(node: Node) -> int:
        if kind and f"accelerator_type:{kind}" not in node:
            return 0
        # A fraction of a GPU cannot straddle two of them.
        gpus = [math.floor(node.get("GPU", 0)) * math.floor(1 / request["GPU"] + 1e-9)] if "GPU" in request else []
        return min(*gpus, *(math.floor(node.get(name, 0) / amount + 1e-9) for name, amount in request.items()), 10**6)

    counts = [on(node) for node in nodes]
    if resources.placement == "strict_pack":
        return max(counts, default=0)
    return sum(min(count, 1) if resources.placement == "strict_spread" else count for count in counts)


def most_that_fit(resources: Resources, nodes: Sequence[Node], *, data_cpus: int = 0) -> int:
    """The largest of the request's sizes, or 0. `data_cpus` are left over for Ray Data."""
    spare = sum(node.get("CPU", 0) for node in nodes) - data_cpus
    room = min(room_for(resources, nodes), spare // (resources.cpus_per_worker or 1))
    return resources.most_within(room)


def on_device(resources: Resources, has_gpus: bool) -> Resources:
    """With its device and its CPUs filled in."""
    device = resources.device if resources.device != "auto" else "gpu" if has_gpus else "cpu"
    cpus = resources.cpus_per_worker or 1 + resources.loader_workers
    return resources.model_copy(update={"device": device, "cpus_per_worker": cpus})


def has_gpus(nodes: Sequence[Node]) -> bool:
    return any(node.get("GPU") for node in nodes)


def settle(resources: Resources, nodes: Sequence[Node], *, data_cpus: int = 0) -> Resources:
    """Fill in the device and the CPUs, and refuse what these nodes could never give."""
    settled = on_device(resources, has_gpus(nodes))
    if (room := room_for(settled, nodes)) < settled.sizes[0]:
        if settled.device == "gpu" and not has_gpus(nodes):
            fix = "Set device=cpu, or add a node with GPUs"
        else:
            fix = (f"Set workers={room}" if room else "Ask less of each worker") + ", or add nodes"
        raise InputError(f"Asked for {describe(settled)}. The cluster has {totals(nodes)}, room for {room}. {fix}.")
    if not most_that_fit(settled, nodes, data_cpus=data_cpus):
        raise InputError(
            f"Asked for {describe(settled)}, which leaves none of the cluster's "
            f"{sum(node.get('CPU', 0) for node in nodes):g} CPUs for Ray Data. "
            "Lower workers or cpus_per_worker, or add nodes."
        )
    return settled


def describe(resources: Resources) -> str:
    each = ", ".join(f"{amount:g} {name}" for name, amount in per_worker(resources).items())
    kind = f" of type {resources.accelerator_type}" if resources.accelerator_type else ""
    placement = f" ({resources.placement})" if resources.placement != "pack" else ""
    least, most = resources.sizes[0], resources.sizes[-1]
    return f"{f'{least} to ' * (least < most)}{most} worker{'s' * (most > 1)} with {each}{kind} each{placement}"


def totals(nodes: Sequence[Node]) -> str:
    names = sorted(
        {name for node in nodes for name in node if not re.match("node:|memory|object_store|.*_group_", name)}
    )
    amounts = ", ".join(f"{sum(node.get(name, 0) for node in nodes):g} {name}" for name in names)
    return f"{amounts or 'no resources'} on {len(nodes)} node{'s' * (len(nodes) != 1)}"
