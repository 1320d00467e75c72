"""The files of an MLflow model: one that points at a checkpoint in the store, or one that stands alone."""

import json
import os
import platform
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from mlflow import pyfunc
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature, infer_signature
from mlflow.types.schema import AnyType, ColSpec, Schema, TensorSpec

from keepbest.internals.mlflow import save_example
from keepbest.recipe.packages import requirements_of
from keepbest.store.evaluations import Inputs, StoredEvaluation, evaluations_of
from keepbest.store.location import Location
from keepbest.store.manifest import Field
from keepbest.store.runs import StoredCheckpoint
from keepbest.store.upkeep.copy import copy_for_serving
from keepbest.system.secrets import alike

POINTER = "checkpoint.json"

_PACKAGE = Path(__file__).parents[2]
_LOADER = "keepbest_model"
_LOADER_SOURCE = '''"""Loads this model with the keepbest that is installed, or else with the one beside this file."""

import os
import sys

sys.path.append(os.path.join(os.path.dirname(__file__), "keepbest.zip"))

from keepbest.pyfunc import _load_pyfunc
'''


def write_description(
    folder: Path,
    checkpoint: StoredCheckpoint,
    evaluation: StoredEvaluation | None,
    *,
    stands_alone: bool,
    **identity: Any,
) -> None:
    """The pointer and the requirements; and once an evaluation has found what the model takes, its signature."""
    inputs = evaluation.read_inputs() if evaluation else Inputs()
    pointer = {"uri": checkpoint.uri, "id": checkpoint.saved.id, "stands_alone": stands_alone}
    (folder / POINTER).write_text(json.dumps(pointer | {"serving": inputs.serving and inputs.serving.model_dump()}))
    needed = requirements_of(checkpoint) + ["# This model also needs keepbest, and its store."] * (not stands_alone)
    (folder / "requirements.txt").write_text("\n".join(needed) + "\n")
    python = checkpoint.start.packages.get("python", platform.python_version())
    environment = {"python": python, "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]}
    (folder / "python_env.yaml").write_text(json.dumps(environment))
    loader = {"loader_module": _LOADER, "code": "code"} if stands_alone else {"loader_module": "keepbest.pyfunc"}
    pyfunc.add_to_model(description := Model(**identity), data=POINTER, python_env="python_env.yaml", **loader)
    if evaluation and inputs.serving:
        description.signature = ModelSignature(_schema(inputs, checkpoint.manifest.fields), _outputs(inputs))
        if evaluation.record.shows_examples:
            save_example(description, _example_of(inputs), str(folder))
    description.save(str(folder / "MLmodel"))


def write_contents(folder: Path, checkpoint: StoredCheckpoint) -> None:
    """What lets a model stand alone: its checkpoint, its recipe, and keepbest, which no index has."""
    copy_for_serving(checkpoint, Location(str(folder / "run")))
    (code := folder / "code").mkdir()
    (code / f"{_LOADER}.py").write_text(_LOADER_SOURCE)
    with zipfile.ZipFile(code / "keepbest.zip", "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for parent, _, names in sorted(os.walk(_PACKAGE, followlinks=True)):
            for file in (Path(parent, name) for name in sorted(names) if name.endswith(".py")):
                archive.write(file, file.relative_to(_PACKAGE.parent))


def describes(evaluation: StoredEvaluation) -> bool:
    """Whether it ran the code that is served, which is the run's own, and found what that takes."""
    own, record = evaluation.checkpoint.start.recipe, evaluation.record
    is_own = own is not None and (own.meaning or own.digest) == (record.code.meaning or record.code.digest)
    return is_own and alike(record.params, evaluation.checkpoint.params) and bool(evaluation.read_inputs().serving)


def best_description(checkpoint: StoredCheckpoint) -> StoredEvaluation | None:
    """One that may show an example comes first."""
    found = evaluations_of(checkpoint.run, checkpoint.saved.id)
    return next(filter(describes, sorted(found, key=lambda one: not one.record.shows_examples)), None)


def _schema(inputs: Inputs, fields: Mapping[str, Field]) -> Schema:
    """MLflow's server casts a request to these types, and an integer would make 2 of 2.75."""
    assert inputs.serving is not None
    if inputs.serving.form == "dict":
        fields = {**inputs.serving.fields, **fields}
        return Schema([_column(name, value, fields[name]) for name, value in inputs.example.items()])
    if isinstance(example := _example_of(inputs), list):
        return Schema([ColSpec("string")])
    return Schema(
        [TensorSpec(example.dtype if example.dtype.kind == "f" else np.dtype(float), (-1, *example.shape[1:]))]
    )


def _column(name: str, value: Any, field: Field) -> ColSpec:
    """Only plain types can be posted as CSV. A whole number is a double if the model knows to make it whole again."""
    types: dict[type, Any] = {float: "double", str: "string", bool: "boolean"}
    types[int] = "long" if field.is_large else "double" if field.dtype else None
    return ColSpec(types.get(type(value)) or AnyType(), name, required=field.gap is None)


def _outputs(inputs: Inputs) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # Its hint about integers is for inputs.
            return infer_signature(model_output=pd.DataFrame([inputs.answer])).outputs
    except MlflowException as error:
        if error.error_code != "INVALID_PARAMETER_VALUE":  # Which says that it has no type for some value.
            raise
        return None


def _example_of(inputs: Inputs) -> Any:
    assert inputs.serving is not None
    if inputs.serving.form == "dict":
        return pd.DataFrame([inputs.example])
    value, field = inputs.example[""], inputs.serving.fields[""]
    dtype = None if field.holder == "plain" else "float32" if field.dtype == "bfloat16" else field.dtype
    return [value] if isinstance(value, str) else np.array([value], dtype)
