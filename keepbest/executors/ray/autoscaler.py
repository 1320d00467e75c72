"""Asking a cluster for room, and reading what its autoscaler makes of that.

No API of Ray lists the nodes that an autoscaler could add. The only way to learn of them is to ask for some.
"""

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply  # type: ignore[attr-defined]
from ray.experimental.internal_kv import internal_kv_get_gcs_client
from ray.util import placement_group, placement_group_table, remove_placement_group

from keepbest.config.schema import Resources
from keepbest.executors.ray import capacity
from keepbest.internals.ray import free_resources

_OWN_TYPE = re.compile(r"(node_[0-9a-f]+)?")  # With no autoscaler, each node is a type of its own, or has none.
_ROUNDS_TO_REACT = 3  # Of Ray's first autoscaler, which never says that it cannot meet a request.


@dataclass(frozen=True)
class Status:
    """An autoscaler's, at one moment."""

    grows: bool = False
    starting: Mapping[str, int] = field(default_factory=dict)  # By node type.
    failures: tuple[str, ...] = ()  # Of launches, such as when a cloud has no such machine left.
    tells: bool = False  # Whether it says what it cannot meet. Ray's second autoscaler does.
    unmet: tuple[str, ...] = ()  # Each holds the id of a placement group.
    now: float = 0  # On the autoscaler's own clock.
    seen: float = 0  # How far it has read, on that clock.


def status_v2(reply: Any) -> Status:
    plan, cluster = reply.autoscaling_state, reply.cluster_resource_state
    starting = Counter(instance.ray_node_type_name for instance in plan.pending_instances)
    for request in plan.pending_instance_requests:
        starting[request.ray_node_type_name] += request.count
    failures = {f"{failed.ray_node_type_name}: {failed.reason[:200]}" for failed in plan.failed_instance_requests}
    return Status(
        grows=any(node.instance_id or not _OWN_TYPE.fullmatch(node.ray_node_type_name) for node in cluster.node_states),
        starting=starting,
        failures=tuple(sorted(failures)),
        tells=True,
        unmet=tuple(request.details for request in plan.infeasible_gang_resource_requests),
        now=cluster.cluster_resource_state_version,
        seen=plan.last_seen_cluster_resource_state_version,
    )


def status_v1(text: bytes | None) -> Status:
    whole = json.loads(text or "{}")
    report = whole.get("autoscaler_report") or {}
    starting = Counter(kind for _, kind, _ in report.get("pending_nodes", ())) + Counter(report.get("pending_launches"))
    return Status(
        grows=not all(map(_OWN_TYPE.fullmatch, [*report.get("active_nodes", ()), *starting])),
        starting=starting,
        failures=tuple(sorted({f"{kind}: it did not start" for _, kind in report.get("failed_nodes", ())})),
        now=whole.get("time", 0),
    )


class Demand:
    """A placement group with no work in it. It is what an autoscaler reacts to, and only living nodes can grant it."""

    def __init__(self, resources: Resources, workers: int) -> None:
        self.workers = workers
        kind = resources.accelerator_type
        bundle = capacity.per_worker(resources) | ({f"accelerator_type:{kind}": 0.001} if kind else {})
        self._group = placement_group([bundle] * workers, resources.placement.upper())
        self._times: list[float] = []

    def is_granted(self) -> bool:
        return bool(placement_group_table(self._group)["state"] == "CREATED")

    def is_met(self, status: Status) -> bool | None:
        """Whether the autoscaler will add what is missing, as things stand. None until it has had its turn."""
        if status.now not in self._times[-1:]:
            self._times = [*self._times[:_ROUNDS_TO_REACT], status.now]
        if not status.tells:
            return True if status.starting else False if len(self._times) > _ROUNDS_TO_REACT else None
        if len(self._times) < 3 or status.seen <= self._times[2]:  # Ray first tries the nodes that it has.
            return None
        return not any(self._group.id.hex() in details for details in status.unmet)

    def withdraw(self) -> None:
        remove_placement_group(self._group)


class Cluster:
    """The connected Ray."""

    def nodes(self) -> list[capacity.Node]:
        return [node["Resources"] for node in ray.nodes() if node["Alive"]]

    def free(self) -> list[capacity.Node]:
        return free_resources()

    def status(self) -> Status:
        client = internal_kv_get_gcs_client()
        if is_autoscaler_v2(fetch_from_server=True):
            return status_v2(GetClusterStatusReply.FromString(client.get_cluster_status(timeout_s=30)))
        return status_v1(client.internal_kv_get(b"__autoscaling_status", None))

    def ask(self, resources: Resources, workers: int) -> Demand:
        return Demand(resources, workers)
