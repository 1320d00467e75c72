"""Checkpoints as MLflow logged models, which point at the store and copy no weights."""

import json
import platform
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from mlflow import pyfunc
from mlflow.entities import LoggedModelOutput
from mlflow.exceptions import MlflowException
from mlflow.models import Model, infer_signature

from keepbest.internals.mlflow import save_example
from keepbest.store.evaluations import Inputs, StoredEvaluation
from keepbest.store.runs import StoredCheckpoint
from keepbest.system.secrets import alike, hide
from keepbest.tracking import markdown
from keepbest.tracking.mlflow import names as mlflow_names
from keepbest.tracking.mlflow.client import Mlflow

CHECKPOINT_TAG = "keepbest.checkpoint"
SIGNED_TAG, EXAMPLE_TAG = "keepbest.signature_from", "keepbest.example_from"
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
    log_files(mlflow, checkpoint, model, Inputs())
    if all(output.model_id != model.model_id for output in (run.outputs.model_outputs if run.outputs else ())):
        mlflow.client.log_outputs(run.info.run_id, [LoggedModelOutput(model.model_id, checkpoint.saved.step)])
    mlflow.changes += 1
    return mlflow.client.finalize_logged_model(model.model_id, "READY")


def log_files(
    mlflow: Mlflow, checkpoint: StoredCheckpoint, model: Any, inputs: Inputs, *, show_example: bool = False
) -> None:
    """The pointer and the requirements; and once an evaluation has found what the model takes, its signature."""
    packages = dict(checkpoint.start.packages)
    python = packages.pop("python", platform.python_version())
    needed = [f"{name}=={version.partition('+')[0]}" for name, version in sorted(packages.items())]
    with tempfile.TemporaryDirectory() as folder:
        pointer = {
            "uri": checkpoint.uri,
            "id": checkpoint.saved.id,
            "serving": inputs.serving and inputs.serving.model_dump(),
        }
        Path(folder, POINTER).write_text(json.dumps(pointer))
        Path(folder, "requirements.txt").write_text("\n".join(needed) + "\n")
        environment = {"python": python, "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]}
        Path(folder, "python_env.yaml").write_text(json.dumps(environment))
        description = Model(artifact_path=model.artifact_location, run_id=model.source_run_id, model_id=model.model_id)
        pyfunc.add_to_model(description, loader_module="keepbest.pyfunc", data=POINTER, python_env="python_env.yaml")
        if inputs.serving:
            example = _example_of(inputs)
            description.signature = infer_signature(example, pd.DataFrame([inputs.answer]))
            if show_example:
                save_example(description, example, folder)
        description.save(str(Path(folder, "MLmodel")))
        mlflow.client.log_model_artifacts(model.model_id, folder)


def describe_input(mlflow: Mlflow, evaluation: StoredEvaluation, model: Any) -> Any:
    """From an evaluation with the code that is served, which is the run's own."""
    own = evaluation.checkpoint.start.recipe
    is_served = own is not None and (own.meaning or own.digest) == (
        evaluation.record.code.meaning or evaluation.record.code.digest
    )
    is_served &= alike(evaluation.record.params, evaluation.checkpoint.params)
    tag = EXAMPLE_TAG if evaluation.record.shows_examples else SIGNED_TAG
    if not is_served or {tag, EXAMPLE_TAG} & model.tags.keys() or not (inputs := evaluation.read_inputs()).serving:
        return model
    try:
        log_files(mlflow, evaluation.checkpoint, model, inputs, show_example=tag == EXAMPLE_TAG)
    except MlflowException as error:
        if error.error_code != "INVALID_PARAMETER_VALUE":  # Which says that it has no type for some value.
            raise
    mlflow.client.set_logged_model_tags(model.model_id, {tag: evaluation.record.id})
    mlflow.changes += 1
    return mlflow.client.get_logged_model(model.model_id)


def _example_of(inputs: Inputs) -> Any:
    assert inputs.serving is not None
    if inputs.serving.form == "dict":
        return pd.DataFrame([inputs.example])
    value, dtype = inputs.example[""], inputs.serving.fields[""].dtype
    return [value] if isinstance(value, str) else np.array([value], "float32" if dtype == "bfloat16" else dtype)


def mark_listed(mlflow: Mlflow, model: Any, checkpoint: StoredCheckpoint) -> Any:
    """For one that was taken for damaged or removed, and is whole. MLflow lets its tags change, but not its params."""
    if not (
        undone := {tag: "false" for tag in ("keepbest.damaged", "keepbest.removed") if model.tags.get(tag) == "true"}
    ):
        return model
    note = f"Checkpoint {markdown.code(checkpoint.uri)}, which was once incomplete and is whole again."
    mlflow.client.set_logged_model_tags(model.model_id, undone | {"mlflow.note.content": note})
    mlflow.changes += 1
    return mlflow.client.get_logged_model(model.model_id)


def mark_gone(mlflow: Mlflow, model: Any, fate: str) -> Any:
    """`fate` is "pruned", "removed" or "damaged"."""
    if any(model.tags.get(f"keepbest.{known}") == "true" for known in (fate, "pruned", "removed")):
        return model
    note = f"This checkpoint was {fate}, and can no longer be loaded."
    mlflow.client.set_logged_model_tags(model.model_id, {f"keepbest.{fate}": "true", "mlflow.note.content": note})
    if fate not in model.params:
        mlflow.client.log_model_params(model.model_id, {fate: "true"})
    mlflow.changes += 1
    return mlflow.client.get_logged_model(model.model_id)
