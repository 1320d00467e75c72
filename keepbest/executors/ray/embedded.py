"""A private Ray on this machine, which contacts nothing outside it."""

import os
import secrets
import site
import sys
from pathlib import Path
from typing import Any

from keepbest.config.schema import Resources
from keepbest.executors import gpus
from keepbest.internals.ray import init_alone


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


def start(resources: Resources, *, data_cpus: int) -> None:
    """`resources` is settled. `data_cpus` are added for Ray Data, whose tasks would otherwise never be placed."""
    scratch, real_home = Path(os.environ["KEEPBEST_SCRATCH"]), str(Path.home())
    taken = gpus.reserve(resources) if resources.device == "gpu" else 0
    os.environ.update(loopback_environment(scratch), RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ["RAY_TRAIN_ENABLE_PREEMPTION_WATCHER"] = "0"  # Nobody can drain this Ray's only node.
    if not data_cpus:  # Only Ray Data's tasks would use the spare processes that Ray starts.
        os.environ.update(RAY_enable_worker_prestart="0", RAY_prestart_worker_first_driver="0")
    quick_start: dict[str, Any] = {"worker_process_setup_hook": "keepbest.system.startup.collect_rarely"}
    try:
        init_alone(
            scratch,
            num_cpus=resources.size * (resources.cpus_per_worker or 1) + data_cpus,
            num_gpus=taken,
            runtime_env={"env_vars": {"HOME": real_home}} | ({} if data_cpus else quick_start),
        )
    finally:
        os.environ["HOME"] = real_home
