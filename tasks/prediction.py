"""The task of the prediction flow."""

from typing import Any

from prefect.artifacts import create_table_artifact

from keepbest.config.values import TableFormat
from keepbest.planning import outcomes
from keepbest.planning.jobs import plan_prediction
from keepbest.store.runs import StoredCheckpoint
from keepbest.tasks.evaluation import run_on_ray
from keepbest.tracking.prefect import artifacts
from keepbest.tracking.prefect.runtime import task


@task
def predict_on_ray(
    checkpoint: StoredCheckpoint,
    out: str,
    source: str | None,
    config: str | None,
    overrides: dict[str, Any] | None,
    format: TableFormat,
) -> dict[str, Any]:
    """Predict on Ray workers, and record where the rows went."""
    result = outcomes.predicted(
        checkpoint, plan_prediction(checkpoint, out, source, config, overrides, format), run_on_ray
    )
    with artifacts.best_effort():
        row = {"out": result["out"], "rows": result["rows"], "checkpoint": checkpoint.uri}
        create_table_artifact([row], key=artifacts.artifact_key("predictions", checkpoint.run.experiment))
    return result
