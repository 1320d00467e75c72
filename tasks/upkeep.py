"""The task of the gc flow."""

import logging
from typing import Any

from prefect.artifacts import create_markdown_artifact

from keepbest.config.loading import load_config
from keepbest.results.wording import size
from keepbest.store.location import open_storage
from keepbest.store.upkeep.gc import Policy, plan_collection
from keepbest.tracking import markdown
from keepbest.tracking.mlflow.publisher import publish_changes
from keepbest.tracking.prefect import artifacts
from keepbest.tracking.prefect.runtime import name_flow_run, task

log = logging.getLogger(__name__)


@task
def collect_garbage(
    experiment: str | None,
    storage: str | None,
    config: str | None,
    older_than: str | None,
    keep_runs: int | None,
    dry_run: bool,
) -> dict[str, Any]:
    """Remove what the policy allows, tell MLflow, and record what went and what stayed."""
    if config:
        settings = load_config(config).config
        experiment, storage = settings.experiment if experiment is None else experiment, storage or settings.storage
    name_flow_run(experiment or "every experiment")
    plan = plan_collection(open_storage(storage), experiment, Policy.parse(older_than, keep_runs))
    if not dry_run:
        plan = plan.carry_out()
        publish_changes([removal.run for removal in plan.removals if removal.run])
    result = plan.to_json(dry_run=dry_run)
    log.info("%s", headline := f"{'Would remove' if dry_run else 'Removed'} {size(result['bytes'])}.")
    tables = {
        ("removed", "size"): [(found.what, size(found.size)) for found in plan.removals],
        ("kept", "why"): [*plan.kept.items()],
    }
    with artifacts.best_effort():
        text = "\n\n".join([headline, *(markdown.table(header, rows) for header, rows in tables.items() if rows)])
        create_markdown_artifact(text, key=artifacts.artifact_key("gc", experiment or "store"))
    return result
