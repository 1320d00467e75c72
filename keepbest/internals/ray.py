"""Ray's private names. Most leave out processes that a job would wait for and not use: each costs a second or two.

Ray Train's controller imports this module, so it must not import torch.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray
from ray._private.node import Node
from ray._private.state import available_resources_per_node
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer


def free_resources() -> list[Mapping[str, float]]:
    """By node. The public function adds all nodes together."""
    return list(available_resources_per_node().values())


def init_alone(folder: Path, **options: Any) -> None:
    """`ray.init` with its files in `folder`, and without the autoscaler and the dashboard that it would start."""
    kept = {name: getattr(Node, name) for name in ("start_monitor", "start_api_server")}
    for name in kept:
        setattr(Node, name, lambda *arguments, **options: None)
    try:
        ray.init(address="local", include_dashboard=False, _temp_dir=str(folder), **options)
    finally:
        for name, method in kept.items():
            setattr(Node, name, method)


class Lean(DataParallelTrainer):
    """Mixed into a trainer."""

    def __init__(self, *arguments: Any, is_embedded: bool, uses_ray_data: bool, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # An embedded Ray ends with its driver, so it needs no actor to tidy up after one.
        self._needless = {"PlacementGroupCleanerCallback": is_embedded, "DatasetsCallback": not uses_ray_data}
        self._is_alone = is_embedded and not uses_ray_data

    def _create_default_callbacks(self) -> list[Any]:
        callbacks: list[Any] = super()._create_default_callbacks()
        return [callback for callback in callbacks if not self._needless.get(type(callback).__name__)]

    def _initialize_and_run_controller(self, **options: Any) -> Any:
        if self._is_alone:
            options["scaling_policy"] = _AskingNobody(options["scaling_policy"].scaling_config)
        return super()._initialize_and_run_controller(**options)


class _AskingNobody(FixedScalingPolicy):
    """Without the actor through which Ray Train tells an autoscaler and Ray Data what it needs."""

    def after_controller_start(self, train_run_context: Any) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass
