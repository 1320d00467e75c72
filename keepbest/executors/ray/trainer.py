"""Running work on a TorchTrainer's workers, and again after a lost one.

Ray's own retries would also repeat a typo, and its checkpoint list is not used, so each attempt is a
TorchTrainer run of its own.
"""

import logging
import math
import os
import tempfile
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

from ray.train import ControllerError, FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchConfig, TorchTrainer

from keepbest.config.schema import Resources
from keepbest.errors import KeepbestError, StoppedError, WorkerLostError
from keepbest.executors.ray import capacity, cluster
from keepbest.executors.ray.worker import work_as_worker
from keepbest.launch.control import Control
from keepbest.recipes.recipe import WorkerContext
from keepbest.system import events

log = logging.getLogger(__name__)

T = TypeVar("T")
Work = Callable[[WorkerContext, events.Channel], T]


class _Trainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        """An embedded Ray ends with its job, so it needs no actor, and no two seconds, to tidy up after one."""
        callbacks: list[Any] = super()._create_default_callbacks()  # type: ignore[misc]
        needless = "PlacementGroupCleanerCallback" if cluster.is_embedded() else None
        return [callback for callback in callbacks if type(callback).__name__ != needless]


def run_on_workers(prepare: Callable[[], Work[T]], resources: Resources, control: Control) -> T:
    """Rank 0's result. `prepare` makes the work anew for each attempt."""
    for retries_used in range(resources.retries + 1):
        cluster.wait_for_room(resources)
        try:
            return _attempt(prepare(), resources, control)
        except WorkerLostError as error:
            if control.stopping.is_set():
                raise StoppedError("Stopped.") from None
            if retries_used == resources.retries:
                raise WorkerLostError(f"{error} No retries are left (retries: {resources.retries}).") from None
            log.warning("%s Starting the workers again: retry %d of %d.", error, retries_used + 1, resources.retries)
    raise AssertionError("unreachable")


def ray_configs(resources: Resources) -> tuple[ScalingConfig, TorchConfig]:
    on_gpu = resources.device == "gpu"
    # NCCL cannot put two ranks on one GPU.
    automatic = "nccl" if on_gpu and resources.gpus_per_worker == 1 else "gloo"
    scaling = ScalingConfig(
        num_workers=resources.workers,
        use_gpu=on_gpu,
        resources_per_worker=capacity.per_worker(resources),
        accelerator_type=resources.accelerator_type,
        placement_strategy=resources.placement.upper(),
    )
    backend = automatic if resources.backend == "auto" else resources.backend
    return scaling, TorchConfig(backend=backend, timeout_s=math.ceil(resources.timeouts.collective_seconds))


def _attempt(work: Work[T], resources: Resources, control: Control) -> T:
    name = f"keepbest-{uuid.uuid4().hex[:12]}"
    os.environ.update(
        RAY_CHDIR_TO_TRIAL_DIR="0",
        RAY_TRAIN_ENABLE_PRINT_PATCH="0",
        RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="0.2",
        RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S=str(resources.timeouts.startup_seconds),
        RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S=str(max(resources.timeouts.collective_seconds, 30)),
    )
    scaling, backend = ray_configs(resources)
    with tempfile.TemporaryDirectory(dir=os.environ.get("KEEPBEST_SCRATCH"), ignore_cleanup_errors=True) as folder:
        never_retry = FailureConfig(max_failures=0, controller_failure_limit=0, max_preemption_failures=0)  # type: ignore[call-arg]
        trainer: Any = _Trainer(
            lambda: work_as_worker(work, resources, name),  # type: ignore[arg-type]
            scaling_config=scaling,
            torch_config=backend,
            run_config=RunConfig(name=name, storage_path=folder, failure_config=never_retry),
        )
        try:
            return trainer.fit().return_value  # type: ignore[no-any-return]
        except TrainingFailedError as error:
            raise _explain(error, resources) from error
        except SystemExit:  # How Ray's own handler of SIGINT leaves.
            raise StoppedError("Stopped.") from None
        finally:
            control.wait_for_output(name, resources.workers)


def _explain(error: TrainingFailedError, resources: Resources) -> KeepbestError:
    failures: dict[int, Exception] = getattr(error, "worker_failures", {})
    reported = {rank: events.decode(str(failure)) for rank, failure in sorted(failures.items())}
    known = [events.rebuild_error(event) for event in reported.values() if event]
    if cause := next((found for found in known if not isinstance(found, WorkerLostError)), None):
        return cause
    if dead := [rank for rank, event in reported.items() if event is None]:
        memory = " It ran out of memory." if "OutOfMemory" in str(error) or "low on memory" in str(error) else ""
        return WorkerLostError(f"Worker {dead[0]} died or stopped answering.{memory}")
    if known:
        return known[0]
    if isinstance(error, ControllerError) and "StartupTimeout" in type(error.controller_failure).__name__:
        return cluster.no_room(resources)
    return WorkerLostError(f"The workers were lost: {str(error).strip().splitlines()[-1][:300]}")
