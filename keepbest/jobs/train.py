"""A training job: claim the run, train a recipe or call a function on the workers, and record the ending."""

import contextlib
import functools
import logging
from typing import Any

from keepbest.config.schema import Resources
from keepbest.errors import (
    DivergedError,
    InputError,
    StoppedError,
)
from keepbest.integrations.own_loop.run_writer import FlowJob, under
from keepbest.jobs.claim import Claimed, claimed
from keepbest.jobs.detached import catch_up, train_detached
from keepbest.jobs.executor import Executor
from keepbest.planning.spec import TrainJob
from keepbest.recipe.context import WorkerContext
from keepbest.recipe.importing import UsersCode
from keepbest.recipe.inspection import call_function
from keepbest.results.tensorboard.view import following
from keepbest.state.rng import seed_all
from keepbest.store.ownership import Claim, check_reachable
from keepbest.store.runs import read_run
from keepbest.system.secrets import reveal
from keepbest.training.assignment import Assignment, Ending
from keepbest.training.attempt import train_attempt

log = logging.getLogger(__name__)


def train(job: TrainJob, executor: Executor) -> dict[str, Any]:
    """Returns an empty result, since the run is in the store."""
    stops = executor.stops
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, stops, "pass_on", stops.pass_on)
        stack.callback(setattr, executor, "claim", None)
        with claimed(job, executor) as held:
            if held is None:
                return {}
            executor.claim = held.claim.folder.uri, held.claim.token
            stops.pass_on = functools.partial(_pass_on_stop, held.claim)
            if stops.since is not None:
                raise StoppedError("Stopped.")
            with following(held.claim.folder):
                ending = _on_workers(held, executor, job.validating)
        with stops.ignored():
            run = held.claim.finish(ending.outcome, ending.message, ending.seconds, ending.advice)
    if _is_stopped(ending):
        raise StoppedError(
            f"{run} stopped at step {run.state.step}. Train with run={run.name} and the same settings to resume."
        )
    return {}


def _on_workers(held: Claimed, executor: Executor, validating: Resources | None) -> Ending:
    _, assignment, code, rows = held
    is_recipe = not assignment.config.function
    work = functools.partial(train_attempt if is_recipe else _call_function, assignment)
    run_it = functools.partial(executor.run, work, code, assignment.config, rows, _is_stopped if is_recipe else None)
    try:
        with code.entered() if rows else contextlib.nullcontext():  # The driver calls the recipe's `ray_dataset`.
            if validating:
                return train_detached(held, executor, validating, run_it)
            catch_up(held, executor)
            return run_it()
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
    """Returns whether the workers have begun, and so have a step to save."""
    claim.request_stop()
    run = read_run(claim.folder)
    if began := run is not None and run.state.attempt > claim.state.attempt:
        log.warning("Stopping after saving the current step.")
    return began


def _call_function(assignment: Assignment, code: UsersCode, context: WorkerContext) -> Ending:
    """A worker runs this in place of `train_attempt` when the config names a function with a loop of its own."""
    config, peers = assignment.config, context.peers
    peers.each(lambda: check_reachable(assignment.folder, assignment.token, peers.rank))
    function, seed = code.value, assignment.start.seed or 0
    seed_all(seed, context.device)
    with under(FlowJob(assignment.folder, assignment.token, config, seed, context.progress)):
        call_function(function, reveal(config.params, "params"), config.model_dump())
    if peers.rank == 0 and not ((run := read_run(assignment.folder)) and run.state.checkpoints):
        raise InputError(
            f"{code.bundle.code} saved nothing. Call run.save(...) inside `with keepbest.open_run() as run:`."
        )
    return Ending("finished")
