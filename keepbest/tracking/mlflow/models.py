"""Checkpoints as MLflow logged models, which point at the store and copy no weights."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlflow import pyfunc
from mlflow.entities import LoggedModelOutput
from mlflow.models import Model

from keepbest.store.runs import StoredCheckpoint
from keepbest.tracking import markdown
from keepbest.tracking.mlflow import names as mlflow_names
from keepbest.tracking.mlflow.client import Mlflow

CHECKPOINT_TAG = "keepbest.checkpoint"
POINTER = "checkpoint.json"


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
        params={**params, **facts},
        model_type="checkpoint",
    )


def complete_model(mlflow: Mlflow, run: Any, checkpoint: StoredCheckpoint, model: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, POINTER).write_text(json.dumps({"uri": checkpoint.uri, "id": checkpoint.saved.id}))
        description = Model(artifact_path=model.artifact_location, run_id=run.info.run_id, model_id=model.model_id)
        pyfunc.add_to_model(description, loader_module="keepbest.pyfunc", data=POINTER)
        description.save(str(Path(folder, "MLmodel")))
        mlflow.client.log_model_artifacts(model.model_id, folder)
    if all(output.model_id != model.model_id for output in (run.outputs.model_outputs if run.outputs else ())):
        mlflow.client.log_outputs(run.info.run_id, [LoggedModelOutput(model.model_id, checkpoint.saved.step)])
    mlflow.changes += 1
    return mlflow.client.finalize_logged_model(model.model_id, "READY")


def mark_listed(mlflow: Mlflow, model: Any, checkpoint: StoredCheckpoint) -> Any:
    """For one that was taken for damaged, and is whole after all. MLflow lets its tags change, but not its params."""
    if model.tags.get("keepbest.damaged") != "true":
        return model
    note = f"Checkpoint {markdown.code(checkpoint.uri)}, which was once incomplete and is whole again."
    mlflow.client.set_logged_model_tags(model.model_id, {"keepbest.damaged": "false", "mlflow.note.content": note})
    mlflow.changes += 1
    return mlflow.client.get_logged_model(model.model_id)


def mark_gone(mlflow: Mlflow, model: Any, fate: str) -> Any:
    """`fate` is "pruned" or "damaged"."""
    if model.tags.get(f"keepbest.{fate}") == "true":
        return model
    note = f"This checkpoint was {fate}, and can no longer be loaded."
    mlflow.client.set_logged_model_tags(model.model_id, {f"keepbest.{fate}": "true", "mlflow.note.content": note})
    if fate not in model.params:
        mlflow.client.log_model_params(model.model_id, {fate: "true"})
    mlflow.changes += 1
    return mlflow.client.get_logged_model(model.model_id)
