"""Getting a Ray to run on: the user's cluster, or an embedded one."""

import os
import socket
import sys
from typing import Any

import ray

from keepbest.config.schema import Resources
from keepbest.errors import InputError
from keepbest.executors import machine
from keepbest.executors.ray import embedded
from keepbest.jobs.spec import Job
from keepbest.system import cores


def is_embedded() -> bool:
    return os.environ.get("RAY_ADDRESS") == "local"


def connect(job: Job, *, uses_ray_data: bool) -> None:
    """Start or join Ray."""
    if is_embedded():
        resources: Resources = job.resources
        if job.kind == "sweep" and not uses_ray_data:
            resources = machine.all_together(resources, *machine.side_by_side(resources, job.design.parallel))
        embedded.start(machine.settle(resources), data_cpus=max(2, cores.allowed()) if uses_ray_data else 0)
    else:
        # A Ray Job has been given its environment already.
        _join(os.environ.get("RAY_ADDRESS") or "auto", None if "--shipped" in sys.argv else job.runtime_env)


def _join(address: str, runtime_env: dict[str, Any] | None) -> None:
    advice = "Check RAY_ADDRESS or cluster.address, or leave both out to run on this machine."
    host, _, port = address.rpartition(":")
    try:
        if port.isdigit() and "//" not in host:  # Ray would go on trying for minutes.
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address=address, runtime_env=runtime_env)
    except (OSError, ValueError, ray.exceptions.RayError) as error:
        raise InputError(f"Cannot join the Ray cluster at {address}: {str(error).splitlines()[0]}. {advice}") from None
