"""Running work in this process, and in further ones beside it."""

import bdb
import contextlib
import os
import tempfile
from typing import TypeVar

import torch

from keepbest.config.schema import Resources
from keepbest.errors import InputError, KeepbestError, WorkerLostError
from keepbest.executors import gpus, machine
from keepbest.executors.inline.deadline import stop_deadline
from keepbest.executors.inline.processes import Processes
from keepbest.executors.inline.rank import RankSetup, joined
from keepbest.executors.isolation import left_as_it_was
from keepbest.executors.work import classify, do
from keepbest.jobs.executor import Executor, RayData, Work
from keepbest.recipe.importing import UsersCode
from keepbest.system import logs
from keepbest.system.stopping import Stops

T = TypeVar("T")

_LAST_WORDS_SECONDS = 2


class InlineExecutor(Executor):
    def __init__(self, stops: Stops | None = None, *, may_fork: bool = True) -> None:
        super().__init__(stops)
        self._may_fork = may_fork
        self._in_new_processes = False

    def renew(self) -> None:
        self._in_new_processes = True

    def check(self, resources: Resources) -> None:
        machine.settle(resources)

    def _attempt(self, work: Work[T], code: UsersCode, resources: Resources, rows: RayData | None) -> T:
        if rows is not None:
            raise InputError(f"{code.bundle.code} reads through Ray Data, which needs Ray.")
        settled = machine.settle(resources)
        code = self.code(code.bundle) if code.has_run else code
        # A process has one default group. A caller who has one keeps it, and takes no part.
        here = not (self._in_new_processes or torch.distributed.is_initialized())
        with contextlib.ExitStack() as stack:
            stack.enter_context(code.entered())
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="keepbest-"))
            stack.enter_context(left_as_it_was())
            os.environ["KEEPBEST_SCRATCH"] = folder
            plan = RankSetup(work, code.bundle, settled, os.path.join(folder, "meeting"), _take_gpus(settled, stack))
            others = Processes(
                plan, code, range(here, settled.size), fresh=self._in_new_processes or not self._may_fork
            )
            seconds, path = settled.timeouts.stop_seconds, code.host_path()
            stack.enter_context(stop_deadline(self.stops, seconds, others.kill, path, scratch=folder, claim=self.claim))
            stack.callback(others.end)
            others.start()
            if here and not others.failures:
                _work_here(plan, code, others)
            others.wait()
            if others.failures:
                raise _first_real(others.failures)
            return others.results[0]  # type: ignore[no-any-return]


def _work_here(plan: RankSetup, code: UsersCode, others: Processes) -> None:
    with contextlib.ExitStack() as stack:
        try:
            context = stack.enter_context(joined(plan, 0, lambda **fields: logs.progress(fields)))
            result = do(plan.work, code, context, plan.resources)
            others.wait()
            others.results[0] = result
        except bdb.BdbQuit:
            raise KeyboardInterrupt from None
        except (Exception, SystemExit) as error:
            failure = classify(error, 0)
            if isinstance(failure, WorkerLostError):
                others.wait(_LAST_WORDS_SECONDS)
            raise _first_real([*others.failures, failure] if isinstance(failure, WorkerLostError) else [failure])  # noqa: B904


def _first_real(failures: list[KeepbestError]) -> KeepbestError:
    return next((failure for failure in failures if not isinstance(failure, WorkerLostError)), failures[0])


def _take_gpus(resources: Resources, stack: contextlib.ExitStack) -> list[int]:
    if resources.device != "gpu":
        return []
    names = gpus.visible()
    taken = gpus.take(names, gpus.needed(resources), resources.timeouts.startup_seconds)
    stack.callback(gpus.release, taken)
    return [names.index(taken[rank // gpus.sharing(resources)]) for rank in range(resources.size)]
