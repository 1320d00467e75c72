"""What `mlflow.pyfunc.load_model` calls. Logged models name this module, so its path is a promise."""

import json
import threading
from pathlib import Path
from typing import Any

from keepbest.errors import InputError
from keepbest.evaluation.restore import Task, restoring
from keepbest.evaluation.serve import answer, as_examples, is_frame
from keepbest.executors.isolation import left_as_it_was
from keepbest.internals.mlflow import leave_input_as_it_is
from keepbest.recipe.context import WorkerContext
from keepbest.recipe.importing import UsersCode
from keepbest.recipe.inspection import load_recipe
from keepbest.recipe.relocation import relocated, relocated_code
from keepbest.recipe.source import Bundle, stored_copy
from keepbest.store import resolution
from keepbest.store.evaluations import Serving
from keepbest.store.records import Link
from keepbest.system import devices

_one_at_a_time = threading.RLock()  # While a recipe runs, its modules hide any of the host's with the same names.


class Model:
    """A checkpoint's weights in the run's own copy of its recipe, in this process."""

    def __init__(self, link: Link, serving: Serving | None = None) -> None:
        self._serving = serving
        checkpoint = resolution.follow(link)
        self._fields = checkpoint.manifest.fields
        run, start, here = checkpoint.run, checkpoint.start, str(Path.cwd())
        code = relocated_code(start.recipe, start, here)
        if code is None:
            raise InputError(f"{run} has no recipe. Load its weights with keepbest.load_checkpoint({link.uri!r}, ...).")
        opened = checkpoint.manifest.opened
        bundle = stored_copy(run.folder, code, opened, needs_data=False) if code.files else Bundle(code=code)
        # These were taken from the project, since the run has no copy.
        self.private_files = [path for path in bundle.private if path not in opened or not opened[path].is_data]
        self._code = UsersCode(bundle.but(started_in=None))
        self._context = WorkerContext(devices.for_serving())
        with _one_at_a_time, self._code.entered(), left_as_it_was():
            recipe_type = load_recipe(self._code, ["predict_step"])
            params = relocated(checkpoint.params or {}, start, here)
            task = Task(link, params, start.snapshot, start.as_of, is_served=True)
            imported = set(self._code.opened.inputs())  # Libraries read their own caches as they are imported.
            with restoring(recipe_type, task, checkpoint, self._context) as recipe:
                self.recipe = recipe
            read, root = sorted(self._code.opened.inputs().keys() - imported), self._code.root
            self.outside_files = [path for path in read if not (root and Path(path).is_relative_to(root))]

    def predict(self, model_input: Any, params: Any = None) -> Any:
        """A DataFrame is answered with one, and all else with a dict of columns."""
        with _one_at_a_time, self._code.entered():
            found = answer(self.recipe, as_examples(model_input, self._serving, self._fields), self._context.device)
        if is_frame(model_input):
            return type(model_input)({key: list(value) for key, value in found.items()}, model_input.index)
        return found


def _load_pyfunc(pointer: str) -> Model:
    leave_input_as_it_is((__name__, "keepbest_model"))
    return load(Path(pointer))


def load(pointer: Path) -> Model:
    given = json.loads(pointer.read_text())
    link = Link(**given)
    if given.get("stands_alone"):
        link = link.but(uri=str(pointer.absolute().with_name("run").joinpath(*link.uri.split("/")[-2:])))
    return Model(link, Serving(**given["serving"]) if given.get("serving") else None)
