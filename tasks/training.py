"""The tasks of the training flow."""

import contextlib
import logging
from typing import Any

from keepbest.errors import KeepbestError
from keepbest.executors.launch.running import run_job
from keepbest.planning import outcomes
from keepbest.planning.jobs import handed_over, plan_training
from keepbest.planning.spec import TrainJob
from keepbest.results.tensorboard.view import following
from keepbest.store.runs import StoredRun, read_run
from keepbest.system import logs
from keepbest.tracking.mlflow.publisher import Publisher, patience_after
from keepbest.tracking.prefect import artifacts
from keepbest.tracking.prefect.runtime import (
    announce,
    announce_failure,
    current_flow_run,
    default_run_name,
    name_flow_run,
    task,
)

log = logging.getLogger(__name__)


@task
def check_config(config: str, overrides: dict[str, Any] | None) -> TrainJob:
    """Read the config, find the recipe's code, and try the store. `keepbest train` has done so already."""
    job = (handed_over(TrainJob) or plan_training(config, overrides)).named(default_run_name())
    name_flow_run(f"{job.config.experiment}/{job.config.run}", job.folder)
    return job.but(flow_run=current_flow_run())


@task
def train_on_ray(job: TrainJob, mlflow: Publisher) -> StoredRun:
    """Run the TorchTrainer job, and publish each checkpoint as the store commits it."""
    log.info("Training %s/%s in %s", job.config.experiment, job.config.run, job.config.storage)
    live = artifacts.LiveArtifacts(job.folder)
    mlflow.follow(job.folder)

    def publish_news() -> None:
        live.update()
        if url := mlflow.new_link():
            with artifacts.best_effort():
                artifacts.record_link("MLflow run", url)

    logs.log.addHandler(live)
    try:
        # A driver on this machine keeps TensorBoard level itself.
        with following(job.folder) if job.is_submitted else contextlib.nullcontext():
            run = outcomes.trained(job, lambda planned: run_job(planned, publish_news))
    except BaseException as error:  # What was saved before a failure or a stop is published too.
        announce_failure(job.folder, error)
        with contextlib.suppress(KeepbestError):
            if left := read_run(job.folder):
                live.finish(left)
                mlflow.publish_run(job.folder, patience=patience_after(error))
        raise
    finally:
        logs.log.removeHandler(live)
    live.finish(run)
    return run


@task
def record_run(run: StoredRun, mlflow: Publisher) -> dict[str, Any]:
    """Add the table of checkpoints and the learning curve, and let MLflow catch up."""

    def summarize() -> None:
        with artifacts.best_effort():
            artifacts.record_summary(run)

    if run.best:
        log.info("The best checkpoint is %s: %s", run.best, logs.format_metrics(run.best.saved.metrics))
    url = mlflow.publish_run(run.folder, meanwhile=summarize).get("run")
    if url and not mlflow.has_linked:
        with artifacts.best_effort():
            artifacts.record_link("MLflow run", url)
    return run.to_json() | {"links": {"mlflow": url, "prefect": current_flow_run().url}}


@task
def announce_run(run: StoredRun) -> None:
    """Emit the event that starts `evaluate/after-train`. A run with no best checkpoint has none to announce."""
    if run.best:
        announce("keepbest.run.finished", run.best)
