"""The flow that keeps a store from growing without end."""

from typing import Any

from keepbest.tasks.upkeep import collect_garbage
from keepbest.tracking.prefect.runtime import flow


@flow
def gc(
    experiment: str | None = None,
    storage: str | None = None,
    config: str | None = None,
    older_than: str | None = None,
    keep_runs: int | None = None,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Remove leftovers and old logs; with a policy, old runs too. It does not ask.

    Args:
        experiment: Default: the config's, else every experiment in the store.
        storage: A folder or s3://bucket/prefix. Default: the config's, else KEEPBEST_STORAGE, else the home store.
        config: A YAML config that names the store and the experiment.
        older_than: Remove runs that ended longer ago, such as 30d.
        keep_runs: Remove all but each experiment's newest N runs. With both, a run must be past both.
        dry_run: Say what would be removed, and change nothing.
    """
    return collect_garbage(experiment, storage, config, older_than, keep_runs, dry_run)
