"""The tasks of the evaluation and comparison flows."""

import logging
from typing import Any

from prefect.artifacts import create_markdown_artifact
from prefect.runtime import deployment

from keepbest.config.loading import load_config
from keepbest.errors import listing
from keepbest.executors.launch.running import run_job
from keepbest.planning import outcomes
from keepbest.planning.compare import Showings, plan_comparison, score_side_by_side
from keepbest.planning.jobs import find_checkpoint, find_checkpoints
from keepbest.planning.spec import Job
from keepbest.planning.suites import Suite, plan_suite
from keepbest.results.charts import scores_by_step
from keepbest.results.wording import examples_scored, score_rows, slice_table, suite_table
from keepbest.store.evaluations import StoredEvaluation
from keepbest.store.runs import StoredCheckpoint
from keepbest.system.logs import format_metrics
from keepbest.tracking import markdown
from keepbest.tracking.mlflow.publisher import Publisher
from keepbest.tracking.prefect import artifacts
from keepbest.tracking.prefect.runtime import announce, current_flow_run, name_flow_run, task

log = logging.getLogger(__name__)

Overrides = dict[str, Any] | None


@task
def resolve_checkpoint(ref: str, storage: str | None, config: str | None) -> StoredCheckpoint:
    """Turn the reference into one checkpoint, from the store alone."""
    checkpoint = find_checkpoint(ref, storage, config)
    log.info("%s is %s", ref, checkpoint.uri if ref != checkpoint.uri else checkpoint)
    name_flow_run(checkpoint)
    return checkpoint


@task
def resolve_suite(ref: str, storage: str | None, config: str | None, overrides: Overrides, force: bool) -> Suite:
    """Turn the reference into checkpoints, from the store alone, and find the splits to score them on."""
    first, *others = found = find_checkpoints(ref, storage, config)
    log.info("%s is %s", ref, listing(found) if others or ref == first.uri else first.uri)
    name_flow_run(ref if others else first)
    return plan_suite(ref, found, config, overrides, force)


@task
def evaluate_on_ray(suite: Suite) -> list[tuple[StoredEvaluation, bool]]:
    """Score each on one group of Ray workers, unless they find that this data was scored before."""
    return suite.scored(run_on_ray)


@task
def evaluate_side_by_side(pair: list[StoredCheckpoint], config: str | None, overrides: Overrides) -> list[Showings]:
    """Score both on one group of workers, each with its own code."""
    return score_side_by_side(pair, plan_comparison(pair, config, overrides), run_on_ray)[0]


@task
def record_evaluation(evaluation: StoredEvaluation, mlflow: Publisher, *, with_artifact: bool = True) -> dict[str, Any]:
    """Write the report, and publish the scores with their lineage. A flow has one artifact, for what it is about."""
    record, checkpoint, report = evaluation.record, evaluation.checkpoint, evaluation.report_file
    result = outcomes.reported(evaluation)
    log.info("%s", _scores(evaluation))
    links = mlflow.publish_evaluation(evaluation)
    paragraphs = [
        f"{markdown.code(checkpoint.uri)} on {examples_scored(result)} of {markdown.code(record.split)}",
        markdown.table(("metric", "score", "95% interval"), score_rows(result)),
        *(markdown.table(*slice_table(key, slices)) for key, slices in result["slices"].items()),
        *([markdown.link("Report", links["report"]), markdown.link("MLflow run", links["run"])] if links else []),
        f"The report in the store: {markdown.code(report.uri)}",
    ]
    if with_artifact:
        key, title = (
            artifacts.artifact_key("evaluation", checkpoint.run.experiment),
            f"Scores of {markdown.text(checkpoint)}",
        )
        with artifacts.best_effort():
            create_markdown_artifact("\n\n".join(paragraphs), key=key, description=title)
    links = {"mlflow": links.get("run", ""), "prefect": current_flow_run().url or ""}
    return result | {"links": {name: url or None for name, url in links.items()}}


@task
def record_suite(scored: list[tuple[StoredEvaluation, bool]], mlflow: Publisher) -> list[dict[str, Any]]:
    """Write the reports, and publish a table of checkpoints by splits, with the scores against the step."""
    results: list[dict[str, Any]] = []
    for evaluation, reused in scored:
        log.info("%s", _scores(evaluation))
        result = outcomes.reported(evaluation)
        links = {"mlflow": mlflow.publish_evaluation(evaluation).get("run"), "prefect": current_flow_run().url}
        results.append(result | {"links": links, "reused": reused})
    experiment = scored[0][0].run.experiment
    with artifacts.best_effort():
        table, key = markdown.table(*suite_table(results)), artifacts.artifact_key("suite", experiment)
        create_markdown_artifact(table, key=key, description="Scores, with their 95% intervals")
        if len({result["checkpoint"]["id"] for result in results}) > 1:
            artifacts.record_image(
                scores_by_step(results), artifacts.artifact_key("suite-chart", experiment), "Scores by step"
            )
    return results


@task
def nominate(checkpoint: StoredCheckpoint, config: str | None, overrides: Overrides) -> None:
    """Emit the event that starts `promote/after-evaluate`. Looking at a checkpoint by hand promotes nothing."""
    settings = load_config(config).config.as_given() if config else checkpoint.run.start.config
    if deployment.id and settings.get("promote") is not None and not overrides:
        announce("keepbest.candidate.evaluated", checkpoint, config=config or "")


def run_on_ray(job: Job) -> dict[str, Any]:
    return run_job(job.but(flow_run=current_flow_run()))


def _scores(evaluation: StoredEvaluation) -> str:
    record = evaluation.record
    return (
        f"{evaluation.checkpoint} on {record.examples:,} examples of {record.split}: {format_metrics(record.metrics)}"
    )
