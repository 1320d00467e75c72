"""The promotion flow."""

from typing import Any

from keepbest.tasks.evaluation import resolve_checkpoint
from keepbest.tasks.promotion import challenge, force_alias, record_decision, roll_back
from keepbest.tracking.mlflow.publisher import Publisher
from keepbest.tracking.prefect.runtime import flow


@flow
def promote(
    ref: str,
    storage: str | None = None,
    overrides: dict[str, Any] | None = None,
    config: str | None = None,
    alias: str = "champion",
    force: bool = False,
    rollback: bool = False,
) -> dict[str, Any]:
    """Move an alias to a checkpoint, if a paired comparison shows it to be better than the present holder.

    Args:
        ref: The challenger, such as digits@best or a checkpoint's URI. With rollback, only its experiment counts.
        storage: A folder or s3://bucket/prefix. Default: the config's, else KEEPBEST_STORAGE, else the home store.
        overrides: Such as {"metric": "test_accuracy", "mode": "max", "margin": 0.01, "floors.test_f1": 0.9}.
        config: A YAML config whose promote block to use, in place of the run's own.
        alias: The alias to move.
        force: Move it without any comparison.
        rollback: Move it back to its previous holder.
    """
    with Publisher() as mlflow:
        if rollback:
            target, decision = roll_back(ref, storage, config, alias, force)
        elif force:
            target, decision = force_alias(resolve_checkpoint(ref, storage, config), alias)
        else:
            target, decision = challenge(resolve_checkpoint(ref, storage, config), alias, config, overrides, mlflow)
        return record_decision(target, decision, mlflow)
