"""The evaluation and comparison flows."""

from typing import Any

from keepbest.results import comparison
from keepbest.tasks.evaluation import (
    evaluate_on_ray,
    evaluate_side_by_side,
    nominate,
    record_evaluation,
    record_suite,
    resolve_checkpoint,
    resolve_suite,
)
from keepbest.tracking.mlflow.publisher import publishing
from keepbest.tracking.prefect.runtime import flow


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
        ref: Which checkpoint: digits@best, digits/first@latest, digits@champion, or a checkpoint's URI. Or
            several: digits/first@all, digits@top=3.
        storage: A folder or s3://bucket/prefix. Default: the config's, else KEEPBEST_STORAGE, else the home store.
        overrides: Such as {"split": ["val", "test"], "workers": 2, "recipe": "current", "params.data": "/data"}.
        config: A YAML config whose evaluate block to use, in place of the run's own.
        force: Score again, even if this checkpoint was scored with this code on this data.
    """
    suite = resolve_suite(ref, storage, config, overrides, force)
    with publishing() as mlflow:
        scored = evaluate_on_ray(suite)
        if len(scored) > 1:
            results = record_suite(scored, mlflow)
        else:
            results = [record_evaluation(scored[0][0], mlflow) | {"reused": scored[0][1]}]
    if len(suite.checkpoints) == 1:
        nominate(suite.checkpoints[0], config, overrides)
    return suite.answer(results)


@flow
def compare(
    a: str, b: str, storage: str | None = None, overrides: dict[str, Any] | None = None, config: str | None = None
) -> dict[str, Any]:
    """Score two checkpoints on one snapshot of the first one's data, and give their paired difference.

    Args:
        a: The challenger.
        b: The checkpoint to compare it with.
        storage: A folder or s3://bucket/prefix. Default: the config's, else KEEPBEST_STORAGE, else the home store.
        overrides: As for evaluate. They apply to both checkpoints.
        config: A YAML config whose evaluate block to use, in place of the runs' own.
    """
    pair = [resolve_checkpoint(ref, storage, config) for ref in (a, b)]
    with publishing() as mlflow:
        ours, theirs = evaluate_side_by_side(pair, config, overrides)
        for evaluation in (*theirs.values(), *ours.values()):
            record_evaluation(evaluation, mlflow, with_artifact=evaluation is next(iter(ours.values())))
    return comparison.as_asked(ours, theirs).to_json()
