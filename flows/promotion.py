"""The promotion flow."""

from typing import Any

from keepbest.tasks.evaluation import resolve_checkpoint
from keepbest.tasks.promotion import challenge, force_alias, record_decision, roll_back
from keepbest.tracking.mlflow.publisher import publishing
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
    dry_run: bool = False,
) -> dict[str, Any]:
    """Move an alias to a checkpoint, if a paired comparison shows it to be better than the present holder.

    Args:
        ref: The challenger, such as digits@best or a checkpoint's URI. With rollback, only its experiment counts.
        storage: A folder or s3://bucket/prefix. Default: the config's, else KEEPBEST_STORAGE, else the home store.
        overrides: Such as {"metric": "test_accuracy", "mode": "max", "margin": 0.01, "floors.test_f1": 0.9}.
        config: A YAML config whose promote block becomes the alias's rule.
        alias: The alias to move.
        force: Move it without any comparison.
        rollback: Move it back to its previous holder.
        dry_run: Decide, and record nothing.
    """
    with publishing() as mlflow:
        if rollback:
            target, decision = roll_back(ref, storage, config, alias, force, dry_run)
        elif force:
            target, decision = force_alias(resolve_checkpoint(ref, storage, config), alias, dry_run)
        else:
            challenger = resolve_checkpoint(ref, storage, config)
            target, decision = challenge(challenger, alias, config, overrides, mlflow, dry_run)
        return record_decision(target, decision, mlflow, dry_run)
