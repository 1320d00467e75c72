"""What `mlflow.pyfunc.load_model` calls. Logged models name this module, so its path is a promise."""

import json
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from keepbest.data.batches import to_device
from keepbest.data.ordering import collate_in_order
from keepbest.data.parquet import rows_of
from keepbest.distributed.parallel import scoring_mode
from keepbest.errors import InputError
from keepbest.evaluation.outputs import as_array
from keepbest.evaluation.restoring import restoring
from keepbest.executors.isolation import left_as_it_was
from keepbest.recipes.context import WorkerContext
from keepbest.recipes.importing import UsersCode
from keepbest.recipes.inspection import find_items, load_recipe, modules_of
from keepbest.recipes.source import Bundle, stored_copy
from keepbest.store import resolution
from keepbest.store.records import Link

_one_at_a_time = threading.RLock()  # While a recipe runs, its modules hide any of the host's with the same names.


class Model:
    """A checkpoint's weights in the run's own copy of its recipe, in this process."""

    def __init__(self, link: Link) -> None:
        checkpoint = resolution.follow(link)
        run, code = checkpoint.run, checkpoint.start.recipe
        if code is None:
            raise InputError(f"{run} has no recipe. Load its weights with keepbest.load_checkpoint({link.uri!r}, ...).")
        bundle = stored_copy(run.folder, code, checkpoint.manifest.opened) if code.files else Bundle(code=code)
        self._code = UsersCode(bundle.but(started_in=None))
        self._context = WorkerContext(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
        with _one_at_a_time, self._code.entered(), left_as_it_was():
            recipe_type = load_recipe(self._code, ["predict_step"])
            with restoring(
                recipe_type, checkpoint.params or {}, checkpoint.start.snapshot, checkpoint, self._context
            ) as recipe:
                self.recipe = recipe

    def predict(self, model_input: Any, params: Any = None) -> Any:
        """Rows of a table become dicts, and rows of an array 1-tuples. A list holds the examples themselves."""
        is_frame = hasattr(model_input, "to_dict") and hasattr(model_input, "columns")
        if is_frame or isinstance(model_input, Mapping):
            columns = model_input.to_dict("list") if is_frame else model_input
            examples: list[Any] = rows_of({name: [_value(cell) for cell in cells] for name, cells in columns.items()})
        elif isinstance(model_input, np.ndarray | torch.Tensor):
            examples = [(row,) for row in model_input]
        else:
            examples = list(model_input)
        with (
            _one_at_a_time,
            self._code.entered(),
            scoring_mode(modules_of(find_items(self.recipe)), self._context.peers),
        ):
            batches = collate_in_order(self.recipe.collate, examples)
            outputs = [_plain(self.recipe.predict_step(to_device(batch, self._context.device))) for batch in batches]
        plain = outputs[0] if len(outputs) == 1 else {key: _joined([one[key] for one in outputs]) for key in outputs[0]}
        return (
            type(model_input)({key: list(value) for key, value in plain.items()}, model_input.index)
            if is_frame
            else plain
        )


def _plain(output: Any) -> dict[str, Any]:
    named = output if isinstance(output, Mapping) else {"prediction": output}
    return {key: as_array(value) if isinstance(value, torch.Tensor) else value for key, value in named.items()}


def _joined(parts: list[Any]) -> Any:
    regular = all(isinstance(part, np.ndarray) for part in parts) and len({part.shape[1:] for part in parts}) == 1
    return np.concatenate(parts) if regular else [row for part in parts for row in part]


def _value(cell: Any) -> Any:
    """A list of numbers as an array, which the default collate stacks where it would transpose a list."""
    array = np.array(cell) if isinstance(cell, list) else None
    return array if array is not None and array.dtype.kind in "biuf" else cell


def _load_pyfunc(pointer: str) -> Model:
    return Model(Link(**json.loads(Path(pointer).read_text())))
