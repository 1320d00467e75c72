"""An alias in MLflow's model registry: a version for each checkpoint that has held it."""

from collections.abc import Callable

from mlflow.exceptions import MlflowException

from keepbest.store.aliases import Alias
from keepbest.store.location import Location
from keepbest.tracking import markdown
from keepbest.tracking.mlflow.client import Mlflow
from keepbest.tracking.mlflow.models import CHECKPOINT_TAG
from keepbest.tracking.mlflow.runs import RunMirror
from keepbest.tracking.servers import addresses


def publish_alias(mlflow: Mlflow, alias: Alias, mirror_of: Callable[[Location], RunMirror]) -> str | None:
    """Returns a link to the version that the alias now names."""
    client, name = mlflow.client, alias.experiment
    moves = [decision for decision in alias.history() if decision.verdict.promoted]
    if not moves:
        return None
    _ensure_registered(mlflow, name)
    versions = _versions(mlflow, name)
    missing = {
        move.candidate.checkpoint.id: move for move in reversed(moves) if move.candidate.checkpoint.id not in versions
    }
    folder = alias.storage / alias.experiment / "runs"
    mirrors = {run: mirror_of(folder / run) for run in {move.candidate.run for move in missing.values()}}
    with mlflow.lock(f"registry/{name}"):
        versions = _versions(mlflow, name)
        for checkpoint_id, move in sorted(missing.items(), key=lambda entry: entry[1].time):
            if checkpoint_id not in versions and (model := mirrors[move.candidate.run].models.get(checkpoint_id)):
                version = client.create_model_version(
                    name,
                    f"models:/{model.model_id}",
                    run_id=model.source_run_id,
                    tags={CHECKPOINT_TAG: checkpoint_id},
                    description=markdown.text(f"{move.candidate}: {move.verdict.reason}"),
                    model_id=model.model_id,
                )
                versions[checkpoint_id] = str(version.version)
                mlflow.changes += 1
        current = alias.state().current  # Read last: another promotion may have moved it since.
        if current is None or (number := versions.get(current.checkpoint.id)) is None:
            return None
        if str(client.get_registered_model(name).aliases.get(alias.name)) != number:
            client.set_registered_model_alias(name, alias.name, number)
            mlflow.changes += 1
    return f"{addresses.mlflow_ui()}/#/models/{name}/versions/{number}?workflowType=machine_learning"


def _ensure_registered(mlflow: Mlflow, name: str) -> None:
    try:
        mlflow.client.create_registered_model(name)
        mlflow.changes += 1
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise


def _versions(mlflow: Mlflow, name: str) -> dict[str, str]:
    found = mlflow.client.search_model_versions(f"name = '{name}'")  # A name holds no quote.
    return {version.tags[CHECKPOINT_TAG]: str(version.version) for version in found if CHECKPOINT_TAG in version.tags}
