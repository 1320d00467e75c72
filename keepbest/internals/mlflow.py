"""MLflow's private names. A served model uses this module too, so it imports MLflow only where it must."""

import functools
import sys
from typing import Any


def save_example(model: Any, example: Any, folder: str) -> None:
    """Write an input example beside an MLmodel. The only public way is `save_model`, which makes the whole model."""
    from mlflow.models.utils import _save_example

    _save_example(model, example, folder)


@functools.cache
def leave_input_as_it_is(loader_modules: tuple[str, ...]) -> None:
    """A signature has room for one kind of input, and MLflow would refuse the others that a recipe takes.

    It has no setting for that, so this wraps a private function, and only for the models of these loaders.
    """
    pyfunc: Any = sys.modules.get("mlflow.pyfunc")
    if usual := getattr(pyfunc, "_validate_prediction_input", None):

        def validate(data: Any, params: Any, input_schema: Any, params_schema: Any, flavor: Any = None) -> Any:
            return usual(data, params, None if flavor in loader_modules else input_schema, params_schema, flavor)

        pyfunc._validate_prediction_input = validate
