"""An evaluation job: score a checkpoint, and keep the result. A comparison is several on the same workers."""

import dataclasses
import functools
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from keepbest.config.params import settle_params
from keepbest.config.schema import Resources
from keepbest.errors import InputError, KeepbestError, OtherResultsError, RecipeError
from keepbest.evaluation.evaluate import Scored, evaluate_checkpoint, recognize
from keepbest.evaluation.restore import Task
from keepbest.integrations.scorers.script import load_scorer, scorer_for
from keepbest.jobs.executor import Executor, RayData
from keepbest.planning.code import is_own_code
from keepbest.planning.spec import CheckpointJob, CompareJob, EvaluateJob, Side, SuiteJob
from keepbest.recipe.base import Recipe
from keepbest.recipe.importing import UsersCode
from keepbest.recipe.inspection import take_snapshot, uses_ray_data
from keepbest.results.wording import CODE_NAMES
from keepbest.store import resolution
from keepbest.store.evaluations import StoredEvaluation, find_evaluations, keep_evaluation
from keepbest.system.provenance import warn_of_other_versions
from keepbest.system.secrets import alike

log = logging.getLogger(__name__)

Result = dict[str, Any]

_SECONDS_TO_START_WORKERS = 30  # Worth paying for a split that one process would take that much longer to read.


def settled_params(job: CheckpointJob, recipe: type[Recipe]) -> dict[str, Any]:
    takes_any = recipe.Params.model_config.get("extra") == "allow"
    foreign = set() if takes_any else set(job.inherited) - set(recipe.Params.model_fields)
    return settle_params(recipe.Params, {k: v for k, v in job.params.items() if k not in foreign}, job.origins)


def task_of(job: CheckpointJob, recipe: type[Recipe]) -> Task:
    params = settled_params(job, recipe)
    snapshot = take_snapshot(recipe, params, job.as_of) if job.snapshot is None else job.snapshot
    asked = job.resources
    return Task(
        job.checkpoint,
        params,
        snapshot,
        job.as_of,
        asked.split,
        asked.batch_size or 1,
        has_own_params=alike(params, job.own_params),
        slices=job.slices,
        group_by=job.group_by,
        accepts_state=bool(asked.accept),
    )


def earlier_results(job: EvaluateJob, params: Mapping[str, Any]) -> list[StoredEvaluation]:
    """Those that may still hold, which only running the recipe can tell."""
    if job.force:
        return []
    found = find_evaluations(resolution.follow(job.checkpoint), job.resources.split, params, job.bundle.code.digest)
    asked = (job.show_examples, bool(job.resources.accept), job.group_by)
    # One without `reasons` may have taken an undefined score for 0, or a query's rows for independent.
    sound = (stored for stored in found if stored.record.reasons is not None)
    return [
        one for one in sound if (one.record.shows_examples, bool(one.record.accepted), one.record.group_by) == asked
    ]


def evaluate(job: EvaluateJob, executor: Executor) -> Result:
    code = executor.code(job.bundle)
    with code.entered():
        recipe = load_scorer(code, job.needs)
        task, checkpoint = task_of(job, recipe), resolution.follow(job.checkpoint)
        warn_of_other_versions(checkpoint.start.packages, str(checkpoint))
        found = earlier_results(job, task.params)
        known = tuple(stored.record for stored in found if set(stored.record.sliced_by) >= set(job.slices))
        if job.needs_slices:
            known = tuple(record for record in known if record.slices.keys() >= set(job.slices))
            known = tuple(record for record in known if record.groups or not job.group_by)
        task = dataclasses.replace(
            task,
            known=known,
            recipe_of=scorer_for,
            needs_slices=job.needs_slices,
            show_examples=job.show_examples,
            is_as_trained=task.has_own_params and is_own_code(checkpoint, job.bundle),
        )
        executor.check(job.resources)
        rows = RayData(task.params, [task.split], task.batch_size) if uses_ray_data(recipe) else None
        scored = _recognized(task, code, job.resources, executor) or executor.run(
            functools.partial(evaluate_checkpoint, task), code, job.resources, rows
        )
    if scored.record is None:
        log.info("%s was scored before with this code on this data, so that result is used.", checkpoint)
        stored = next(stored for stored in found if stored.record.id == scored.reused)
    else:
        stored = keep_evaluation(
            checkpoint.run, scored.record.but(flow_run=job.flow_run, user=job.user), scored.table, scored.inputs
        )
    return {
        "folder": stored.folder.uri,
        "reused": scored.record is None,
        "snapshot": task.snapshot,
        "data": stored.record.data,
    }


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
    rounds = [_round(job, None, executor)]
    if job.on_both and len(job.sides) > 1 and (snapshot := _other_data(job, rounds[0], executor)) is not None:
        log.info("The two runs choose other data, so both are scored on that of %s too.", job.sides[1].name)
        rounds.append(_round(job, snapshot, executor))
    return {"rounds": rounds}


def _round(job: CompareJob, snapshot: Any, executor: Executor) -> list[dict[str, Result]]:
    sides: list[dict[str, Result]] = []
    for side in job.sides:
        shared = {"snapshot": snapshot, "flow_run": job.flow_run}
        sides.append(_under_each_code(side, shared, executor, may_look_itself=bool(sides)))
        snapshot = next(iter(sides[0].values()))["snapshot"]
    return sides


def _under_each_code(
    side: Side, shared: dict[str, Any], executor: Executor, *, may_look_itself: bool
) -> dict[str, Result]:
    """Code that cannot read another's snapshot takes its own, if it `may_look_itself`. Pairing shows what it saw."""
    found: dict[str, Result] = {}
    for code, job in side.jobs.items():
        snapshots = [shared["snapshot"], *[None] * (may_look_itself and shared["snapshot"] is not None)]
        result = _first_that_works([job.but(**shared | {"snapshot": one}) for one in snapshots], executor)
        if not isinstance(result, KeepbestError):
            found[code] = result
        elif not found:
            raise InputError(side.unscored(result)) if side.is_champion else result
        else:
            log.info("%s cannot be scored with %s, so only its own counts. %s", side.name, CODE_NAMES[code], result)
    return found


def _first_that_works(jobs: Sequence[EvaluateJob], executor: Executor) -> Result | KeepbestError:
    """Or else the first one's error, where that is the code's own."""
    failures: list[KeepbestError] = []
    for job in jobs:
        try:
            return evaluate(job, executor)
        except OtherResultsError:
            raise
        except (InputError, RecipeError) as error:
            failures.append(error)
    return failures[0]


def _other_data(job: CompareJob, first: list[dict[str, Result]], executor: Executor) -> Any:
    """The second side's own snapshot, if it gives other examples than the first round's. Otherwise None."""
    own, scored = next(iter(job.sides[1].jobs.values())), next(iter(first[1].values()))
    try:
        with (code := executor.code(own.bundle)).entered():
            snapshot = task_of(own, load_scorer(code, own.needs)).snapshot
        if snapshot is None or snapshot == scored["snapshot"]:
            return None
        result = evaluate(own.but(snapshot=snapshot, flow_run=job.flow_run), executor)
    except OtherResultsError:
        raise
    except (InputError, RecipeError) as error:
        log.warning(
            "The data that %s itself would choose cannot be read, so it does not count. %s", job.sides[1].name, error
        )
        return None
    return snapshot if result["data"] != scored["data"] else None
