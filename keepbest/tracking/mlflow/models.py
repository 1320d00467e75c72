"""Checkpoints as MLflow logged models, which point at the store until they are promoted."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlflow.entities import LoggedModelOutput

from keepbest.store.evaluations import StoredEvaluation
from keepbest.store.runs import StoredCheckpoint
from keepbest.system.secrets import hide
from keepbest.tracking import markdown
from keepbest.tracking.mlflow import model_folder
from keepbest.tracking.mlflow import names as mlflow_names
from keepbest.tracking.mlflow.client import Mlflow

CHECKPOINT_TAG = "keepbest.checkpoint"
SIGNED_TAG, EXAMPLE_TAG = "keepbest.signature_from", "keepbest.example_from"
ALONE_TAG = "keepbest.stands_alone"


def find_models(mlflow: Mlflow, run: Any, checkpoint_id: str | None = None) -> dict[str, Any]:
    """A training run's logged models, by checkpoint id."""
    query = f"source_run_id = '{run.info.run_id}'"
    query += f" AND tags.`{CHECKPOINT_TAG}` = '{checkpoint_id}'" if checkpoint_id and checkpoint_id.isalnum() else ""
    models: dict[str, Any] = {}
    token = None
    while True:
        page = mlflow.client.search_logged_models([run.info.experiment_id], query, max_results=50, page_token=token)
        models |= {model.tags[CHECKPOINT_TAG]: model for model in page if CHECKPOINT_TAG in model.tags}
        if not (token := page.token):
            return models


def find_model(mlflow: Mlflow, experiment_ids: list[str], checkpoint_id: str) -> Any:
    """The logged model of a checkpoint, or None where MLflow does not have it."""
    if not (experiment_ids and checkpoint_id.isalnum()):
        return None
    return next(
        iter(mlflow.client.search_logged_models(experiment_ids, f"tags.`{CHECKPOINT_TAG}` = '{checkpoint_id}'")), None
    )


def create_model(mlflow: Mlflow, run: Any, checkpoint: StoredCheckpoint, params: Mapping[str, str]) -> Any:
    """It stays pending until `complete_model`, so that an interrupted publisher's work is finished by the next."""
    saved = checkpoint.saved
    # A model's page shows its params, and not its tags.
    facts = {"checkpoint_uri": checkpoint.uri, "checkpoint_id": saved.id, "checkpoint_step": str(saved.step)}
    mlflow.changes += 1
    return mlflow.client.create_logged_model(
        run.info.experiment_id,
        name=mlflow_names.model_name(f"{checkpoint.run.name}-step-{saved.step}"),
        source_run_id=run.info.run_id,
        tags={CHECKPOINT_TAG: saved.id, "mlflow.note.content": f"Checkpoint {markdown.code(checkpoint.uri)}"},
        params={**hide(params, "params"), **facts},
        model_type="checkpoint",
    )


def complete_model(mlflow: Mlflow, run: Any, checkpoint: StoredCheckpoint, model: Any) -> Any:
    _log_description(mlflow, checkpoint, model, None, stands_alone=False)
    if all(output.model_id != model.model_id for output in (run.outputs.model_outputs if run.outputs else ())):
        mlflow.client.log_outputs(run.info.run_id, [LoggedModelOutput(model.model_id, checkpoint.saved.step)])
    mlflow.changes += 1
    return mlflow.client.finalize_logged_model(model.model_id, "READY")


def describe_input(mlflow: Mlflow, evaluation: StoredEvaluation, model: Any) -> Any:
    tag = EXAMPLE_TAG if evaluation.record.shows_examples else SIGNED_TAG
    if {tag, EXAMPLE_TAG} & model.tags.keys() or not model_folder.describes(evaluation):
        return model
    model = mlflow.client.get_logged_model(model.model_id)  # A promotion may have filled it since it was read.
    _log_description(mlflow, evaluation.checkpoint, model, evaluation, stands_alone=ALONE_TAG in model.tags)
    return _tagged(mlflow, model, {tag: evaluation.record.id})


def make_stand_alone(mlflow: Mlflow, checkpoint: StoredCheckpoint, model: Any) -> Any:
    """The description comes last, so that the model loads at every moment. Only a recipe can be served."""
    if ALONE_TAG in model.tags or checkpoint.start.recipe is None:
        return model
    with tempfile.TemporaryDirectory() as folder:
        model_folder.write_contents(Path(folder), checkpoint)
        mlflow.client.log_model_artifacts(model.model_id, folder)
    _log_description(mlflow, checkpoint, model, model_folder.best_description(checkpoint), stands_alone=True)
    return _tagged(mlflow, model, {ALONE_TAG: "true"})


def _log_description(
    mlflow: Mlflow, checkpoint: StoredCheckpoint, model: Any, evaluation: StoredEvaluation | None, *, stands_alone: bool
) -> None:
    identity = {"artifact_path": model.artifact_location, "run_id": model.source_run_id, "model_id": model.model_id}
    with tempfile.TemporaryDirectory() as folder:
        model_folder.write_description(Path(folder), checkpoint, evaluation, stands_alone=stands_alone, **identity)
        mlflow.client.log_model_artifacts(model.model_id, folder)


def _tagged(mlflow: Mlflow, model: Any, tags: dict[str, str]) -> Any:
    mlflow.client.set_logged_model_tags(model.model_id, tags)
    mlflow.changes += 1
    return mlflow.client.get_logged_model(model.model_id)


def mark_listed(mlflow: Mlflow, model: Any, checkpoint: StoredCheckpoint) -> Any:
    """For one that was taken for damaged or removed, and is whole. MLflow lets its tags change, but not its params."""
    if not (
        undone := {tag: "false" for tag in ("keepbest.damaged", "keepbest.removed") if model.tags.get(tag) == "true"}
    ):
        return model
    note = f"Checkpoint {markdown.code(checkpoint.uri)}, which was once incomplete and is whole again."
    return _tagged(mlflow, model, undone | {"mlflow.note.content": note})


def mark_gone(mlflow: Mlflow, model: Any, fate: str) -> Any:
    """`fate` is "pruned", "removed" or "damaged"."""
    if any(model.tags.get(f"keepbest.{known}") == "true" for known in (fate, "pruned", "removed")):
        return model
    note = f"This checkpoint was {fate}, and "
    note += "only this model's own copy is left." if ALONE_TAG in model.tags else "can no longer be loaded."
    mlflow.client.set_logged_model_tags(model.model_id, {f"keepbest.{fate}": "true", "mlflow.note.content": note})
    if fate not in model.params:
        mlflow.client.log_model_params(model.model_id, {fate: "true"})
    mlflow.changes += 1
    return mlflow.client.get_logged_model(model.model_id)
