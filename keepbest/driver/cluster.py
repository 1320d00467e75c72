"""Getting a Ray to run on: the user's cluster, or an embedded one."""

import logging
import os
import socket
import sys
import time
from typing import Any

import ray

from keepbest.config.schema import Resources
from keepbest.driver import capacity, embedded
from keepbest.driver.control import Control
from keepbest.errors import InputError, KeepbestError
from keepbest.jobs.spec import Job

log = logging.getLogger(__name__)


def is_embedded() -> bool:
    return os.environ.get("RAY_ADDRESS") == "local"


def check_early(resources: Resources) -> None:
    """Refuse what is known to be impossible before Ray starts."""
    if is_embedded():
        embedded.settle(resources)


def connect(job: Job, control: Control, *, uses_ray_data: bool = False) -> Resources:
    """Start or join Ray. Returns the job's request with its device and CPUs filled in."""
    if is_embedded():
        settled = embedded.settle(job.resources)
        embedded.start(settled, data_cpus=max(2, embedded.cores()) if uses_ray_data else 0)
    else:
        # A Ray Job has been given its environment already.
        _join(os.environ.get("RAY_ADDRESS") or "auto", None if "--shipped" in sys.argv else job.runtime_env)
        nodes = max(_nodes_now(), _nodes_at_most(job.resources.workers), key=len)
        settled = capacity.settle(job.resources, nodes, data_cpus=int(uses_ray_data))
    control.hear_signals()
    if settled.backend == "nccl" and settled.device != "gpu":
        raise InputError("backend: nccl needs GPUs, and there are none. Use gloo, or leave backend out.")
    return settled


def wait_for_room(resources: Resources) -> None:
    """A visible, bounded wait: for other jobs to end, for the autoscaler, or for a lost node to return."""
    patience = resources.timeouts.startup_seconds
    started, told = time.monotonic(), False
    while capacity.room_for(resources, _nodes_free()) < resources.workers:
        waited = time.monotonic() - started
        if waited > 2 and not told:
            log.info("Waiting up to %g seconds for room for %s.", patience, capacity.describe(resources))
            told = True
        if told and _only_the_autoscaler_can_help(resources):
            return  # It reacts only to a request, which starting the workers makes. That has the same deadline.
        if waited > patience:
            raise no_room(resources)
        time.sleep(0.2)


def no_room(resources: Resources) -> KeepbestError:
    return KeepbestError(
        f"The cluster had no room for {capacity.describe(resources)} within {resources.timeouts.startup_seconds:g} "
        "seconds. Free or add nodes, ask for less, or raise timeouts.startup_seconds."
    )


def _only_the_autoscaler_can_help(resources: Resources) -> bool:
    now, at_most = (capacity.room_for(resources, nodes) for nodes in (_nodes_free(), _nodes_at_most(resources.workers)))
    return now < resources.workers <= at_most and len(_nodes_now()) < len(_nodes_at_most(resources.workers))


def _join(address: str, runtime_env: dict[str, Any] | None) -> None:
    advice = "Check RAY_ADDRESS or cluster.address, or leave both out to run on this machine."
    host, _, port = address.rpartition(":")
    try:
        if port.isdigit() and "//" not in host:  # Ray would go on trying for minutes.
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address=address, runtime_env=runtime_env)
    except (OSError, ValueError, ray.exceptions.RayError) as error:
        raise InputError(f"Cannot join the Ray cluster at {address}: {str(error).splitlines()[0]}. {advice}") from None


def _nodes_now() -> list[capacity.Node]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _nodes_free() -> list[capacity.Node]:
    from ray._private.state import available_resources_per_node

    return list(available_resources_per_node().values())


def _nodes_at_most(workers: int) -> list[capacity.Node]:
    """The nodes that an autoscaler may run; none on a fixed cluster."""
    from ray._private.state import state

    config = state.get_cluster_config()
    groups = config.node_group_configs if config else []
    return [
        dict(group.resources)
        for group in groups
        if not group.name.startswith("node_")  # How a fixed cluster lists the nodes that it has, or once had.
        for _ in range(workers if group.max_count < 0 else min(group.max_count, workers))
    ]
