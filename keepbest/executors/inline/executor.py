"""Running work in this process, and in further ones beside it."""

import bdb
import contextlib
import os
import tempfile
import time
from typing import TypeVar

import torch

from keepbest.config.schema import Resources
from keepbest.errors import HungError, InputError, KeepbestError, StoppedError, WorkerLostError
from keepbest.executors import gpus, machine
from keepbest.executors.inline.deadline import stop_deadline
from keepbest.executors.inline.interruption import interruptible
from keepbest.executors.inline.processes import Processes, Surroundings
from keepbest.executors.inline.rank import RankSetup, joined
from keepbest.executors.isolation import free_memory, left_as_it_was
from keepbest.executors.work import classify, do
from keepbest.jobs.executor import Executor, RayData, Work
from keepbest.recipe.importing import UsersCode
from keepbest.system import logs
from keepbest.system.stopping import Stops

T = TypeVar("T")

_LAST_WORDS_SECONDS = 2
_POLL_SECONDS = 0.1


class InlineExecutor(Executor):
    def __init__(self, stops: Stops | None = None, *, may_fork: bool = True) -> None:
        super().__init__(stops)
        self._may_fork = may_fork
        self._in_new_processes = False
        #: Of one that works beside another. That one has this process, and may change its variables and its folder.
        self._aside: Surroundings | None = None

    def renew(self) -> None:
        self._in_new_processes = True

    def check(self, resources: Resources, beside: Resources | None = None) -> None:
        machine.settle_together(resources, beside)

    def beside(self) -> Executor:
        other = InlineExecutor()
        other._in_new_processes, other._aside = True, Surroundings.now()
        return other

    def _attempt(self, work: Work[T], code: UsersCode, resources: Resources, rows: RayData | None) -> T:
        if rows is not None:
            raise InputError(f"{code.bundle.code} reads through Ray Data, which needs Ray.")
        settled = machine.settle(resources)
        names = gpus.visible() if settled.device == "gpu" else []
        # A process has one default group, so a caller who has one takes no part. Nor does one who sees several GPUs:
        # libraries would take those of other jobs, and NCCL ends or holds up a process whose peer has failed.
        here = not (self._in_new_processes or torch.distributed.is_initialized() or len(names) > 1)
        with contextlib.ExitStack() as stack:
            if not self._aside:
                code = self.code(code.bundle) if code.has_run else code
                stack.enter_context(code.entered())
                stack.enter_context(left_as_it_was())
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="keepbest-"))
            taken = gpus.take(names, gpus.needed(settled), settled.timeouts.startup_seconds) if names else []
            stack.callback(gpus.release, taken)
            if here:
                os.environ["KEEPBEST_SCRATCH"] = folder
            variables, start = self._aside or Surroundings.now()
            own = {"KEEPBEST_SCRATCH": folder} | ({"CUDA_VISIBLE_DEVICES": ",".join(taken)} if taken else {})
            plan = RankSetup(work, code.bundle, settled, os.path.join(folder, "meeting"), len(taken))
            fresh = None if here and self._may_fork else Surroundings({**variables, **own}, start)
            others = Processes(plan, code, range(here, settled.size), fresh)
            seconds, path = settled.timeouts.stop_seconds, code.host_path()
            stack.enter_context(stop_deadline(self.stops, seconds, others.kill, path, scratch=folder, claim=self.claim))
            stack.callback(others.end)
            others.start()
            if here and not others.failures:
                _work_here(plan, code, others)
            self._wait_for(others, seconds)
            if not others.failures:
                return others.results[0]  # type: ignore[no-any-return]
            failure = _first_real(others.failures)
        if isinstance(failure, HungError):  # Whatever it hung on, such as a lock, may still be in this process.
            self.renew()
            free_memory()
        raise failure

    def _wait_for(self, others: Processes, stop_seconds: float) -> None:
        has_paused = False
        while not others.wait(_POLL_SECONDS):
            if self._aside and self.stops.since is not None and time.monotonic() > self.stops.since + stop_seconds:
                raise StoppedError("Stopped.")
            if self.pause.is_set() and not has_paused:
                has_paused = True
                others.pause()


def _work_here(plan: RankSetup, code: UsersCode, others: Processes) -> None:
    """Its outcome joins those of the others."""
    with interruptible(others) as abandon, contextlib.ExitStack() as stack:
        try:
            context = stack.enter_context(
                joined(plan, 0, progress=lambda **fields: logs.progress(fields), abandon=abandon)
            )
            result = do(plan.work, code, context, plan.resources)
            others.wait()
            others.results[0] = result
        except bdb.BdbQuit:
            raise KeyboardInterrupt from None
        except (Exception, SystemExit) as error:
            if not isinstance(failure := classify(error, 0), WorkerLostError):
                raise failure  # noqa: B904
            others.wait(_LAST_WORDS_SECONDS)
            others.fail(failure)


def _first_real(failures: list[KeepbestError]) -> KeepbestError:
    return next((failure for failure in failures if not isinstance(failure, WorkerLostError)), failures[0])
