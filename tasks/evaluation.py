"""The tasks of the evaluation and comparison flows."""

import logging
from typing import Any

from prefect.artifacts import create_markdown_artifact
from prefect.runtime import deployment

from keepbest.config.loading import load_config
from keepbest.jobs import outcomes
from keepbest.jobs.comparing import Showings, plan_comparison, score_side_by_side
from keepbest.jobs.planning import find_checkpoint, plan_evaluation
from keepbest.jobs.spec import Job
from keepbest.launch.running import run_job
from keepbest.results.wording import score_rows
from keepbest.store.evaluations import StoredEvaluation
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
) -> tuple[StoredEvaluation, bool]:
    """Score the checkpoint on Ray workers, unless they find that this data was scored before."""
    return outcomes.evaluated(checkpoint, plan_evaluation(checkpoint, config, overrides).but(force=force), run_on_ray)


@task
def evaluate_side_by_side(pair: list[StoredCheckpoint], config: str | None, overrides: Overrides) -> list[Showings]:
    """Score both on one group of workers: with the current recipe, and with each run's own copy where that differs."""
    return score_side_by_side(pair, plan_comparison(pair, config, overrides), run_on_ray)


@task
def record_evaluation(evaluation: StoredEvaluation, mlflow: Publisher) -> dict[str, Any]:
    """Write the report, and publish the scores with their lineage."""
    record, checkpoint, report = evaluation.record, evaluation.checkpoint, evaluation.report_file
    result = outcomes.reported(evaluation)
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
    return result | {"links": {name: url or None for name, url in links.items()}}


@task
def nominate(checkpoint: StoredCheckpoint, config: str | None, overrides: Overrides) -> None:
    """Emit the event that starts `promote/after-evaluate`. Looking at a checkpoint by hand promotes nothing."""
    settings = load_config(config).config.as_given() if config else checkpoint.run.start.config
    if deployment.id and settings.get("promote") is not None and not overrides:
        announce("keepbest.candidate.evaluated", checkpoint, config=config or "")


def run_on_ray(job: Job) -> dict[str, Any]:
    return run_job(job.but(flow_run=current_flow_run()))
