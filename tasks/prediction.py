"""The task of the prediction flow."""

from typing import Any

from prefect.artifacts import create_table_artifact

from keepbest.jobs.planning import plan_prediction
from keepbest.launch.running import run_job
from keepbest.store.pins import pinned
from keepbest.store.runs import StoredCheckpoint
from keepbest.tracking.prefect import artifacts
from keepbest.tracking.prefect.runtime import current_flow_run, task


@task
def predict_on_ray(
    checkpoint: StoredCheckpoint, out: str, source: str | None, config: str | None, overrides: dict[str, Any] | None
) -> dict[str, Any]:
    """Predict on Ray workers, and record where the rows went."""
    job = plan_prediction(checkpoint, out, source, config, overrides).but(flow_run=current_flow_run())
    with pinned(checkpoint):
        result = run_job(job)
    with artifacts.best_effort():
        row = {"out": result["out"], "rows": result["rows"], "checkpoint": checkpoint.uri}
        create_table_artifact([row], key=artifacts.artifact_key("predictions", checkpoint.run.experiment))
    return {"checkpoint": checkpoint.to_json()} | result
