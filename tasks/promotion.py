"""The tasks of the promotion flow."""

import logging
from typing import Any

from prefect.artifacts import create_markdown_artifact

from keepbest.planning import promote
from keepbest.store.aliases import Alias, Decision
from keepbest.store.evaluations import StoredEvaluation
from keepbest.store.runs import StoredCheckpoint
from keepbest.system.provenance import user_name
from keepbest.tasks.evaluation import record_evaluation, run_on_ray
from keepbest.tracking import markdown
from keepbest.tracking.mlflow.publisher import Publisher
from keepbest.tracking.prefect import artifacts
from keepbest.tracking.prefect.runtime import announce_of_alias, current_flow_run, name_flow_run, task
from keepbest.tracking.servers import addresses

log = logging.getLogger(__name__)


@task
def challenge(
    challenger: StoredCheckpoint,
    name: str,
    config: str | None,
    overrides: dict[str, Any] | None,
    mlflow: Publisher,
    dry_run: bool,
) -> tuple[Alias, Decision]:
    """Score challenger and champion on the same examples, and record the verdict."""
    alias = Alias.beside(challenger, name)

    def record(evaluation: StoredEvaluation) -> None:
        record_evaluation(evaluation, mlflow, with_artifact=evaluation.record.checkpoint.id == challenger.saved.id)

    return alias, promote.challenge(
        challenger, alias, config, overrides, run_on_ray, record, current_flow_run(), dry_run=dry_run
    )


@task
def force_alias(checkpoint: StoredCheckpoint, name: str, dry_run: bool) -> tuple[Alias, Decision]:
    """Move the alias with no comparison."""
    alias = Alias.beside(checkpoint, name)
    return alias, promote.force(checkpoint, alias, current_flow_run(), dry_run=dry_run)


@task
def roll_back(
    ref: str, storage: str | None, config: str | None, name: str, force: bool, dry_run: bool
) -> tuple[Alias, Decision]:
    """Move the alias back to its previous holder."""
    alias = promote.alias_to_roll_back(ref, storage, config, name, force)
    name_flow_run(f"{alias} back")
    return alias, alias.roll_back(dry_run=dry_run, user=user_name(), flow_run=current_flow_run())


@task
def record_decision(alias: Alias, decision: Decision, mlflow: Publisher, dry_run: bool) -> dict[str, Any]:
    """Show the decision in Prefect, and bring MLflow's registry level with the alias."""
    result = promote.decision_json(alias, decision, dry_run=dry_run)
    log.info("%s", result["message"])
    if dry_run:
        return result | {"links": {"mlflow": None}, "serve": []}
    links = mlflow.publish_alias(alias)
    pages = {"The alias in MLflow's registry": links.get("version"), "This decision in MLflow": links.get("decision")}
    paragraphs = [
        f"**{markdown.text(result['headline'])}**",
        markdown.text(result["message"].removeprefix(result["headline"])),
    ]
    with artifacts.best_effort():
        text = "\n\n".join(paragraphs + [markdown.link(label, url) for label, url in pages.items() if url])
        create_markdown_artifact(text, key=artifacts.artifact_key("promotion", alias.experiment))
    announce_of_alias("keepbest.promotion.decided", alias, result)
    serve = addresses.serving_lines(links.get("model") or alias.experiment, alias.name) if result["servable"] else []
    return result | {"links": {"mlflow": links.get("version")}, "serve": serve}
