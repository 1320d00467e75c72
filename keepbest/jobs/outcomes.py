"""From a job that has run to what its caller is told. A flow adds its links to these."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from keepbest.errors import KeepbestError
from keepbest.jobs.spec import EvaluateJob, Job, PredictJob, TrainJob
from keepbest.store.evaluations import StoredEvaluation, read_evaluation
from keepbest.store.location import Location
from keepbest.store.pins import pinned
from keepbest.store.runs import StoredCheckpoint, StoredRun, read_run

log = logging.getLogger(__name__)

Runner = Callable[[Job], dict[str, Any]]  # Inline, or through a driver.


def trained(job: TrainJob, run: Runner) -> StoredRun:
    run(job)
    found = read_run(job.folder)
    assert found is not None
    return found


def evaluated(checkpoint: StoredCheckpoint, job: EvaluateJob, run: Runner) -> tuple[StoredEvaluation, bool]:
    """The evaluation, and whether it is an earlier one that still holds."""
    with pinned(checkpoint):
        result = run(job)
    return evaluation_from(checkpoint, result), result["reused"]


def predicted(checkpoint: StoredCheckpoint, job: PredictJob, run: Runner) -> dict[str, Any]:
    with pinned(checkpoint):
        return {"checkpoint": checkpoint.to_json()} | run(job)


def evaluation_from(checkpoint: StoredCheckpoint, result: Mapping[str, Any]) -> StoredEvaluation:
    evaluation = read_evaluation(checkpoint.run, Location(result["folder"]))
    if evaluation is None:
        raise KeepbestError(
            f"The evaluation was kept on the cluster, in {result['folder']}. Let it write to the store."
        )
    return evaluation


def reported(evaluation: StoredEvaluation) -> dict[str, Any]:
    """Write its report, unless it has one. Returns its JSON."""
    from keepbest.results.report import render_report  # With Arrow and SciPy, which training does without.

    try:
        if evaluation.report_file.read_if_present() is None:
            evaluation.report_file.create(render_report(evaluation).encode())
    except KeepbestError as error:
        log.warning("The report was not written. %s", error)
    return evaluation.to_json() | {"report": evaluation.report_file.uri}
