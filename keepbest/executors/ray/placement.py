"""Room for a job's workers on a cluster that others use too, and that may grow or lose nodes."""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable

from keepbest.config.schema import Resources
from keepbest.errors import InputError, KeepbestError, listing
from keepbest.executors import machine
from keepbest.executors.ray import capacity
from keepbest.executors.ray.autoscaler import Cluster, Demand, Status

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_LAG_SECONDS = 3  # Ray's count of what is free lags behind, and nodes that were started together arrive one by one.
_SECONDS_FOR_MORE = 60  # How long a job that could start waits for further nodes that are on their way.
_SECONDS_FOR_DEVICE = 60


class Room:
    """For one job, over all its attempts. `heed` is called while it waits, and may raise to give up."""

    def __init__(
        self, cluster: Cluster, resources: Resources, data_cpus: int, heed: Callable[[], None] = lambda: None
    ) -> None:
        """Chooses the device. On a cluster that cannot grow, it refuses what would never fit."""
        self._cluster, self._data_cpus, self._heed = cluster, data_cpus, heed
        self._extras: list[Demand] = []
        self._size = self._in_reach = 0
        self._in_reach_since = self._ask_again_at = self._pause = 0.0
        self._grows, nodes = cluster.status().grows, cluster.nodes()
        if self._grows:
            self.resources = capacity.on_device(resources, capacity.has_gpus(nodes) or self._can_add_gpus(resources))
        else:
            self.resources = capacity.settle(resources, nodes, data_cpus=data_cpus)
        if self.resources.backend == "nccl" and self.resources.device != "gpu":
            raise InputError(machine.NCCL_NEEDS_GPUS)

    def wait(self) -> Resources:
        """The request with the most workers that there is room for, once there is room for the least."""
        hoped = self._in_reach
        self.stop_asking()
        self._size = self._wait()
        if self._size < hoped:  # A restart for nothing, which must not become a habit.
            self._pause = max(60, 2 * self._pause)
            self._ask_again_at = time.monotonic() + self._pause
        return self.resources.sized(self._size)

    def larger(self) -> int | None:
        """Call now and then while the workers run. It asks for more of them, and gives a size once that is there."""
        sizes, now = [size for size in self.resources.sizes if size >= self._size], time.monotonic()
        if not self._extras and now >= self._ask_again_at:
            self._extras = [self._cluster.ask(self.resources, more - less) for less, more in itertools.pairwise(sizes)]
        # Asked only once, or a grant that came between two questions would be given up as useless.
        granted = sum(extra.workers for extra in self._extras if extra.is_granted())
        held = self._size + granted
        if held > self._size:  # The workers' placement, and Ray Data's CPU, may not allow for all of them.
            held = min(held, self._fitting(self._cluster.nodes()))
        if (size := max((size for size in sizes if size <= held), default=0)) != self._in_reach:
            self._in_reach, self._in_reach_since = size, now
        if size > self._size and (size == sizes[-1] or now > self._in_reach_since + _LAG_SECONDS):
            return size
        if size <= self._size and granted:  # Of no use, so not held.
            self.stop_asking()
            self._ask_again_at = now + 60
        return None

    def stop_asking(self) -> None:
        self._in_reach = 0
        while self._extras:
            self._extras.pop().withdraw()

    def _fitting(self, nodes: list[capacity.Node]) -> int:
        # Where nodes can be added, Ray Data asks for its own.
        return capacity.most_that_fit(self.resources, nodes, data_cpus=0 if self._grows else self._data_cpus)

    def _wait(self) -> int:
        resources, cluster = self.resources, self._cluster
        sizes, started, told = resources.sizes, time.monotonic(), ""
        request: Demand | None = None
        with contextlib.ExitStack() as asked:
            while True:
                nodes, free, status = cluster.nodes(), cluster.free(), cluster.status()
                if request and request.is_granted():
                    return request.workers
                waited, fit = time.monotonic() - started, self._fitting(free)
                is_met = request.is_met(status) if request and self._grows else False
                more_soon = self._grows and (status.starting or is_met is not False or request is None)
                patience = min(_SECONDS_FOR_MORE if more_soon else _LAG_SECONDS, resources.timeouts.startup_seconds / 2)
                most = sizes[-1] if self._grows else self._fitting(nodes) or sizes[0]
                wanted = fit if fit and (fit >= most or waited > patience) else most
                if request is None or request.workers != wanted:
                    asked.close()
                    request = cluster.ask(resources, wanted)
                    asked.callback(request.withdraw)
                elif self._grows and is_met is False and len(sizes) > 1:
                    sizes.pop()
                elif self._grows and is_met is False and self._is_hopeless(status, nodes, free):
                    raise InputError(
                        f"Asked for {capacity.describe(resources)}. The cluster has {capacity.totals(nodes)}, and its "
                        "autoscaler says that it cannot add what is missing. Ask for less, or give the cluster a "
                        "node type with that much, and a high enough limit on its number."
                    )
                news = _waiting_for(status, is_busy=capacity.room_for(resources, nodes) >= wanted)
                if waited > resources.timeouts.startup_seconds:
                    raise no_room(resources, f" It was waiting for {news}.")
                if waited > 2 and news != told:
                    needs = capacity.describe(resources.sized(wanted))
                    left = resources.timeouts.startup_seconds - waited
                    log.info("Waiting for room for %s: for %s. Up to %.0f seconds more.", needs, told := news, left)
                self._heed()
                time.sleep(_POLL_SECONDS)

    def _is_hopeless(self, status: Status, nodes: list[capacity.Node], free: list[capacity.Node]) -> bool:
        """An autoscaler at its limit also cannot meet what would fit once other jobs have ended."""
        is_busy = capacity.room_for(self.resources, nodes) > capacity.room_for(self.resources, free)
        had_room = self._size > 0
        return status.tells and not (had_room or is_busy or status.starting or status.failures)

    def _can_add_gpus(self, resources: Resources) -> bool:
        if resources.device != "auto" or resources.accelerator_type:
            return True
        on_gpu = capacity.on_device(resources, has_gpus=True)
        log.info("No node has a GPU now. Asking the autoscaler for one.")
        request, deadline = self._cluster.ask(on_gpu, 1), time.monotonic() + _SECONDS_FOR_DEVICE
        try:
            while (is_met := request.is_granted() or request.is_met(self._cluster.status())) is None:
                if time.monotonic() > deadline:
                    break
                self._heed()
                time.sleep(_POLL_SECONDS)
        finally:
            request.withdraw()
        if not is_met:
            log.warning(
                "device: auto chose the CPU, because the autoscaler %s for %s. Set device to cpu or gpu to decide.",
                "adds no node" if is_met is False else f"gave no answer in {_SECONDS_FOR_DEVICE} seconds when asked",
                capacity.describe(on_gpu.sized(1)),
            )
        return bool(is_met)


def _waiting_for(status: Status, *, is_busy: bool) -> str:
    if status.starting:
        what = f"the autoscaler, which is starting {listing(f'{n} of {kind}' for kind, n in status.starting.items())}"
    else:
        what = "other jobs to end" if is_busy else "the autoscaler" if status.grows else "a lost node to return"
    return what + (f" (launches have failed: {listing(status.failures, 3)})" if status.failures else "")


def no_room(resources: Resources, detail: str = "") -> KeepbestError:
    return KeepbestError(
        f"The cluster had no room for {capacity.describe(resources)} within {resources.timeouts.startup_seconds:g} "
        f"seconds.{detail} Free or add nodes, ask for less, or raise timeouts.startup_seconds."
    )
