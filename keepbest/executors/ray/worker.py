"""What runs on each Ray worker: it finds its place, does the work, and says what kind of failure it had."""

import contextlib
import logging
import re
import sys
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import ray.train
import ray.train.torch
import torch

from keepbest.config.schema import Resources
from keepbest.distributed.peers import Peers
from keepbest.errors import InputError, KeepbestError, RecipeError, WorkerLostError
from keepbest.recipes.importing import import_code, user_traceback
from keepbest.recipes.recipe import WorkerContext
from keepbest.recipes.source import Bundle
from keepbest.system import events
from keepbest.system.startup import collect_as_usual

T = TypeVar("T")

# When one worker dies, the others fail inside the user's backward pass. That is no mistake of the recipe.
_LOST_PEER = re.compile(
    r"gloo.*(Connection (closed|reset)|Timed out|Read error|Broken pipe"
    r"|pair closure|Application timeout|Socket closed|connect)"
    r"|NCCL (error|communicator was aborted)|DataLoader worker \(pid.*(killed by signal|exited unexpectedly)",
    re.IGNORECASE | re.DOTALL,
)


def work_as_worker(work: Callable[[WorkerContext, events.Channel], T], resources: Resources, attempt: str) -> T:
    rank = ray.train.get_context().get_world_rank()
    channel = events.Channel(sys.stdout)
    channel.listen_to("keepbest")
    printed = _Printed(channel, f"[worker {rank}] " if resources.workers > 1 else "")
    try:
        with contextlib.redirect_stdout(printed):
            return work(_find_place(resources), channel)
    except BaseException as error:
        traceback.print_exc()
        # As text, which survives whatever Ray wraps an exception in. Ray also prints it, so it must not be
        # the "error" event by which a driver ends.
        raise RuntimeError(events.encode("failure", **events.describe_error(classify(error, rank)))) from None
    finally:
        printed.write("\n")
        channel.send("end", attempt=attempt)


def classify(error: BaseException, rank: int) -> KeepbestError:
    if isinstance(error, KeepbestError):
        return error
    lost = torch.distributed.DistError, ray.exceptions.RayActorError, ray.exceptions.ObjectLostError
    if isinstance(error, lost) or (isinstance(error, RuntimeError) and _LOST_PEER.search(str(error))):
        if re.search("timed out|timeout", str(error), re.IGNORECASE):
            return WorkerLostError(f"Worker {rank} waited for another for longer than timeouts.collective_seconds.")
        return WorkerLostError(f"Worker {rank} lost contact with another process: {str(error).splitlines()[0][-200:]}")
    return RecipeError(f"The recipe failed on worker {rank}:\n{user_traceback(error)}")


def import_for_worker(bundle: Bundle, channel: events.Channel) -> Any:
    """The last of a worker's big imports. What the user's own module logs goes to the user."""
    code = import_code(bundle)
    channel.listen_to(code.__module__)
    collect_as_usual()
    return code


def preempted() -> bool:
    return ray.train.get_preemption_info() is not None


def _find_place(resources: Resources) -> WorkerContext:
    device = torch.device("cpu")
    if resources.device == "gpu":
        if not torch.cuda.is_available():
            raise InputError(
                f"Ray gave this worker GPU {', '.join(map(str, ray.get_gpu_ids()))}, but torch {torch.__version__} "
                "cannot use CUDA. Install a CUDA build of torch on the cluster's nodes, or set device=cpu."
            )
        device = ray.train.torch.get_device()
        torch.cuda.set_device(device)
    torch.set_num_threads(max(1, (resources.cpus_per_worker or 1) - resources.loader_workers))
    peers = Peers.of_world(resources.timeouts.collective_seconds)
    return WorkerContext(device, peers, resources.strategy, resources.loader_workers)


class _Printed:
    """The recipe's own `print`, which people expect to see."""

    def __init__(self, channel: events.Channel, prefix: str) -> None:
        self._channel, self._prefix, self._partial, self._stream = channel, prefix, "", sys.stdout

    def write(self, text: str) -> int:
        *lines, self._partial = (self._partial + text).split("\n")
        for line in filter(None, lines):
            self._channel.send("log", level=logging.INFO, message=self._prefix + line[:10_000])
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
