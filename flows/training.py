"""The training flow."""

from typing import Any

from keepbest.tasks.training import announce_run, check_config, record_run, train_on_ray
from keepbest.tracking.mlflow.publisher import publishing
from keepbest.tracking.prefect.runtime import flow


@flow
def train(config: str, overrides: dict[str, Any] | None = None) -> dict[str, Any]:
    """Train a recipe on Ray workers, and record its best and latest checkpoints.

    Args:
        config: Path of a YAML config, relative to the folder that the flow runs in.
        overrides: Keys to change, with dots for nesting, such as {"params.lr": 0.0003, "run": "second"}.
    """
    job = check_config(config, overrides)
    with publishing() as mlflow:
        run = train_on_ray(job, mlflow)
        result = record_run(run, mlflow)
    announce_run(run)
    return result
