"""What every worker does with a piece of work, whichever executor it belongs to."""

import contextlib
import logging
import os
import re
import traceback
from collections.abc import Iterator
from typing import TypeVar

import torch

from keepbest.config.schema import Resources
from keepbest.data.blame import with_the_error_last
from keepbest.errors import InputError, KeepbestError, RecipeError, WorkerLostError
from keepbest.executors.isolation import forget_compiled_code
from keepbest.jobs.executor import Work
from keepbest.recipe.context import WorkerContext
from keepbest.recipe.importing import UsersCode
from keepbest.recipe.tracebacks import from_users_frames, user_traceback
from keepbest.system import logs
from keepbest.system.startup import collect_as_usual

T = TypeVar("T")

# When one worker dies, the others fail inside the user's backward pass. That is no mistake of the recipe.
_LOST_PEER = re.compile(
    r"gloo.*(Connection (closed|reset)|Timed out|Read error|Broken pipe"
    r"|pair closure|Application timeout|Socket closed|connect)"
    r"|NCCL (error|communicator was aborted)|DataLoader worker \(pid.*(killed by signal|exited unexpectedly)"
    r"|Pin memory thread exited",  # On a GPU, that thread is the one that meets a dead loader process.
    re.IGNORECASE | re.DOTALL,
)


def do(work: Work[T], code: UsersCode, context: WorkerContext, resources: Resources) -> T:
    """`resources` is settled."""
    torch.set_num_threads(_threads_asked_for() or share_of_threads(resources))
    forget_compiled_code()
    with code.running(), _passing_on_logs(code.value.__module__):
        collect_as_usual()
        return work(code, context)


def share_of_threads(resources: Resources) -> int:
    return max(1, (resources.cpus_per_worker or 1) - resources.loader_workers)


def _threads_asked_for() -> int:
    """OpenMP takes a list, with a number for each level of nesting."""
    given = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if given and not given.isdecimal():
        raise InputError(f"OMP_NUM_THREADS is {given!r}. Set it to a whole number, or unset it.")
    return int(given or 0)


def backend_of(resources: Resources) -> str:
    """NCCL cannot put two ranks on one GPU."""
    automatic = "nccl" if resources.device == "gpu" and resources.gpus_per_worker == 1 else "gloo"
    return automatic if resources.backend == "auto" else resources.backend


def shares_a_core_with_gloo(resources: Resources) -> bool:
    """Gloo's threads then need `patient_threads`. One that interrupts another spins on the lock that it holds."""
    return resources.device == "cpu" and resources.cpus_per_worker == 1 and resources.size > 1


def classify(error: BaseException, rank: int, lost: tuple[type[BaseException], ...] = ()) -> KeepbestError:
    """`lost` are further kinds of error that mean another process has gone."""
    if isinstance(error, KeepbestError):
        return error
    if _broke_a_handover(error):
        return WorkerLostError(f"Worker {rank} lost a loader process as it handed over a batch.")
    if isinstance(error, (torch.distributed.DistError, *lost)) or (
        isinstance(error, RuntimeError) and _LOST_PEER.search(str(error))
    ):
        if re.search("timed out|timeout", str(error), re.IGNORECASE):
            return WorkerLostError(f"Worker {rank} waited for another for longer than timeouts.collective_seconds.")
        first, *rest = str(error).strip().splitlines() or [type(error).__name__]
        cause = rest[-4:] if "NCCL" in first else []  # Its first line has only a general code.
        return WorkerLostError(
            f"Worker {rank} lost contact with another process: {' '.join([first[-200:], *cause])[:900]}"
        )
    failure = RecipeError(f"The recipe failed on worker {rank}:\n{with_the_error_last(user_traceback(error))}")
    failure.__cause__ = from_users_frames(error)
    return failure


def _broke_a_handover(error: BaseException) -> bool:
    """A batch's memory comes over a socket. torch names a dead loader only once it is reaped, which is later."""
    modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)}
    is_cut_off = isinstance(error, ConnectionError | EOFError | FileNotFoundError)
    return is_cut_off and "multiprocessing.resource_sharer" in modules


class _ToKeepbest(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        logs.log.log(record.levelno, "%s", record.getMessage())


@contextlib.contextmanager
def _passing_on_logs(module: str) -> Iterator[None]:
    """What the user's own module logs goes to the user."""
    logger = logging.getLogger(module)
    before = logger.level, logger.handlers, logger.propagate
    if not module.startswith("keepbest."):
        logger.setLevel(logging.INFO)
        logger.handlers, logger.propagate = [*logger.handlers, _ToKeepbest()], False
    try:
        yield
    finally:
        level, logger.handlers, logger.propagate = before
        logger.setLevel(level)
