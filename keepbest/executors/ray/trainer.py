"""A group of workers: one `TorchTrainer.fit`, which lasts for as long as there is work for it.

Ray's own retries would also repeat a typo, and its checkpoint list is not used, so a group that has lost a worker
is replaced by a new one.
"""

import functools
import itertools
import math
import os
import pickle
import re
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

import ray
from ray.train import ControllerError, FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from keepbest.config.schema import Resources
from keepbest.errors import DivergedError, HungError, InputError, KeepbestError, RecipeError, WorkerLostError
from keepbest.executors.ray import capacity, cluster, placement
from keepbest.executors.ray.backend import ProcessGroup
from keepbest.executors.ray.mailbox import Mailbox
from keepbest.executors.ray.worker import ABORT, DONE, Parcel, serve
from keepbest.executors.work import backend_of, shares_a_core_with_gloo
from keepbest.internals.ray import Lean
from keepbest.system import events

_POLL_SECONDS = 0.2
_AGREEMENT_SECONDS = 1.0  # How long the other workers get to fail in the same way, and so stay usable.
_ENDING_SECONDS = 60
_SECONDS_TO_TAKE_ROOM = 60  # It was there a moment ago. If it is gone, fewer workers are better than a long wait.


class _Trainer(Lean, TorchTrainer):
    pass


def ray_configs(resources: Resources) -> tuple[ScalingConfig, ProcessGroup]:
    scaling = ScalingConfig(
        num_workers=resources.size,
        use_gpu=resources.device == "gpu",
        resources_per_worker=capacity.per_worker(resources),
        accelerator_type=resources.accelerator_type,
        placement_strategy=resources.placement.upper(),
    )
    seconds = math.ceil(resources.timeouts.collective_seconds)
    return scaling, ProcessGroup(backend_of(resources), seconds, shares_a_core_with_gloo(resources))


