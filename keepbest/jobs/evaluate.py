"""An evaluation job: score a checkpoint, and keep the result."""

import dataclasses
import functools
import logging
from typing import Any

from keepbest.evaluation.task import Scored, Task, candidates, evaluate_checkpoint
from keepbest.executors.ray import cluster, worker
from keepbest.executors.ray.streams import Sources, Streams, of_rank, uses_ray_data
from keepbest.executors.ray.trainer import Work, run_on_workers
from keepbest.jobs.spec import EvaluateJob
from keepbest.launch.control import Control
from keepbest.recipes.inspection import load_recipe
from keepbest.recipes.recipe import WorkerContext
from keepbest.recipes.source import Bundle
from keepbest.store import resolution
from keepbest.store.evaluations import keep_evaluation
from keepbest.system.events import Channel

log = logging.getLogger(__name__)


def evaluate(job: EvaluateJob, control: Control) -> dict[str, Any]:
    recipe = load_recipe(job.bundle, ["dataset", "eval_step"])
    task = Task.of(job, recipe)
    checkpoint = resolution.follow(job.checkpoint)
    known = {} if job.force else candidates(checkpoint, task)
    task = dataclasses.replace(task, known=tuple(stored.record for stored in known.values()))

    resources = cluster.connect(job, control, uses_ray_data=uses_ray_data(recipe))
    sources = Sources(recipe, task.code, task.params, [task.split])

    def prepare() -> Work[Scored]:
        streams = sources.for_scoring(resources.workers, task.batch_size)
        return functools.partial(_evaluate_on_worker, job.bundle, task, streams)

    scored = run_on_workers(prepare, resources, control)
    if scored.record is None:
        log.info("%s was scored before with this code on this data; --force scores it again.", checkpoint)
        return {"folder": known[str(scored.reused)].folder.uri, "reused": True, "snapshot": task.snapshot}
    stored = keep_evaluation(checkpoint.run, scored.record.but(flow_run=job.flow_run, user=job.user), scored.table)
    return {"folder": stored.folder.uri, "reused": False, "snapshot": task.snapshot}


def _evaluate_on_worker(
    bundle: Bundle, task: Task, streams: Streams, context: WorkerContext, channel: Channel
) -> Scored:
    recipe = worker.import_for_worker(bundle, channel)
    stream = of_rank(streams, context.peers.rank).get(task.split)
    return evaluate_checkpoint(recipe, task, context, functools.partial(channel.send, "progress"), stream)
