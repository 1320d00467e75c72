"""Having a cluster's workers talk over the network that Ray itself uses.

Gloo listens where the host's name points. On many machines that is 127.0.1.1, which no other node can reach.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import ray
from ray.train.torch.config import TorchConfig, _TorchBackend


def interface_with(address: str, interfaces: Mapping[str, Sequence[Any]]) -> str | None:
    """None for an address that belongs to no interface, as behind a NAT."""
    return next((name for name, found in interfaces.items() if any(one.address == address for one in found)), None)


def _choose_interface() -> None:
    if name := interface_with(ray.util.get_node_ip_address(), psutil.net_if_addrs()):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


class _Backend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:  # type: ignore[override]
        worker_group.execute(_choose_interface)
        super().on_start(worker_group, backend_config)


@dataclass
class OnRaysNetwork(TorchConfig):
    @property
    def backend_cls(self) -> type[_TorchBackend]:
        return _Backend
