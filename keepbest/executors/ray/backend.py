"""Joining a TorchTrainer's workers into torch's process group, over the network that Ray itself uses.

Ray's `TorchConfig` does the same, but its controller then imports torch, and every job would wait for that. So this
module imports torch only in the functions that workers run.
"""

import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
import ray
from ray.train.backend import Backend, BackendConfig

from keepbest.system.cores import patient_threads


@dataclass
class ProcessGroup(BackendConfig):
    backend: str
    timeout_s: int
    is_patient: bool
    # Workers on one machine meet in a file. Otherwise torch listens on every interface, and wants no password.
    meeting_file: str | None = None

    @property
    def backend_cls(self) -> type[Backend]:
        return _Joining


class _Joining(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see the GPUs of the node's other workers.

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        worker_group.execute(_join, backend_config, *worker_group.execute_single(0, _meeting_place))


def interface_with(address: str, interfaces: Mapping[str, Sequence[Any]]) -> str | None:
    """None for an address that belongs to no interface, as behind a NAT."""
    return next((name for name, found in interfaces.items() if any(one.address == address for one in found)), None)


def _meeting_place() -> tuple[str, int]:
    address = ray.util.get_node_ip_address()
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
        probe.bind(("", 0))
        return address, probe.getsockname()[1]


def _join(group: ProcessGroup, address: str, port: int) -> None:
    """With the variables that `torchrun` sets, which recipes and their libraries read."""
    import ray.train.torch
    import torch.distributed as dist

    context = ray.train.get_context()
    variables = {
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        "RANK": context.get_world_rank(),
        "WORLD_SIZE": context.get_world_size(),
        "LOCAL_RANK": context.get_local_rank(),
        "LOCAL_WORLD_SIZE": context.get_local_world_size(),
        "NODE_RANK": context.get_node_rank(),
        "ACCELERATE_TORCH_DEVICE": ray.train.torch.get_device(),
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    # Gloo listens where the host's name points. On many machines that is 127.0.1.1, which no other node can reach.
    if name := interface_with(ray.util.get_node_ip_address(), psutil.net_if_addrs()):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    if group.backend == "nccl" and "TORCH_NCCL_BLOCKING_WAIT" not in os.environ:
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # A collective that times out ends its worker.
    with patient_threads(group.is_patient):
        rank, size = context.get_world_rank(), context.get_world_size()
        store = dist.FileStore(group.meeting_file, size) if group.meeting_file else None  # type: ignore[attr-defined]
        timeout = timedelta(seconds=group.timeout_s)
        dist.init_process_group(group.backend, store=store, rank=rank, world_size=size, timeout=timeout)
