"""From a job that has run to what its caller is told. A flow adds its links to these."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from keepbest.errors import DamagedCheckpointError, KeepbestError
from keepbest.planning.spec import Job, PredictJob, TrainJob
from keepbest.store.aliases import Alias, Verdict
from keepbest.store.evaluations import StoredEvaluation, read_evaluation
from keepbest.store.location import Location
from keepbest.store.pins import pinned
from keepbest.store.runs import StoredCheckpoint, StoredRun, read_run, repair_advice

if TYPE_CHECKING:
    from keepbest.results.comparison import Comparison

log = logging.getLogger(__name__)

Runner = Callable[[Job], dict[str, Any]]  # Inline, or through a driver.


@contextlib.contextmanager
def in_use(*checkpoints: StoredCheckpoint) -> Iterator[None]:
    """Pinned. If one proves to be damaged, the error says how to have references pass over it."""
    try:
        with pinned(*checkpoints):
            yield
    except DamagedCheckpointError as error:
        checkpoint = next((one for one in checkpoints if str(error).startswith(f"{one} is damaged")), None)
        if checkpoint is None or "keepbest repair" in str(error):
            raise
        raise DamagedCheckpointError(f"{error} {repair_advice(checkpoint.run.folder)}") from None


def trained(job: TrainJob, run: Runner) -> StoredRun:
    run(job)
    found = read_run(job.folder)
    assert found is not None
    return found


def predicted(checkpoint: StoredCheckpoint, job: PredictJob, run: Runner) -> dict[str, Any]:
    with in_use(checkpoint):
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


def report_decision(
    challenger: StoredEvaluation, alias: Alias, verdict: Verdict, deciding: "Comparison | None"
) -> None:
    """In place of the report that the evaluation may have had since before the champion was scored."""
    from keepbest.results.report import Decided, render_report

    try:
        challenger.report_file.replace(render_report(challenger, Decided(str(alias), verdict, deciding)).encode())
    except KeepbestError as error:
        log.warning("The report does not show the decision. %s", error)
