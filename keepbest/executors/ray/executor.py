"""Running work on a Ray TorchTrainer's workers, which stay for the next piece of work."""

import os
import time
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from keepbest.config.schema import Resources
from keepbest.errors import StoppedError
from keepbest.executors import machine
from keepbest.jobs.executor import Executor, RayData, Work
from keepbest.jobs.spec import Job
from keepbest.recipes.importing import UsersCode
from keepbest.system.stopping import Stops

if TYPE_CHECKING:
    from keepbest.executors.ray.trainer import WorkerGroup

T = TypeVar("T")


class RayExecutor(Executor):
    """Ray is imported when it is first needed, so that bad input does not wait for that."""

    def __init__(self, stops: Stops, wait_for_output: Callable[[str, int], None]) -> None:
        super().__init__(stops)
        self._wait_for_output = wait_for_output
        self._job: Job | None = None
        self._uses_ray_data = self._connected = False
        self._group: WorkerGroup | None = None

    def expect(self, job: Job, *, uses_ray_data: bool) -> None:
        """Call before each job. The first decides which Ray is joined, or how large an embedded one is."""
        self._job, self._uses_ray_data = job, uses_ray_data

    def check(self, resources: Resources) -> None:
        if os.environ.get("RAY_ADDRESS") == "local":
            machine.settle(resources)

    def connect(self, resources: Resources) -> Resources:
        """Start or join Ray. Returns the request with its device and CPUs filled in."""
        from keepbest.executors.ray import cluster

        assert self._job is not None
        try:
            if not self._connected:
                cluster.connect(self._job, uses_ray_data=self._uses_ray_data)
                self._connected = True
        except SystemExit:  # `ray.init` installs a handler of SIGTERM that exits.
            raise KeyboardInterrupt from None
        finally:
            self.stops.listen()
        return cluster.settle(resources, uses_ray_data=self._uses_ray_data)

    def start(self, resources: Resources) -> "WorkerGroup":
        """Have workers under way for this request, without waiting for them."""
        from keepbest.executors.ray import cluster
        from keepbest.executors.ray.trainer import WorkerGroup

        settled = self.connect(resources)
        if self._group is None or not self._group.is_usable or self._group.resources.request != settled.request:
            self.renew()
            cluster.wait_for_room(settled)
            self._group = WorkerGroup(settled)
        return self._group

    def renew(self) -> None:
        """The workers end, and give their room back."""
        if self._group is not None:
            self._group.end()
        self._group = None

    def _attempt(self, work: Work[T], code: UsersCode, resources: Resources, rows: RayData | None) -> T:
        from keepbest.executors.ray.streams import open_streams
        from keepbest.executors.ray.worker import Parcel

        group, name = self.start(resources), uuid.uuid4().hex[:12]
        settled = resources.model_copy(update=group.resources.model_dump(include={"device", "cpus_per_worker"}))
        streams = open_streams(code, rows, settled.workers) if rows else {}

        def keep_the_deadline() -> None:
            patience = resources.timeouts.stop_seconds
            if self.stops.since is not None and time.monotonic() > self.stops.since + patience:
                raise StoppedError(f"Stopped without a last save, which did not finish within {patience:g} seconds.")

        try:
            return group.run(Parcel(name, work, code.bundle, settled, streams), keep_the_deadline)  # type: ignore[no-any-return]
        finally:
            self._wait_for_output(name, settled.workers)
