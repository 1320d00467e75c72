"""A training job: admit it, claim the run, train on workers, record the ending."""

import contextlib
import functools
import logging
from typing import Any

from keepbest.errors import DivergedError, KeepbestError, StoppedError, SupersededError
from keepbest.executors.ray import capacity, cluster, worker
from keepbest.executors.ray.streams import Sources, Streams, of_rank, uses_ray_data
from keepbest.executors.ray.trainer import Work, run_on_workers
from keepbest.jobs.functions import call_function
from keepbest.jobs.preparing import checked_recipe, prepare_run
from keepbest.jobs.spec import TrainJob
from keepbest.launch.control import Control
from keepbest.recipes.recipe import Recipe, WorkerContext
from keepbest.recipes.source import Bundle
from keepbest.store.ownership import Claim
from keepbest.store.pins import pinned
from keepbest.store.runs import read_run
from keepbest.system.events import Channel
from keepbest.training.assignment import Assignment, Ending, Surroundings
from keepbest.training.attempt import train_attempt

log = logging.getLogger(__name__)


def train(job: TrainJob, control: Control) -> dict[str, Any]:
    prepared = prepare_run(job)
    if prepared is None:
        return {}
    cluster.check_early(prepared.config)
    with control.finishing():
        claim, assignment = prepared.claim()
        control.pass_on_stop = functools.partial(_pass_on_stop, claim)
        control.on_failure = functools.partial(_record_failure, claim)
    with pinned(prepared.parent) if prepared.parent else contextlib.nullcontext():
        ending = _train_on_workers(job, prepared.recipe, assignment, control)
    with control.finishing():
        run = claim.finish(ending.outcome, ending.message, ending.seconds)
        control.on_failure = lambda error: None
        if ending.outcome == "stopped":
            control.fail(StoppedError(f"{run} stopped at step {run.state.step}. Train with run={run.name} to resume."))
        control.exit_with({})


def check(job: TrainJob, control: Control) -> dict[str, Any]:
    recipe, _ = checked_recipe(job)
    return {"description": capacity.describe(cluster.connect(job, control, uses_ray_data=uses_ray_data(recipe)))}


def _train_on_workers(job: TrainJob, recipe: type[Recipe] | None, assignment: Assignment, control: Control) -> Ending:
    config = assignment.config
    resources = cluster.connect(job, control, uses_ray_data=uses_ray_data(recipe))
    sources = Sources(recipe, job.bundle.code, config.params, ["train", "val"] if config.validates else ["train"])

    def prepare() -> Work[Ending]:
        if recipe is None:
            return functools.partial(call_function, job.bundle, assignment)
        streams = sources.for_training(resources.workers, config.batch_size)
        return functools.partial(_train_on_worker, job.bundle, assignment, streams, not cluster.is_embedded())

    try:
        return run_on_workers(prepare, resources, control)
    except DivergedError as error:
        run = read_run(assignment.folder)
        kept = run and (run.best or run.latest)
        raise DivergedError(
            f"Training diverged. {error} {f'{kept} is kept' if kept else 'Nothing was saved before that'}. "
            "Try a lower learning rate or gradient clipping, under another run name."
        ) from None


def _train_on_worker(
    bundle: Bundle,
    assignment: Assignment,
    streams: Streams,
    preemptible: bool,
    context: WorkerContext,
    channel: Channel,
) -> Ending:
    import torch._dynamo  # noqa: F401  Every optimizer imports it, and it is quicker now than later.

    recipe = worker.import_for_worker(bundle, channel)
    preempted = worker.preempted if preemptible else lambda: False
    surroundings = Surroundings(
        functools.partial(channel.send, "progress"), preempted, of_rank(streams, context.peers.rank)
    )
    return train_attempt(recipe, assignment, context, surroundings)


def _pass_on_stop(claim: Claim) -> bool:
    claim.request_stop()
    run = read_run(claim.folder)
    return run is not None and run.state.attempt > claim.state.attempt


def _record_failure(claim: Claim, error: KeepbestError) -> None:
    with contextlib.suppress(SupersededError):
        claim.give_up("stopped" if isinstance(error, StoppedError) else "failed", str(error))
