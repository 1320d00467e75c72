"""The tasks of the promotion flow."""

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
from keepbest.tracking.prefect.runtime import announce_decision, current_flow_run, name_flow_run, task
from keepbest.tracking.servers import addresses


@task
def challenge(
    challenger: StoredCheckpoint, name: str, config: str | None, overrides: dict[str, Any] | None, mlflow: Publisher
) -> tuple[Alias, Decision]:
    """Score challenger and champion on the same examples, and record the verdict."""
    alias = Alias.beside(challenger, name)

    def record(evaluation: StoredEvaluation) -> None:
        record_evaluation(evaluation, mlflow, with_artifact=evaluation.record.checkpoint.id == challenger.saved.id)

    return alias, promote.challenge(challenger, alias, config, overrides, run_on_ray, record, current_flow_run())


@task
def force_alias(checkpoint: StoredCheckpoint, name: str) -> tuple[Alias, Decision]:
    """Move the alias with no comparison."""
    alias = Alias.beside(checkpoint, name)
    return alias, promote.force(checkpoint, alias, current_flow_run())


@task
def roll_back(ref: str, storage: str | None, config: str | None, name: str, force: bool) -> tuple[Alias, Decision]:
    """Move the alias back to its previous holder."""
    alias = promote.alias_to_roll_back(ref, storage, config, name, force)
    name_flow_run(f"{alias} back")
    return alias, alias.roll_back(user=user_name(), flow_run=current_flow_run())


@task
def record_decision(alias: Alias, decision: Decision, mlflow: Publisher) -> dict[str, Any]:
    """Show the decision in Prefect, and bring MLflow's registry level with the alias."""
    verdict, checkpoint = decision.verdict, alias.checkpoint_of(decision.candidate)
    version = mlflow.publish_alias(alias).get("version")
    headline = f"{checkpoint} {'is now' if verdict.promoted else 'did not become'} {alias}."
    paragraphs = [f"**{markdown.text(headline)}**", markdown.text(verdict.reason)]
    with artifacts.best_effort():
        text = "\n\n".join(paragraphs + ([markdown.link("The alias in MLflow's registry", version)] if version else []))
        create_markdown_artifact(text, key=artifacts.artifact_key("promotion", alias.experiment))
    result = promote.decision_json(alias, decision)
    announce_decision(alias, result, f"{headline} {verdict.reason}")
    return result | {"links": {"mlflow": version}, "serve": addresses.serving_lines(alias.experiment, alias.name)}
