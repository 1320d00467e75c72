"""The evaluation flow."""

from typing import Any

from keepbest.tasks.evaluation import evaluate_on_ray, record_evaluation, resolve_checkpoint
from keepbest.tracking.prefect_runtime import flow
from keepbest.tracking.publisher import Publisher


@flow
def evaluate(
    ref: str,
    storage: str | None = None,
    overrides: dict[str, Any] | None = None,
    config: str | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """Find a checkpoint, load its weights on Ray workers, and score every example once.

    Args:
        ref: Which checkpoint: digits@best, digits/first@latest, digits@champion, or a checkpoint's URI.
        storage: A folder or s3://bucket/prefix. Default: the config's, else KEEPBEST_STORAGE, else the home store.
        overrides: Such as {"split": "val", "workers": 2, "recipe": "stored", "params.data": "/data"}.
        config: A YAML config whose evaluate block to use, in place of the run's own.
        force: Score again, even if this checkpoint was scored with this code on this data.
    """
    checkpoint = resolve_checkpoint(ref, storage, config)
    with Publisher() as mlflow:
        evaluation, reused = evaluate_on_ray(checkpoint, config, overrides, force)
        return record_evaluation(evaluation, mlflow) | {"reused": reused}
