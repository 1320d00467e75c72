"""The tasks of the retrain, backfill and monitor flows."""

import logging
from typing import Any

from prefect.artifacts import create_markdown_artifact

from keepbest.errors import listing
from keepbest.planning import nights
from keepbest.planning.jobs import handed_over
from keepbest.planning.monitor import plan_watch, watch
from keepbest.planning.spec import TrainJob
from keepbest.results.wording import health_table
from keepbest.tasks.evaluation import Overrides, record_evaluation, run_on_ray
from keepbest.tracking import markdown
from keepbest.tracking.mlflow.publisher import Publisher
from keepbest.tracking.prefect import artifacts
from keepbest.tracking.prefect.runtime import announce_of_alias, current_flow_run, default_run_name, name_flow_run, task

log = logging.getLogger(__name__)


@task
def check_night(config: str, overrides: Overrides, alias: str) -> TrainJob:
    """Read the config, date the run, and see that it can be judged. `keepbest retrain` has done so already."""
    job = (handed_over(TrainJob) or nights.plan_night(config, overrides, alias)).named(default_run_name())
    name_flow_run(f"{job.config.experiment}/{job.config.run}")
    return job


@task
def find_unchanged_run(job: TrainJob) -> dict[str, Any] | None:
    """With skip_unchanged, the run that has the same code, snapshot and config."""
    if (run := nights.unchanged_run(job, run_on_ray)) is None:
        return None
    log.info("Nothing has changed since %s, so nothing is trained.", run)
    return run.to_json() | {"links": {"mlflow": None, "prefect": current_flow_run().url}}


@task
def find_missing_days(config: str, first: str, last: str, overrides: Overrides) -> list[dict[str, Any]]:
    """The overrides for each day that has no finished run."""
    days = nights.missing_days(config, first, last, overrides)
    name_flow_run(f"{first} to {last}")
    log.info("Days with no run: %s.", listing(day["as_of"][:10] for day in days))
    return days


@task
def watch_on_ray(
    ref: str, storage: str | None, config: str | None, overrides: Overrides, mlflow: Publisher
) -> dict[str, Any]:
    """Score the holder on Ray workers, keep the day's result, and say so if it misses a floor."""
    plan = plan_watch(ref, storage, config, overrides)
    name_flow_run(plan.alias)
    result = watch(plan, run_on_ray, lambda evaluation: record_evaluation(evaluation, mlflow, with_artifact=False))
    log.log(logging.INFO if result["healthy"] else logging.WARNING, "%s", result["message"])
    if not result["healthy"]:
        announce_of_alias("keepbest.champion.unhealthy", plan.alias, result | {"history": result["history"][-7:]})
    with artifacts.best_effort():
        text = f"**{markdown.text(result['message'])}**\n\n{markdown.table(*health_table(result['history']))}"
        create_markdown_artifact(text, key=artifacts.artifact_key("health", plan.alias.experiment))
    links = {"mlflow": mlflow.publish_alias(plan.alias).get("health"), "prefect": current_flow_run().url}
    return result | {"links": links}
