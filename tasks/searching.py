"""The tasks of the sweep and averaging flows."""

import contextlib
import logging
from typing import Any

from prefect.artifacts import create_markdown_artifact, create_table_artifact

from keepbest.errors import KeepbestError
from keepbest.executors.launch.running import run_job
from keepbest.planning.average import averaged, plan_average
from keepbest.planning.jobs import handed_over
from keepbest.planning.spec import SweepJob
from keepbest.planning.sweeps.standings import summary
from keepbest.planning.sweeps.study import Study
from keepbest.planning.sweeps.trials import plan_sweep, read_study
from keepbest.results import charts
from keepbest.results.tensorboard.view import update_views
from keepbest.results.wording import interval
from keepbest.store.location import Location
from keepbest.system import logs
from keepbest.tasks.evaluation import run_on_ray
from keepbest.tracking import markdown
from keepbest.tracking.mlflow.publisher import Publisher, patience_after
from keepbest.tracking.prefect import artifacts
from keepbest.tracking.prefect.runtime import announce_failure, current_flow_run, name_flow_run, task

log = logging.getLogger(__name__)


@task
def check_sweep(config: str, overrides: dict[str, Any] | None) -> SweepJob:
    """Read the config, check its space, and find the trials that the store has already."""
    job = handed_over(SweepJob) or plan_sweep(config, overrides)
    name_flow_run(f"{job.config.experiment}/{job.design.name}", job.runs / job.design.name)
    return job.but(flow_run=current_flow_run())


@task
def sweep_on_ray(job: SweepJob, mlflow: Publisher) -> Study:
    """Run the trials, and hand each to MLflow and TensorBoard as it ends."""
    log.info("Sweeping %s/%s in %s", job.config.experiment, job.design.name, job.config.storage)

    def publish(uri: str) -> None:
        mlflow.publish_later(Location(uri))
        update_views([Location(uri)])

    live = artifacts.LiveSweep(publish)
    logs.log.addHandler(live)
    try:
        run_job(job, live.update)
    except BaseException as error:  # The trials so far are published too.
        announce_failure(job.runs / job.design.name, error)
        with contextlib.suppress(KeepbestError):
            mlflow.publish_sweep(job.runs, job.design.name, patience=patience_after(error))
        raise
    finally:
        logs.log.removeHandler(live)
    live.update()
    return read_study(job)


@task
def record_sweep(study: Study, job: SweepJob, mlflow: Publisher) -> dict[str, Any]:
    """Add the table of settings and their chart, and let MLflow catch up."""
    result, names = summary(study), (job.config.experiment, job.design.name)
    with artifacts.best_effort():
        rows = [
            {"runs": ", ".join(one["runs"]), "status": one["status"], result["metric"]: one["score"]}
            | ({"95% interval": interval(one["interval"])} if study.design.repeats > 1 else {})
            | {
                key: value if isinstance(value, int | float | str) else str(value)
                for key, value in one["values"].items()
            }
            for one in result["settings"]
        ]
        text = "\n\n".join(map(markdown.text, [f"The sweep {'/'.join(names)}, best first.", *result["notes"]]))
        create_table_artifact(rows, key=artifacts.artifact_key("sweep", *names), description=text)
        image = charts.scores_by_setting(result["settings"], job.design.space, result["metric"])
        artifacts.record_image(image, artifacts.artifact_key("sweep-chart", *names), "Score against each setting")
    if url := mlflow.publish_sweep(job.runs, job.design.name).get("run"):
        with artifacts.best_effort():
            artifacts.record_link("MLflow run", url)
    return result | {"links": {"mlflow": url, "prefect": current_flow_run().url}}


@task
def average_on_ray(
    refs: list[str], out: str, storage: str | None, overrides: dict[str, Any] | None, greedy: bool, mlflow: Publisher
) -> dict[str, Any]:
    """Average on a Ray worker, and publish the new run with its ingredients."""
    ingredients, job = plan_average(refs, out, storage, overrides, greedy)
    name_flow_run(out)
    result = averaged(ingredients, job, run_on_ray)
    url = mlflow.publish_run(Location(job.out)).get("run")
    rows = [
        (label, one["uri"], logs.format_metrics(one["metrics"]))
        for label, found in (
            ("result", [result["latest"]]),
            ("kept", result["ingredients"]),
            ("left out", result["left_out"]),
        )
        for one in found
    ]
    with artifacts.best_effort():
        text = [
            markdown.table(("", "checkpoint", "scores"), rows),
            *([markdown.link("MLflow run", url)] if url else []),
        ]
        create_markdown_artifact(
            "\n\n".join(text), key=artifacts.artifact_key("average", result["experiment"], result["run"])
        )
    return result | {"links": {"mlflow": url, "prefect": current_flow_run().url}}
