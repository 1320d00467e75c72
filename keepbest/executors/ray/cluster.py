"""Getting a Ray to run on: the user's cluster, or a private one on this machine that contacts nothing outside it."""

import os
import secrets
import site
import socket
import sys
from pathlib import Path
from typing import Any

import ray

from keepbest.config.schema import Resources
from keepbest.errors import InputError
from keepbest.executors import gpus, machine
from keepbest.executors.ray.forking import asking
from keepbest.internals.ray import init_alone
from keepbest.planning.spec import Job
from keepbest.system import cores


def is_embedded() -> bool:
    return os.environ.get("RAY_ADDRESS") == "local"


def connect(job: Job, each: Resources, most: int, *, uses_ray_data: bool) -> int:
    """Start or join Ray, for up to `most` requests like `each` at a time. Returns for how many."""
    if not is_embedded():
        # A Ray Job has been given its environment already.
        _join(os.environ.get("RAY_ADDRESS") or "auto", None if "--shipped" in sys.argv else job.runtime_env)
        return most
    each, *beside = machine.settle_together(each, job.validating if job.kind == "train" else None)
    count = gpus.reserve(each, most, sum(map(gpus.needed, beside)))
    _start([each.sized(count * each.size), *beside], data_cpus=max(2, cores.allowed()) if uses_ray_data else 0)
    return count


def _join(address: str, runtime_env: dict[str, Any] | None) -> None:
    advice = "Check RAY_ADDRESS or cluster.address, or leave both out to run on this machine."
    host, _, port = address.rpartition(":")
    try:
        if port.isdigit() and "//" not in host:  # Ray would go on trying for minutes.
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address=address, runtime_env=runtime_env)
    except (OSError, ValueError, ray.exceptions.RayError) as error:
        raise InputError(f"Cannot join the Ray cluster at {address}: {str(error).splitlines()[0]}. {advice}") from None


def _start(requests: list[Resources], *, data_cpus: int) -> None:
    """The `requests` are settled. `data_cpus` are added for Ray Data, whose tasks would otherwise never be placed."""
    scratch, real_home = Path(os.environ["KEEPBEST_SCRATCH"]), str(Path.home())
    os.environ.update(loopback_environment(scratch), RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ["RAY_TRAIN_ENABLE_PREEMPTION_WATCHER"] = "0"  # Nobody can drain this Ray's only node.
    if not data_cpus:  # Only Ray Data's tasks would use the spare processes that Ray starts.
        os.environ.update(RAY_enable_worker_prestart="0", RAY_prestart_worker_first_driver="0")
    quick_start: dict[str, Any] = {"worker_process_setup_hook": "keepbest.system.startup.collect_rarely"}
    try:
        init_alone(
            scratch,
            # Ray Data's tasks count on a new process for their number of threads.
            starts_workers=asking.__file__ if os.path.exists(asking.socket_path()) and not data_cpus else None,
            num_cpus=sum(one.size * (one.cpus_per_worker or 1) for one in requests) + data_cpus,
            num_gpus=sum(map(gpus.needed, requests)),
            runtime_env={"env_vars": {"HOME": real_home}} | ({} if data_cpus else quick_start),
        )
    finally:
        os.environ["HOME"] = real_home


def loopback_environment(folder: Path) -> dict[str, str]:
    """What keeps the processes of a Ray that is started with it on this machine."""
    # Ray asks three cloud-metadata addresses which cloud it is in, unless this file is in the home folder.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(folder),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
