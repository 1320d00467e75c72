"""Running work on a Ray TorchTrainer's workers, which stay for the next piece of work."""

import functools
import logging
import os
import sys
import time
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from keepbest.config.schema import Resources
from keepbest.errors import InputError, RecipeError, StoppedError, WorkerLostError
from keepbest.executors import machine
from keepbest.executors.inline.executor import InlineExecutor
from keepbest.jobs.executor import Executor, RayData, Work
from keepbest.planning.spec import Job
from keepbest.recipe.context import WorkerContext
from keepbest.recipe.importing import UsersCode
from keepbest.system.stopping import Stops

if TYPE_CHECKING:
    from keepbest.executors.ray.placement import Room
    from keepbest.executors.ray.trainer import WorkerGroup

log = logging.getLogger(__name__)

T = TypeVar("T")


class RayExecutor(Executor):
    """Ray is imported when it is first needed, so that bad input does not wait for that."""

    keeps_workers = True

    def __init__(self, stops: Stops, wait_for_output: Callable[[str, int], None]) -> None:
        super().__init__(stops)
        self._wait_for_output = wait_for_output
        self._job: Job | None = None
        self._uses_ray_data = False
        self._connected_for = 0  # How many requests at a time Ray was started or joined for.
        self._division: tuple[int, dict[str, Any]] | None = None  # Of the whole machine, among a sweep's trials.
        self._group: WorkerGroup | None = None
        self._asked: object = None  # What that group was started for.
        self._room: tuple[Resources, Room] | None = None
        self._beside: list[RayExecutor] = []

    def expect(self, job: Job, *, uses_ray_data: bool) -> None:
        """Call before each job. The first decides which Ray is joined, or how large an embedded one is."""
        self._job, self._uses_ray_data = job, uses_ray_data

    def check(self, resources: Resources, beside: Resources | None = None) -> None:
        if _is_embedded():
            machine.settle_together(resources, beside)

    def beside(self) -> "RayExecutor":
        self.connect()
        other = RayExecutor(Stops(), self._wait_for_output)
        other._job, other._connected_for, other._codes = self._job, 1, self._codes
        other._uses_ray_data = self._uses_ray_data
        return other

    def connect(self, each: Resources | None = None, most: int = 1) -> None:
        """Start or join Ray: for the job's own request, or for up to `most` like `each` at a time."""
        from keepbest.executors.ray import cluster

        assert self._job is not None
        if self._connected_for:
            return
        try:
            each = each or self._job.resources
            self._connected_for = cluster.connect(self._job, each, most, uses_ray_data=self._uses_ray_data)
        except SystemExit:  # `ray.init` installs a handler of SIGTERM that exits.
            raise KeyboardInterrupt from None
        finally:
            self.stops.listen()

    def find_room(self, resources: Resources, *, even_if_busy: bool = False) -> Resources:
        """The request with its workers, device and CPUs filled in, once there is room for it."""
        from keepbest.executors.ray import autoscaler, capacity, cluster, placement

        self.connect()
        if cluster.is_embedded():  # Only Ray knows the GPUs' type.
            return capacity.settle(machine.settle(resources), autoscaler.Cluster().nodes())
        if self._room is None or self._room[0].request != resources.request:
            self._room = (
                resources,
                placement.Room(autoscaler.Cluster(), resources, self._uses_ray_data, self._heed_stop),
            )
        settled = self._room[1].resources
        if even_if_busy and capacity.most_that_fit(settled, autoscaler.Cluster().nodes()):
            return settled
        return self._room[1].wait()

    def start(self, resources: Resources) -> "WorkerGroup":
        """Have workers under way for this request, without waiting for them."""
        from keepbest.executors.ray.trainer import WorkerGroup

        asked = resources.request, resources.sizes
        if self._group is None or not self._group.is_usable or self._asked != asked:
            if self._group is not None:
                self._group.end()
            self._group = WorkerGroup(
                self.find_room(resources),
                is_elastic=len(resources.sizes) > 1,
                uses_ray_data=self._uses_ray_data,
                trains=self._job is not None and self._job.kind in ("train", "sweep"),
            )
            self._asked = asked
        return self._group

    def side_by_side(
        self, resources: Resources, wanted: int | None, most: int
    ) -> tuple[list[Executor], dict[str, Any]]:
        """Each has a group of workers of its own. On a cluster, as many fit as its present nodes can hold."""
        from keepbest.executors.ray import autoscaler, capacity, cluster

        if self._uses_ray_data:
            if (wanted or 1) > 1:
                log.info("Trials that read through Ray Data run one after another.")
            return [self], {}
        if cluster.is_embedded():
            # Only once, since this process will see no GPUs but its own. A trial's threads, and so its last bits,
            # must not depend on what other jobs hold.
            count, changes = self._division = self._division or machine.side_by_side(resources, wanted)
            self.connect(resources.model_copy(update=changes), count := min(count, most))
            if self._connected_for < count:
                log.info("The free GPUs hold %d of the %d trials that could run at once.", self._connected_for, count)
                count = self._connected_for
        else:
            self.connect()
            nodes, least = autoscaler.Cluster().nodes(), resources.sizes[0]
            fit = capacity.room_for(capacity.on_device(resources, capacity.has_gpus(nodes)), nodes) // least
            count = wanted or max(fit, 1)
            changes = {"workers": least} if min(count, most) > 1 and len(resources.sizes) > 1 else {}
        while len(self._beside) < min(count, most) - 1:
            self._beside.append(self.beside())
        return [self, *self._beside], changes

    def try_without_workers(self, work: Work[T], code: UsersCode, resources: Resources) -> T | None:
        """In a new process, so that this one stays as it is. A cluster's data and GPUs may not be here.

        The parts of a suite share one group of workers, which is quicker than a process for each.
        """
        assert self._job is not None
        needs_ray = "ray" in sys.modules or self._uses_ray_data  # The recipe imports it, or it has started.
        if needs_ray or self._job.kind != "evaluate" or not _is_embedded() or resources.strategy == "fsdp":
            return None
        alone = machine.settle(resources).sized(1).model_copy(update={"retries": 0})
        (executor := InlineExecutor(self.stops)).renew()
        try:
            return executor.run(functools.partial(_without_ray, work), code, alone)
        except (InputError, RecipeError, WorkerLostError) as error:  # It may need all of its workers.
            log.info("One process alone could not tell, so the workers will: %s", str(error).splitlines()[-1])
            return None

    def renew(self) -> None:
        """The workers end, and give their room back."""
        while self._beside:
            self._beside.pop().renew()
        if self._group is not None:
            self._group.end()
        if self._room is not None:
            self._room[1].stop_asking()
        self._group = self._room = None

    def _heed_stop(self) -> None:
        if self.stops.since is not None:
            raise StoppedError("Stopped.")

    def _attempt(self, work: Work[T], code: UsersCode, resources: Resources, rows: RayData | None) -> T:
        from keepbest.executors.ray.ray_data import open_streams
        from keepbest.executors.ray.worker import Parcel

        group, name = self.start(resources), uuid.uuid4().hex[:12]
        chosen = group.resources.model_dump(include={"workers", "device", "cpus_per_worker"})
        settled = resources.model_copy(update=chosen)
        streams = open_streams(code, rows, settled.size) if rows else {}
        room = self._room[1] if self._room and self.may_grow and settled.size < resources.sizes[-1] else None
        if len(resources.sizes) > 1:
            log.info("Running on %d of up to %d workers.", settled.size, resources.sizes[-1])

        def meanwhile() -> None:
            patience = resources.timeouts.stop_seconds
            if self.stops.since is not None and time.monotonic() > self.stops.since + patience:
                raise StoppedError(f"Stopped without a last save, which did not finish within {patience:g} seconds.")
            if self.pause.is_set():
                group.pause()
            # Not before the workers have their own room, which the request for more could take.
            if room and not self.is_growing and group.has_begun() and (size := room.larger()):
                log.info("There is room for %d workers. Saving, to go on with them.", size)
                self.is_growing = True
                group.pause()

        try:
            return group.run(Parcel(name, work, code.bundle, settled, streams), meanwhile)  # type: ignore[no-any-return]
        finally:
            if room and not self.is_growing:
                room.stop_asking()
            self._wait_for_output(name, settled.size)


def _is_embedded() -> bool:
    """As `cluster.is_embedded`, without importing Ray."""
    return os.environ.get("RAY_ADDRESS") == "local"


def _without_ray(work: Work[T], code: UsersCode, context: WorkerContext) -> T:
    """A recipe that called Ray here would start one with stock settings, which contacts other hosts."""
    sys.modules["ray"] = None  # type: ignore[assignment]
    return work(code, context)
