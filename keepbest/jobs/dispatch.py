"""Any job, as a call."""

import contextlib
from typing import Any

from keepbest.errors import KeepbestError
from keepbest.jobs.claim import check_run, repeated_run
from keepbest.jobs.executor import Executor
from keepbest.jobs.train import train
from keepbest.planning.spec import AverageJob, CompareJob, EvaluateJob, Job, PredictJob, SuiteJob, SweepJob, TrainJob
from keepbest.recipe.inspection import load_recipe, uses_ray_data


def perform(job: Job, executor: Executor) -> dict[str, Any]:
    # Scoring brings in Arrow and SciPy, which would double the wait for a training job's first error.
    if job.kind == "train" and job.rehearse_in:
        from keepbest.jobs.check import rehearse

        return rehearse(job, executor)
    if job.kind == "train" and job.only_asks_if_unchanged:
        return {"same_as": repeated_run(job, executor)}
    if job.kind == "train":
        return train(job, executor)
    if job.kind == "sweep":
        from keepbest.jobs.sweep import sweep

        return sweep(job, executor)
    if job.kind == "average":
        from keepbest.jobs.average import average

        return average(job, executor)
    if job.kind == "predict":
        from keepbest.jobs.predict import predict

        return predict(job, executor)
    from keepbest.jobs.evaluate import compare, evaluate, suite

    if job.kind == "suite":
        return suite(job, executor)
    return evaluate(job, executor) if job.kind == "evaluate" else compare(job, executor)


def refuse_bad_input(job: Job, executor: Executor) -> bool:
    """All that can be checked with the recipe and without a worker. Returns whether workers are likely to be needed."""
    if job.kind == "train":
        with (code := executor.code(job.bundle)).entered():
            needed = check_run(job, code)
    elif job.kind == "sweep":
        from keepbest.jobs.sweep import checked_study

        with (code := executor.code(job.bundle)).entered():
            needed = bool(checked_study(job, code).next_pieces()[0])
    else:
        was_scored = _check_scoring(job.first if isinstance(job, CompareJob | SuiteJob) else job, executor)
        executor.check(job.resources)
        return job.kind != "evaluate" or not was_scored
    if needed:
        executor.check(job.resources, job.validating if job.kind == "train" else None)
    return needed


def needs_ray_data(job: Job, executor: Executor) -> bool:
    if isinstance(job, CompareJob | SuiteJob):
        return any(needs_ray_data(part, executor) for part in job.parts)
    if (job.kind == "predict" and job.input) or (isinstance(job, TrainJob | SweepJob) and job.config.function):
        return False
    # Code that cannot be imported is the job's to report, or to do without.
    with (code := executor.code(job.bundle)).entered(), contextlib.suppress(KeepbestError):
        return uses_ray_data(load_recipe(code))
    return False


def _check_scoring(job: EvaluateJob | PredictJob | AverageJob, executor: Executor) -> bool:
    """Returns whether there is a stored result that may still hold."""
    from keepbest.integrations.scorers.script import load_scorer
    from keepbest.jobs.evaluate import earlier_results, settled_params

    with (code := executor.code(job.bundle)).entered():
        params = settled_params(job, (load_scorer if job.kind == "evaluate" else load_recipe)(code, job.needs))
    return job.kind == "evaluate" and bool(earlier_results(job, params))
