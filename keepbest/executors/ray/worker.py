"""What runs on each Ray worker: one piece of work after another, each with its own modules and freed memory."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import os
import pickle
import sys
import threading
import traceback
from dataclasses import dataclass
from typing import Any

import ray.train
import ray.train.torch
import torch
from threadpoolctl import threadpool_limits

from keepbest.config.schema import Resources
from keepbest.distributed.peers import Peers
from keepbest.errors import HungError, InputError, KeepbestError, WorkerLostError
from keepbest.executors import gpus
from keepbest.executors.isolation import free_memory, left_as_it_was
from keepbest.executors.work import classify, do, share_of_threads, shares_a_core_with_gloo
from keepbest.jobs.executor import Work
from keepbest.recipe.context import Stream, WorkerContext
from keepbest.recipe.importing import UsersCode
from keepbest.recipe.source import Bundle
from keepbest.system import devices, events
from keepbest.system.events import Throttle
from keepbest.system.secrets import redact

DONE, ABORT = "done", "abort"

_LOST = (ray.exceptions.RayActorError, ray.exceptions.ObjectLostError)


@dataclass(frozen=True)
class Parcel:
    name: str  # Of the event that follows a worker's last line of output.
    work: Work[Any]
    bundle: Bundle
    resources: Resources
    streams: dict[str, list[Stream]]  # By split, then by rank.


def serve(mailbox: Any, resources: Resources, preemptible: bool, trains: bool) -> None:
    rank = ray.train.get_context().get_world_rank()
    channel = events.Channel(sys.stdout)
    channel.listen_to("keepbest")
    pause = threading.Event()
    if rank == 0:
        mailbox.until_paused.remote().future().add_done_callback(lambda told: None if told.exception() else pause.set())

    def abandon(error: HungError, _: threading.Event) -> None:
        """No thread can interrupt the one that hangs. Ray ends the other workers once this one has died."""
        ray.get(mailbox.report.remote(rank, pickle.dumps(("failure", events.describe_error(error)))))
        os._exit(1)

    find_context = functools.cache(lambda: _find_context(resources, channel, preemptible, pause=pause, abandon=abandon))
    if trains:
        import torch._dynamo  # noqa: F401  Every optimizer imports it, and it is quicker before the collector wakes.

    for number in itertools.count():
        posted = ray.get(mailbox.take.remote(number))
        if posted == DONE:
            return
        if posted == ABORT:  # Ray ends the others, who may be waiting for this one, only after a failure.
            raise RuntimeError(events.encode("aborted"))
        parcel: Parcel = ray.get(posted[0])
        channel.filters = [throttle := Throttle(channel)]
        printed = _Printed(channel, throttle, f"[worker {rank}] " if resources.size > 1 else "")
        try:
            with contextlib.redirect_stdout(printed), left_as_it_was():
                result = _work_on(parcel, find_context(), number)
            outcome = ("result", result if rank == 0 else None)
        except BaseException as error:
            print(redact(traceback.format_exc()), file=sys.stderr)
            outcome = ("failure", events.describe_error(classify(error, rank, _LOST)))
        printed.write("\n")
        throttle.close()
        channel.send("end", attempt=parcel.name)
        ray.get(mailbox.report.remote(rank, pickle.dumps(outcome)))
        result = outcome = parcel = None  # type: ignore[assignment]
        free_memory()


def _work_on(parcel: Parcel, context: WorkerContext, number: int) -> Any:
    resources, rank = parcel.resources, context.peers.rank
    streams = {split: parts[rank] for split, parts in parcel.streams.items()}
    context = dataclasses.replace(
        context, strategy=resources.strategy, loader_workers=resources.loader_workers, streams=streams
    )
    if os.environ.get("OMP_NUM_THREADS") == str(resources.cpus_per_worker):  # Ray sets this where the user has not.
        os.environ["OMP_NUM_THREADS"] = str(share_of_threads(resources))
        # A worker that is a fork had loaded NumPy before Ray set the variable.
        threadpool_limits(share_of_threads(resources), "blas")
    with contextlib.closing(UsersCode(parcel.bundle)) as code, code.entered():
        try:
            _ = code.value
        except KeepbestError as error:
            if number:  # Code that registers itself with a library may refuse to do so twice.
                raise WorkerLostError(f"Worker {rank} could not import the recipe a second time.") from error
            raise
        return do(parcel.work, code, context, resources)


def _find_context(resources: Resources, channel: events.Channel, preemptible: bool, **means: Any) -> WorkerContext:
    device = devices.CPU
    if resources.device == "gpu":
        if trouble := gpus.trouble_here():
            raise InputError(
                f"Ray gave this worker GPU {', '.join(map(str, ray.get_gpu_ids()))}, but torch {torch.__version__} "
                f"cannot use CUDA. {trouble}, or set device=cpu."
            )
        device = ray.train.torch.get_device()
        devices.make_current(device)
    return WorkerContext(
        device,
        Peers.of_world(resources.timeouts.collective_seconds, patient=shares_a_core_with_gloo(resources)),
        progress=functools.partial(channel.send, "progress"),
        preempted=lambda: preemptible and ray.train.get_preemption_info() is not None,
        **means,
    )


class _Printed:
    """The recipe's own `print`, which people expect to see."""

    def __init__(self, channel: events.Channel, throttle: Throttle, prefix: str) -> None:
        self._throttle = throttle
        self._channel, self._prefix, self._partial, self._stream = channel, prefix, "", sys.stdout

    def write(self, text: str) -> int:
        *lines, self._partial = (self._partial + text).split("\n")
        for line in filter(None, lines):
            if self._throttle.admits(message := self._prefix + line[:10_000]):
                self._channel.send("log", level=logging.INFO, message=message)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
