"""An evaluation job: score a checkpoint, and keep the result. A comparison is several on the same workers."""

import dataclasses
import functools
import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

from keepbest.config.params import settle_params
from keepbest.config.schema import Resources
from keepbest.errors import InputError, KeepbestError, OtherResultsError, RecipeError
from keepbest.evaluation.evaluate import Scored, Task, evaluate_checkpoint, recognize
from keepbest.jobs.executor import Executor, RayData
from keepbest.planning.jobs import is_own_code
from keepbest.planning.spec import CheckpointJob, CompareJob, EvaluateJob, Side, SuiteJob
from keepbest.recipe.base import Recipe
from keepbest.recipe.importing import UsersCode
from keepbest.recipe.inspection import load_recipe, take_snapshot, uses_ray_data
from keepbest.store import resolution
from keepbest.store.evaluations import StoredEvaluation, find_evaluations, keep_evaluation
from keepbest.system.provenance import warn_of_other_versions
from keepbest.system.secrets import alike

log = logging.getLogger(__name__)

Result = dict[str, Any]

_SECONDS_TO_START_WORKERS = 30  # Worth paying for a split that one process would take that much longer to read.


def settled_params(job: CheckpointJob, recipe: type[Recipe]) -> dict[str, Any]:
    foreign = set(job.inherited) - set(recipe.Params.model_fields)
    return settle_params(recipe.Params, {k: v for k, v in job.params.items() if k not in foreign}, job.origins)


def task_of(job: CheckpointJob, recipe: type[Recipe]) -> Task:
    params = settled_params(job, recipe)
    snapshot = take_snapshot(recipe, params) if job.snapshot is None else job.snapshot
    asked = job.resources
    return Task(job.checkpoint, params, snapshot, asked.split, asked.batch_size or 1, accepts_state=bool(asked.accept))


def earlier_results(job: EvaluateJob, params: Mapping[str, Any]) -> list[StoredEvaluation]:
    """Those that may still hold, which only running the recipe can tell."""
    if job.force:
        return []
    found = find_evaluations(resolution.follow(job.checkpoint), job.resources.split, params, job.bundle.code.digest)
    asked = (job.show_examples, bool(job.resources.accept))
    return [stored for stored in found if (stored.record.shows_examples, bool(stored.record.accepted)) == asked]


def evaluate(job: EvaluateJob, executor: Executor) -> Result:
    code = executor.code(job.bundle)
    with code.entered():
        recipe = load_recipe(code, job.needs)
        task, checkpoint = task_of(job, recipe), resolution.follow(job.checkpoint)
        warn_of_other_versions(checkpoint.start.packages, str(checkpoint))
        found = earlier_results(job, task.params)
        known = tuple(stored.record for stored in found if set(stored.record.sliced_by) >= set(job.slices))
        if job.needs_slices:
            known = tuple(record for record in known if record.slices.keys() >= set(job.slices))
        task = dataclasses.replace(
            task,
            known=known,
            slices=job.slices,
            needs_slices=job.needs_slices,
            show_examples=job.show_examples,
            is_as_trained=alike(task.params, checkpoint.params) and is_own_code(checkpoint, job.bundle),
        )
        executor.check(job.resources)
        rows = RayData(task.params, [task.split], task.batch_size) if uses_ray_data(recipe) else None
        scored = _recognized(task, code, job.resources, executor) or executor.run(
            functools.partial(evaluate_checkpoint, task), code, job.resources, rows
        )
    if scored.record is None:
        log.info("%s was scored before with this code on this data; --force scores it again.", checkpoint)
        stored = next(stored for stored in found if stored.record.id == scored.reused)
    else:
        stored = keep_evaluation(
            checkpoint.run, scored.record.but(flow_run=job.flow_run, user=job.user), scored.table, scored.inputs
        )
    return {"folder": stored.folder.uri, "reused": scored.record is None, "snapshot": task.snapshot}


def _recognized(task: Task, code: UsersCode, resources: Resources, executor: Executor) -> Scored | None:
    if not task.known or task.known[0].seconds * (resources.sizes[-1] - 1) > _SECONDS_TO_START_WORKERS:
        return None
    share = dataclasses.replace(task, batch_size=math.ceil(task.batch_size / resources.sizes[-1]))
    reused = executor.try_without_workers(functools.partial(recognize, share), code, resources)
    return Scored(reused) if reused else None


def suite(job: SuiteJob, executor: Executor) -> Result:
    """Those with the same code and parameters share one snapshot of the data."""
    results, snapshots = [], dict[str, Any]()
    for number, part in enumerate(job.parts, 1):
        log.info("%d of %d: %s on %s", number, len(job.parts), resolution.follow(part.checkpoint), part.resources.split)
        kind = repr((part.bundle.code.digest, part.params))
        results.append(evaluate(part.but(snapshot=snapshots.get(kind), flow_run=job.flow_run), executor))
        snapshots[kind] = results[-1]["snapshot"]
    return {"parts": results}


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
        except OtherResultsError:
            raise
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
        except OtherResultsError:
            raise
        except (InputError, RecipeError) as error:
            failures.append(error)
    checkpoint = resolution.follow(job.checkpoint)
    for known in find_evaluations(checkpoint, job.resources.split, checkpoint.params, job.bundle.code.digest):
        if known.record.accepted and not job.resources.accept:
            continue
        if all(known.record.opened.get(path, was) == was for path, was in job.bundle.opened.items()):
            log.warning("The copy of its recipe cannot score %s now, so its earlier score counts.", checkpoint)
            yield {"folder": known.folder.uri, "reused": True, "snapshot": known.record.snapshot}
