"""The tasks of the evaluation and comparison flows."""

import logging
from typing import Any

from prefect.artifacts import create_markdown_artifact
from prefect.runtime import deployment

from keepbest.config.loading import load_config
from keepbest.errors import KeepbestError
from keepbest.jobs.comparing import Scored, Showings, under_each_code
from keepbest.jobs.planning import find_checkpoint, plan_evaluation
from keepbest.jobs.spec import EvaluateJob
from keepbest.launch.running import run_job
from keepbest.results.report import render_report
from keepbest.results.wording import score_rows
from keepbest.store.evaluations import StoredEvaluation, read_evaluation
from keepbest.store.location import Location
from keepbest.store.pins import pinned
from keepbest.store.runs import StoredCheckpoint
from keepbest.tracking import markdown
from keepbest.tracking.mlflow.publisher import Publisher
from keepbest.tracking.prefect import artifacts
from keepbest.tracking.prefect.runtime import announce, current_flow_run, task

log = logging.getLogger(__name__)

Overrides = dict[str, Any] | None


@task
def resolve_checkpoint(ref: str, storage: str | None, config: str | None) -> StoredCheckpoint:
    """Turn the reference into one checkpoint, from the store alone."""
    checkpoint = find_checkpoint(ref, storage, config)
    log.info("%s is %s", ref, checkpoint.uri if ref != checkpoint.uri else checkpoint)
    return checkpoint


@task
def evaluate_on_ray(
    checkpoint: StoredCheckpoint, config: str | None, overrides: Overrides, force: bool = False
) -> Scored:
    """Score the checkpoint on Ray workers, unless they find that this data was scored before."""
    return _score(checkpoint, plan_evaluation(checkpoint, config, overrides).but(force=force))


@task
def evaluate_under_each_code(
    checkpoint: StoredCheckpoint, config: str | None, overrides: Overrides, like: Scored | None = None
) -> Showings:
    """Score it with the current recipe, and with its run's own copy where that differs. `like` fixes the data."""
    return under_each_code(checkpoint, config, overrides, _score, like)


@task
def record_evaluation(evaluation: StoredEvaluation, mlflow: Publisher) -> dict[str, Any]:
    """Write the report, and publish the scores with their lineage."""
    record, checkpoint, report = evaluation.record, evaluation.checkpoint, evaluation.report_file
    try:
        if report.read_if_present() is None:
            report.create(render_report(evaluation).encode())
    except KeepbestError as error:
        log.warning("The report was not written. %s", error)
    links = mlflow.publish_evaluation(evaluation)
    paragraphs = [
        f"{markdown.code(checkpoint.uri)} on {record.examples:,} examples of {markdown.code(record.split)}",
        markdown.table(("metric", "score", "95% interval"), score_rows(record.metrics, record.intervals)),
        *([markdown.link("Report", links["report"]), markdown.link("MLflow run", links["run"])] if links else []),
        f"The report in the store: {markdown.code(report.uri)}",
    ]
    with artifacts.best_effort():
        key = artifacts.artifact_key("evaluation", checkpoint.run.experiment)
        create_markdown_artifact("\n\n".join(paragraphs), key=key, description=f"Scores of {markdown.text(checkpoint)}")
    links = {"mlflow": links.get("run", ""), "prefect": current_flow_run().url or ""}
    return evaluation.to_json() | {"report": report.uri, "links": {name: url or None for name, url in links.items()}}


@task
def nominate(checkpoint: StoredCheckpoint, config: str | None, overrides: Overrides) -> None:
    """Emit the event that starts `promote/after-evaluate`. Looking at a checkpoint by hand promotes nothing."""
    settings = load_config(config).config.as_given() if config else checkpoint.run.start.config
    if deployment.id and settings.get("promote") is not None and not overrides:
        announce("keepbest.candidate.evaluated", checkpoint, config=config or "")


def _score(checkpoint: StoredCheckpoint, job: EvaluateJob) -> Scored:
    with pinned(checkpoint):
        result = run_job(job.but(flow_run=current_flow_run()))
    evaluation = read_evaluation(checkpoint.run, Location(result["folder"]))
    if evaluation is None:
        raise KeepbestError(
            f"The evaluation was kept on the cluster, in {result['folder']}. Let it write to the store."
        )
    return Scored(evaluation, result["reused"], result["snapshot"])
