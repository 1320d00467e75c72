"""An evaluation job: score a checkpoint, and keep the result. A comparison is several on the same workers."""

import dataclasses
import functools
import logging
from collections.abc import Iterator
from typing import Any

from keepbest.config.params import settle_params
from keepbest.errors import InputError, KeepbestError, RecipeError
from keepbest.evaluation.task import Task, evaluate_checkpoint
from keepbest.jobs.executor import Executor, RayData
from keepbest.jobs.spec import CheckpointJob, CompareJob, EvaluateJob, Side
from keepbest.recipes.inspection import load_recipe, take_snapshot, uses_ray_data
from keepbest.recipes.recipe import Recipe
from keepbest.store import resolution
from keepbest.store.evaluations import find_evaluations, keep_evaluation
from keepbest.system.provenance import warn_of_other_versions

log = logging.getLogger(__name__)

Result = dict[str, Any]


def settled_params(job: CheckpointJob, recipe: type[Recipe]) -> dict[str, Any]:
    foreign = set(job.inherited) - set(recipe.Params.model_fields)
    return settle_params(recipe.Params, {k: v for k, v in job.params.items() if k not in foreign}, job.origins)


def task_of(job: CheckpointJob, recipe: type[Recipe]) -> Task:
    params = settled_params(job, recipe)
    snapshot = take_snapshot(recipe, params) if job.snapshot is None else job.snapshot
    return Task(job.checkpoint, params, snapshot, job.resources.split, job.resources.batch_size or 1)


def evaluate(job: EvaluateJob, executor: Executor) -> Result:
    code = executor.code(job.bundle)
    with code.entered():
        recipe = load_recipe(code, job.needs)
        task, checkpoint = task_of(job, recipe), resolution.follow(job.checkpoint)
        warn_of_other_versions(checkpoint.start.packages, str(checkpoint))
        found = [] if job.force else find_evaluations(checkpoint, task.split, task.params, job.bundle.code.digest)
        task = dataclasses.replace(task, known=tuple(stored.record for stored in found))
        executor.check(job.resources)
        rows = RayData(task.params, [task.split], task.batch_size) if uses_ray_data(recipe) else None
        scored = executor.run(functools.partial(evaluate_checkpoint, task), code, job.resources, rows)
    if scored.record is None:
        log.info("%s was scored before with this code on this data; --force scores it again.", checkpoint)
        stored = next(stored for stored in found if stored.record.id == scored.reused)
    else:
        stored = keep_evaluation(checkpoint.run, scored.record.but(flow_run=job.flow_run, user=job.user), scored.table)
    return {"folder": stored.folder.uri, "reused": scored.record is None, "snapshot": task.snapshot}


def compare(job: CompareJob, executor: Executor) -> Result:
    """Each side's result under each code that can score it, all on the first one's snapshot of the data."""
    sides: list[dict[str, Result]] = []
    for side in job.sides:
        snapshot = next(iter(sides[0].values()))["snapshot"] if sides else None
        sides.append(_under_each_code(side, {"snapshot": snapshot, "flow_run": job.flow_run}, executor))
    return {"sides": sides}


def _under_each_code(side: Side, shared: dict[str, Any], executor: Executor) -> dict[str, Result]:
    found: dict[str, Result] = {}
    failures: list[KeepbestError] = [InputError(side.trouble)] if side.trouble else []
    if side.current is not None:
        try:
            found["current"] = evaluate(side.current.but(**shared), executor)
            shared = shared | {"snapshot": found["current"]["snapshot"]}
        except (InputError, RecipeError) as error:
            failures.append(error)
    if side.stored and (result := next(_with_own_copy(side.stored.but(**shared), executor, failures), None)):
        found["stored"] = result
    if not found:
        raise failures[0]
    if failures and len(found) == 1:
        unable = "The current recipe" if "stored" in found else "The copy of the recipe that its run keeps"
        log.warning("%s cannot score %s, so only the other counts. %s", unable, side.name, failures[0])
    return found


def _with_own_copy(job: EvaluateJob, executor: Executor, failures: list[KeepbestError]) -> Iterator[Result]:
    """Ways to its own code's score, best first: on the shared snapshot, on one of its own, or as it was once scored."""
    for snapshot in [None] if job.snapshot is None else [job.snapshot, None]:
        try:
            yield evaluate(job.but(snapshot=snapshot), executor)
        except (InputError, RecipeError) as error:
            failures.append(error)
    checkpoint = resolution.follow(job.checkpoint)
    for known in find_evaluations(checkpoint, job.resources.split, checkpoint.params, job.bundle.code.digest):
        if all(known.record.opened.get(path, was) == was for path, was in job.bundle.opened.items()):
            log.warning("The copy of its recipe cannot score %s now, so its earlier score counts.", checkpoint)
            yield {"folder": known.folder.uri, "reused": True, "snapshot": known.record.snapshot}