class WorkerGroup:
    def __init__(self, resources: Resources, *, is_elastic: bool, uses_ray_data: bool, trains: bool) -> None:
        """Starts the workers, and does not wait for them. `resources` is settled."""
        self.resources, self._is_elastic = resources, is_elastic
        self._numbers = itertools.count()
        self._error: BaseException | None = None
        self._closed = self._has_begun = self._paused = False
        patience = min(resources.timeouts.startup_seconds, _SECONDS_TO_TAKE_ROOM if is_elastic else math.inf)
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._mailbox: Any = ray.remote(Mailbox).options(num_cpus=0, scheduling_strategy=here).remote()
        os.environ.update(
            RAY_CHDIR_TO_TRIAL_DIR="0",
            RAY_TRAIN_ENABLE_PRINT_PATCH="0",
            RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="0.2",
            RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S=str(patience),
            RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S=str(max(resources.timeouts.collective_seconds, 30)),
        )
        self._fit = threading.Thread(
            target=self._run_trainer, args=(uses_ray_data, trains), name="keepbest-fit", daemon=True
        )
        self._fit.start()

    @property
    def is_usable(self) -> bool:
        return self._fit.is_alive() and not (self._closed or self._paused)

    def has_begun(self) -> bool:
        self._has_begun = self._has_begun or ray.get(self._mailbox.was_taken.remote())
        return self._has_begun

    def pause(self) -> None:
        """Ask the present work to save and return. The group takes no more."""
        if not self._paused:
            self._paused = True
            self._mailbox.pause.remote()

    def run(self, parcel: Parcel, meanwhile: Callable[[], None]) -> Any:
        """Rank 0's result. `meanwhile` is called a few times a second, and may raise to give up."""
        self._mailbox.post.remote(number := next(self._numbers), [ray.put(parcel)])
        self._closed = True  # Until every worker has answered.
        outcomes: dict[int, tuple[str, Any]] = {}
        deadline = math.inf
        while len(outcomes) < self.resources.size and self._fit.is_alive() and time.monotonic() < deadline:
            meanwhile()
            news = ray.get(self._mailbox.outcomes.remote(number, len(outcomes), _POLL_SECONDS)) or {}
            outcomes |= {rank: pickle.loads(data) for rank, data in news.items() if rank not in outcomes}
            if any(kind == "failure" for kind, _ in outcomes.values()):
                deadline = min(deadline, time.monotonic() + _AGREEMENT_SECONDS)
        failures = [events.rebuild_error(value) for _, (kind, value) in sorted(outcomes.items()) if kind == "failure"]
        if len(outcomes) == self.resources.size and not failures:
            self._closed = False
            return outcomes[0][1]
        # A refusal that all have reached together leaves no collective half done.
        # Nor does any failure of a lone worker, though one on a GPU may have spoilt its CUDA context.
        is_lone = self.resources.size == 1 and self.resources.device == "cpu"
        harmless = (InputError, DivergedError, *[RecipeError] * is_lone)
        if len(failures) == self.resources.size and all(isinstance(found, harmless) for found in failures):
            self._closed = False
            raise failures[0]
        real = next((found for found in failures if not isinstance(found, WorkerLostError)), None)
        if real is None:
            self.end(ABORT)
        raise real or self._explain(failures)

    def end(self, how: str = DONE) -> None:
        """Give the workers' room back."""
        if self._fit.is_alive():
            self._mailbox.post.remote(next(self._numbers), ABORT if self._closed else how)
            self._fit.join(_ENDING_SECONDS)
        self._closed = True

    def _run_trainer(self, uses_ray_data: bool, trains: bool) -> None:
        scaling, backend = ray_configs(self.resources)
        never_retry = FailureConfig(max_failures=0, controller_failure_limit=0, max_preemption_failures=0)  # type: ignore[call-arg]
        loop = functools.partial(serve, self._mailbox, self.resources, not cluster.is_embedded(), trains)
        try:
            with tempfile.TemporaryDirectory(
                dir=os.environ.get("KEEPBEST_SCRATCH"), ignore_cleanup_errors=True
            ) as place:
                backend.meeting_file = os.path.join(place, "meeting") if cluster.is_embedded() else None
                run = RunConfig(
                    name=f"keepbest-{uuid.uuid4().hex[:12]}", storage_path=place, failure_config=never_retry
                )
                _Trainer(
                    lambda: loop(),
                    scaling_config=scaling,
                    torch_config=backend,
                    run_config=run,
                    is_embedded=cluster.is_embedded(),
                    uses_ray_data=uses_ray_data,
                ).fit()
        except BaseException as error:
            self._error = error

    def _explain(self, reported: list[KeepbestError]) -> KeepbestError:
        error = self._error
        if hung := next((found for found in reported if isinstance(found, HungError)), None):
            return hung
        if cause := re.search(r".*(doesn't have NCCL built in|NCCL is only supported with GPUs).*", str(error)):
            return InputError(
                f"Ray gave the workers GPUs, but their torch cannot use CUDA ({cause[0].strip()[:200]}). Give the "
                "cluster's nodes a CUDA build of torch and a driver that suits it, or set device=cpu."
            )
        failures: dict[int, Exception] = getattr(error, "worker_failures", {})
        if dead := [rank for rank, failure in sorted(failures.items()) if events.decode(str(failure)) is None]:
            memory = " It ran out of memory." if "OutOfMemory" in str(error) or "low on memory" in str(error) else ""
            return WorkerLostError(f"Worker {dead[0]} died or stopped answering.{memory}")
        if reported:
            return reported[0]
        if isinstance(error, ControllerError) and "StartupTimeout" in type(error.controller_failure).__name__:
            return (
                WorkerLostError("The room for the workers went away before they had started.")
                if self._is_elastic
                else placement.no_room(self.resources)
            )
        return WorkerLostError(f"The workers were lost: {(str(error).strip() or repr(error)).splitlines()[-1][:300]}")
