"""The tasks of the evaluation flow."""

import logging
from typing import Any

from prefect.artifacts import create_markdown_artifact

from keepbest.jobs.planning import find_checkpoint, plan_evaluation
from keepbest.jobs.running import run_job
from keepbest.results.wording import score_rows
from keepbest.store.evaluations import StoredEvaluation, read_evaluation
from keepbest.store.location import Location
from keepbest.store.pins import pinned
from keepbest.store.runs import StoredCheckpoint
from keepbest.tracking import artifacts, markdown
from keepbest.tracking.prefect_runtime import current_flow_run, task
from keepbest.tracking.publisher import Publisher

log = logging.getLogger(__name__)


@task
def resolve_checkpoint(ref: str, storage: str | None, config: str | None) -> StoredCheckpoint:
    """Turn the reference into one checkpoint, from the store alone."""
    checkpoint = find_checkpoint(ref, storage, config)
    log.info("%s is %s", ref, checkpoint.uri if ref != checkpoint.uri else checkpoint)
    return checkpoint


@task
def evaluate_on_ray(
    checkpoint: StoredCheckpoint, config: str | None, overrides: dict[str, Any] | None, force: bool
) -> tuple[StoredEvaluation, bool]:
    """Score the checkpoint on Ray workers. Also says whether an earlier result was reused."""
    job = plan_evaluation(checkpoint, config, overrides).but(force=force, flow_run=current_flow_run())
    with pinned(checkpoint):
        result = run_job(job)
    evaluation = read_evaluation(checkpoint.run, Location(result["folder"]))
    assert evaluation is not None
    return evaluation, result["reused"]


@task
def record_evaluation(evaluation: StoredEvaluation, mlflow: Publisher) -> dict[str, Any]:
    """Publish the scores, with their lineage."""
    record, checkpoint = evaluation.record, evaluation.checkpoint
    links = mlflow.publish_evaluation(evaluation)
    paragraphs = [
        f"{markdown.code(checkpoint.uri)} on {record.examples:,} examples of {markdown.code(record.split)}",
        markdown.table(("metric", "score", "95% interval"), score_rows(record.metrics, record.intervals)),
        *([markdown.link("MLflow run", links["run"])] if links else []),
    ]
    with artifacts.best_effort():
        key = artifacts.artifact_key("evaluation", checkpoint.run.experiment)
        create_markdown_artifact("\n\n".join(paragraphs), key=key, description=f"Scores of {markdown.text(checkpoint)}")
    return evaluation.to_json() | {"links": {"mlflow": links.get("run"), "prefect": current_flow_run().url}}
