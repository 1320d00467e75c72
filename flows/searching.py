"""The sweep and averaging flows."""

from typing import Any

from keepbest.tasks.searching import average_on_ray, check_sweep, record_sweep, sweep_on_ray
from keepbest.tracking.mlflow.publisher import publishing
from keepbest.tracking.prefect.runtime import flow


@flow
def sweep(config: str, overrides: dict[str, Any] | None = None) -> dict[str, Any]:
    """Train a run for each setting of the config's sweep, on Ray workers that stay. Again, it resumes or extends.

    Args:
        config: Path of a YAML config with a sweep block, relative to the folder that the flow runs in.
        overrides: Keys to change, with dots for nesting, such as {"sweep.name": "wider", "sweep.trials": 40}.
    """
    job = check_sweep(config, overrides)
    with publishing() as mlflow:
        return record_sweep(sweep_on_ray(job, mlflow), job, mlflow)


@flow
def average(
    refs: list[str], out: str, storage: str | None = None, overrides: dict[str, Any] | None = None, greedy: bool = False
) -> dict[str, Any]:
    """Average checkpoints' weights into a new run, and score it on the validation split.

    Args:
        refs: The ingredients, such as ["digits@top=3"] or ["digits/first@all"].
        out: The new run, as EXPERIMENT/RUN.
        storage: A folder or s3://bucket/prefix. Default: KEEPBEST_STORAGE, else the home store.
        overrides: As for evaluate, such as {"device": "cpu"} or {"recipe": "current"}.
        greedy: Go from the best on, and keep each only if validation improves.
    """
    with publishing() as mlflow:
        return average_on_ray(refs, out, storage, overrides, greedy, mlflow)
