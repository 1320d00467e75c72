"""Ray's private names. Most leave out processes that a job would wait for and not use: each costs a second or two.

Ray Train's controller imports this module, so it must not import torch.
"""

import argparse
import os
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import ray
from ray._private import ray_constants
from ray._private.node import Node
from ray._private.runtime_env.context import RuntimeEnvContext
from ray._private.state import available_resources_per_node
from ray._private.utils import update_envs
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer


def free_resources() -> list[Mapping[str, float]]:
    """By node. The public function adds all nodes together."""
    return list(available_resources_per_node().values())


def init_alone(folder: Path, *, starts_workers: str | None, **options: Any) -> None:
    """`ray.init` with its files in `folder`, and without the autoscaler and the dashboard that it would start.

    `starts_workers` is a script that takes the place of Ray's own. The public `py_executable` comes only after that
    script, which imports Ray.
    """
    ray_constants.SETUP_WORKER_FILENAME = starts_workers or ray_constants.SETUP_WORKER_FILENAME
    kept = {name: getattr(Node, name) for name in ("start_monitor", "start_api_server")}
    for name in kept:
        setattr(Node, name, lambda *arguments, **options: None)
    try:
        ray.init(address="local", include_dashboard=False, _temp_dir=str(folder), **options)
    finally:
        for name, method in kept.items():
            setattr(Node, name, method)


def needs_only_variables(arguments: list[str]) -> bool:
    """Whether the worker that Ray starts with these arguments has no setting that only a new process would heed."""
    context, language, _ = _worker(arguments)
    is_plain = vars(context) == vars(RuntimeEnvContext(env_vars=context.env_vars))
    return is_plain and language == "PYTHON" and all(name == "HOME" or "RAY_" in name for name in context.env_vars)


def run_worker(arguments: list[str]) -> None:
    """In this process, where Ray's own script would start another."""
    context, _, sys.argv = _worker(arguments)
    update_envs(context.env_vars)
    runpy.run_path(sys.argv[0], run_name="__main__")


def start_worker_anew(arguments: list[str]) -> NoReturn:
    os.execv(sys.executable, [sys.executable, "-P", "-m", "ray._private.workers.setup_worker", *arguments])


def _worker(arguments: list[str]) -> tuple[RuntimeEnvContext, str, list[str]]:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--serialized-runtime-env-context", dest="context")
    parser.add_argument("--language")
    own, rest = parser.parse_known_args(arguments)
    # Ray puts Python's own flags before the script, and this process has them already.
    script = next(index for index, word in enumerate(rest) if not word.startswith("-"))
    return RuntimeEnvContext.deserialize(own.context or "{}"), own.language, rest[script:]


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
