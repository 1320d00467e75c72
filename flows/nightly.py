"""The flows that a schedule runs night after night."""

from typing import Any

from keepbest.executors.launch.running import keeping_workers
from keepbest.flows.evaluation import evaluate
from keepbest.flows.promotion import promote
from keepbest.flows.training import train
from keepbest.planning.jobs import handing_over
from keepbest.planning.nights import plan_judging, tonight
from keepbest.tasks.nightly import check_night, find_missing_days, find_unchanged_run, watch_on_ray
from keepbest.tracking.mlflow.publisher import publishing
from keepbest.tracking.prefect.runtime import flow


@flow
def retrain(config: str, overrides: dict[str, Any] | None = None, alias: str = "champion") -> dict[str, Any]:
    """One night: train a dated run, evaluate its best checkpoint, and let that challenge the champion.

    Args:
        config: Path of a YAML config, relative to the folder that the flow runs in. Its promote block is the rule.
        overrides: Keys to change, with dots for nesting, such as {"as_of": "2026-03-06", "params.lr": 0.0003}.
        alias: The alias to challenge.
    """
    with tonight(), handing_over(job := check_night(config, overrides, alias)), keeping_workers(), publishing():
        same = find_unchanged_run(job)
        run = same or train(config, overrides)
        result = {"train": run, "evaluate": None, "promote": None, "skipped": same is not None}
        if step := plan_judging(job, run, alias, skipped=same is not None, same_workers=True):
            result["evaluate"] = evaluate(step.ref, step.storage, step.evaluating, config)
            result["promote"] = promote(step.ref, step.storage, step.promoting, config, alias)
        return result


@flow
def backfill(config: str, first: str, last: str, overrides: dict[str, Any] | None = None) -> dict[str, Any]:
    """Train a run for each day that has none. It promotes nothing.

    Args:
        config: Path of a YAML config, relative to the folder that the flow runs in.
        first: The first day, such as 2026-03-01.
        last: The last day.
        overrides: Keys to change, as for train.
    """
    with keeping_workers(), publishing():
        return {"runs": [train(config, day) for day in find_missing_days(config, first, last, overrides)]}


@flow
def monitor(
    ref: str, storage: str | None = None, overrides: dict[str, Any] | None = None, config: str | None = None
) -> dict[str, Any]:
    """Score an alias's holder on the newest data, and emit keepbest.champion.unhealthy if it misses a floor.

    Args:
        ref: The alias, such as digits@champion.
        storage: A folder or s3://bucket/prefix. Default: the config's, else KEEPBEST_STORAGE, else the home store.
        overrides: As for promote. They hold for this check alone.
        config: A YAML config that names the store and the workers. The floors are the alias's own.
    """
    with publishing() as mlflow:
        return watch_on_ray(ref, storage, config, overrides, mlflow)
