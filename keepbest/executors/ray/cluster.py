"""Getting a Ray to run on: the user's cluster, or an embedded one."""

import logging
import os
import re
import socket
import sys
import time
from typing import Any

import ray

from keepbest.config.schema import Resources
from keepbest.errors import InputError, KeepbestError
from keepbest.executors import machine
from keepbest.executors.ray import capacity, embedded
from keepbest.jobs.spec import Job

log = logging.getLogger(__name__)

_FIXED_GROUP = re.compile(r"node_[0-9a-f]{8,}")


def is_embedded() -> bool:
    return os.environ.get("RAY_ADDRESS") == "local"


def connect(job: Job, *, uses_ray_data: bool) -> None:
    """Start or join Ray."""
    if is_embedded():
        embedded.start(machine.settle(job.resources), data_cpus=max(2, machine.cores()) if uses_ray_data else 0)
    else:
        # A Ray Job has been given its environment already.
        _join(os.environ.get("RAY_ADDRESS") or "auto", None if "--shipped" in sys.argv else job.runtime_env)


def settle(resources: Resources, *, uses_ray_data: bool) -> Resources:
    """The request with its device and CPUs filled in, for the Ray that is connected."""
    if is_embedded():
        return capacity.settle(machine.settle(resources), _nodes_now())  # Only Ray knows the GPUs' type.
    nodes = _nodes_at_most(resources.workers) or _nodes_now()
    settled = capacity.settle(resources, nodes, data_cpus=int(uses_ray_data))
    if settled.backend == "nccl" and settled.device != "gpu":
        raise InputError(machine.NCCL_NEEDS_GPUS)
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
        if told and _autoscaler_can_add_nodes():
            return  # It reacts only to a request, which starting the workers makes. That has the same deadline.
        if waited > patience:
            raise no_room(resources)
        time.sleep(0.2)


def no_room(resources: Resources) -> KeepbestError:
    return KeepbestError(
        f"The cluster had no room for {capacity.describe(resources)} within {resources.timeouts.startup_seconds:g} "
        "seconds. Free or add nodes, ask for less, or raise timeouts.startup_seconds."
    )


def _autoscaler_can_add_nodes() -> bool:
    limits = [group.max_count for group in _node_groups()]
    return any(limit < 0 for limit in limits) or sum(limits) > len(_nodes_now())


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
    """As many nodes of each kind as an autoscaler may run and the job could use; none on a fixed cluster."""
    most = workers + 1  # One more, for Ray Data.
    counts = ((group, most if group.max_count < 0 else min(group.max_count, most)) for group in _node_groups())
    return [dict(group.resources) for group, count in counts for _ in range(count)]


def _node_groups() -> list[Any]:
    from ray._private.state import state

    config = state.get_cluster_config()
    # A fixed cluster lists each node that it has, or once had, as a group named after the node.
    return [group for group in (config.node_group_configs if config else []) if not _FIXED_GROUP.fullmatch(group.name)]
