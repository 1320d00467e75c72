"""An averaging job: claim the new run, and have one worker fill it."""

import functools
import time
from typing import Any

from keepbest.jobs.claim import record_failure
from keepbest.jobs.evaluate import task_of
from keepbest.jobs.executor import Executor, RayData
from keepbest.planning.average import refuse_taken
from keepbest.planning.spec import AverageJob
from keepbest.recipe.inspection import load_recipe, uses_ray_data
from keepbest.recipe.packages import imported_by
from keepbest.store import resolution
from keepbest.store.location import Location
from keepbest.store.ownership import Claim, wait_until_free
from keepbest.store.records import Start, as_json
from keepbest.system.provenance import package_versions
from keepbest.training.average import Averaging, average_checkpoints

_NOT_INHERITED = ("init_from", "fork_from", "sweep")


def average(job: AverageJob, executor: Executor) -> dict[str, Any]:
    """The result is in the store, so nothing is returned of it."""
    code, folder, first = executor.code(job.bundle), Location(job.out), resolution.follow(job.checkpoint)
    with code.entered():
        recipe = load_recipe(code, job.needs)
        own = first.start.code is not None and first.start.code.name == job.bundle.code.name
        # It is scored on the ingredient's own data, so that its score is ranked with theirs.
        task = task_of(job.but(snapshot=first.start.snapshot, as_of=first.start.as_of) if own else job, recipe)
        executor.check(job.resources)
        refuse_taken(previous := wait_until_free(folder))
        names = {"experiment": folder.parent.parent.name, "run": folder.name, "function": None}
        start = Start(
            time=time.time(),
            config=first.start.config | dict.fromkeys(_NOT_INHERITED) | names | {"as_of": as_json(task.as_of)},
            seed=first.start.seed,
            code=job.bundle.code.but(root=job.bundle.origin),
            project=first.start.project,
            snapshot=task.snapshot,
            imports=(imports := tuple(sorted(imported_by(code)))),
            packages=package_versions(imports),
            user=job.user,
            flow_run=job.flow_run,
        )
        watched: dict[str, Any] = {"metric": first.run.state.metric, "mode": first.run.state.mode}
        rows = RayData(task.params, [task.split], task.batch_size) if uses_ray_data(recipe) and job.is_scored else None
        claim = None
        try:
            with executor.stops.held():
                claim = Claim(
                    folder, previous, start, files=job.bundle.stored_files, params=dict(task.params), **watched
                )
            work = Averaging(task, job.others, folder, claim.token, job.greedy, job.is_scored)
            executor.run(functools.partial(average_checkpoints, work), code, job.resources, rows)
        except BaseException as error:
            if claim is not None:
                with executor.stops.ignored():
                    record_failure(claim, error)
            raise
        with executor.stops.ignored():
            claim.finish("finished")
    return {}
