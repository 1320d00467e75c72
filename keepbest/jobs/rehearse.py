"""`keepbest check`: a short run in a temporary store, a resume of it in new processes, and an evaluation."""

import functools
import logging
from typing import Any

from keepbest.errors import InputError
from keepbest.evaluation.batch_sizes import AtTwoSizes, score_at_two_sizes
from keepbest.evaluation.task import Task
from keepbest.jobs import findings
from keepbest.jobs.executor import Executor, RayData
from keepbest.jobs.preparing import prepare_run
from keepbest.jobs.spec import TrainJob
from keepbest.recipes.importing import UsersCode
from keepbest.store.records import Link
from keepbest.store.runs import StoredRun, read_run
from keepbest.training.assignment import Assignment
from keepbest.training.rehearsal import SCORED_EXAMPLES, rehearse_attempt

log = logging.getLogger(__name__)


def rehearse(job: TrainJob, executor: Executor) -> dict[str, Any]:
    if job.config.function:
        raise InputError("check rehearses a recipe's loop, and a function has its own. Train it with a few steps.")
    with (code := executor.code(job.bundle)).entered():
        prepared = prepare_run(job, code)
        assert prepared is not None
        executor.check(config := prepared.config)
        claim, assignment = prepared.claim()
        try:
            attempt = functools.partial(rehearse_attempt, assignment)
            log.info("Taking a few steps, with a validation and a save.")
            whole = executor.run(attempt, code, config, prepared.rows)
            run = read_run(job.folder)
            if run is None or run.latest is None:
                raise InputError(f"fit ended before step {whole.middle}, so there is nothing to rehearse.")
            scored = _score(run, assignment, code, executor, prepared.rows is not None)
            log.info("Resuming in a new process.")
            executor.renew()
            resumed = executor.run(attempt, code, config, prepared.rows)
        finally:
            with executor.stops.ignored():
                claim.finish("stopped")
    found = [*findings.of_training(whole, resumed), *(findings.of_scoring(whole, scored) if scored else ())]
    settings = config.checkpoint
    limits = [settings.keep_last, *([settings.keep_best] if settings.metric else [])]
    kept = whole.saves if None in limits else min(whole.saves, sum(filter(None, limits)))
    files = run.latest.manifest.files.items()  # Weights that do not change are stored once.
    size = sum(file.size * (1 if path.startswith("shared/") else kept) for path, file in files)
    estimate = {"steps": whole.total_steps, "seconds": whole.seconds, "checkpoints": kept, "bytes": size}
    known = estimate if whole.total_steps else None
    return {"ok": not found, "findings": [finding._asdict() for finding in found], "estimate": known}


def _score(run: StoredRun, job: Assignment, code: UsersCode, executor: Executor, by_ray: bool) -> AtTwoSizes | None:
    """On the validation data, since a look at the test data would spend it."""
    config, checkpoint = job.config, run.latest
    if not (checkpoint and config.validates):
        return None
    log.info("Evaluating the checkpoint at two batch sizes.")
    link = Link(uri=checkpoint.uri, id=checkpoint.saved.id)
    task = Task(link, config.params, job.start.snapshot, "val", config.batch_size)
    rows = RayData(config.params, ["val"], config.batch_size) if by_ray else None
    return executor.run(functools.partial(score_at_two_sizes, task, SCORED_EXAMPLES), code, config, rows)
