"""A training job: check it, claim the run, train on workers, record the ending."""

import contextlib
import functools
import logging
import threading
from typing import Any

from keepbest.errors import DivergedError, KeepbestError, RecipeError, StoppedError, SupersededError, WorkerLostError
from keepbest.jobs.executor import Executor
from keepbest.jobs.functions import call_function
from keepbest.jobs.preparing import Prepared, prepare_run
from keepbest.jobs.spec import TrainJob
from keepbest.recipes.importing import UsersCode
from keepbest.store.ownership import Claim
from keepbest.store.pins import pinned
from keepbest.store.runs import read_run
from keepbest.training.assignment import Assignment, Ending
from keepbest.training.attempt import train_attempt

log = logging.getLogger(__name__)

#: Trials that run side by side are threads of one driver, which has one set of modules.
importing = threading.RLock()


def train(job: TrainJob, executor: Executor) -> dict[str, Any]:
    """The result is in the store, so nothing is returned of it."""
    stops = executor.stops
    with importing, (code := executor.code(job.bundle)).entered():
        if (prepared := prepare_run(job, code)) is None:
            return {}
    with code.entered() if prepared.rows else contextlib.nullcontext(), contextlib.ExitStack() as stack:
        executor.check(prepared.config)
        stack.callback(setattr, stops, "pass_on", stops.pass_on)
        stack.callback(setattr, executor, "claim", None)
        claim = None
        try:
            with stops.held():
                claim, assignment = prepared.claim()
                stops.pass_on = functools.partial(_pass_on_stop, claim)
                executor.claim = claim.folder.uri, claim.token
            if stops.since is not None:
                raise StoppedError("Stopped.")
            if prepared.failure is not None:
                raise prepared.failure
            with pinned(prepared.parent) if prepared.parent else contextlib.nullcontext():
                ending = _on_workers(prepared, code, assignment, executor)
        except BaseException as error:
            if claim is not None:
                with stops.ignored():
                    record_failure(claim, error)
            raise
        with stops.ignored():
            run = claim.finish(ending.outcome, ending.message, ending.seconds)
    if ending.outcome == "stopped" and not ending.is_paused:
        raise StoppedError(f"{run} stopped at step {run.state.step}. Train with run={run.name} to resume.")
    return {}


def _on_workers(prepared: Prepared, code: UsersCode, assignment: Assignment, executor: Executor) -> Ending:
    work = functools.partial(train_attempt if prepared.recipe else call_function, assignment)
    try:
        return executor.run(work, code, assignment.config, prepared.rows, _is_stopped if prepared.recipe else None)
    except DivergedError as error:
        run = read_run(assignment.folder)
        kept = run and (run.best or run.latest)
        raise DivergedError(
            f"Training diverged. {error} {f'{kept} is kept' if kept else 'Nothing was saved before that'}. "
            "Try a lower learning rate or gradient clipping, under another run name."
        ) from None


def _is_stopped(ending: Ending) -> bool:
    return ending.outcome == "stopped" and not ending.is_paused


def _pass_on_stop(claim: Claim) -> bool:
    claim.request_stop()
    run = read_run(claim.folder)
    if began := run is not None and run.state.attempt > claim.state.attempt:
        log.warning("Stopping after saving the current step.")
    return began


def record_failure(claim: Claim, error: BaseException) -> None:
    """If the run is no longer this claim's, that is raised instead, since the new owner may have caused the error."""
    stopped = isinstance(error, StoppedError | KeyboardInterrupt)
    try:
        message = str(error) or ("Stopped." if stopped else repr(error))
        claim.give_up(
            "stopped" if stopped else "failed", message, is_news=isinstance(error, RecipeError | WorkerLostError)
        )
    except SupersededError as second:
        if isinstance(error, KeepbestError) and not (stopped or isinstance(error, SupersededError)):
            raise second from error
    except KeepbestError as second:
        if str(second) != str(error):
            log.warning("The failure could not be recorded in the store. %s", second)
