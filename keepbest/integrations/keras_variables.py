"""A Keras model's variables, as torch tensors."""

from typing import Any

import keras
from torch import nn

from keepbest.errors import InputError
from keepbest.integrations.weights import Tensors


class Weights(nn.Module):
    """A built Keras model as a torch module whose keys are positions. Keras's own names differ between processes."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        if keras.backend.backend() != "torch":
            raise InputError(f"Keras runs on {keras.backend.backend()}. Set KERAS_BACKEND=torch before importing it.")
        if not model.built:
            raise InputError("The Keras model has no weights yet. Give it a keras.Input, or call model.build(...).")
        for position, variable in enumerate(model.weights):
            self.register_parameter(f"{position}_{variable.name.replace('.', '_')}", variable.value)
        self._call = model.__call__

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, training=self.training, **kwargs)


def other_variables(model: Any) -> list[Any]:
    return [*model.optimizer.variables, *seeds_of(model)]


def seeds_of(model: Any) -> list[Any]:
    """The states of the layers' random generators."""
    weights = {id(variable) for variable in model.weights}
    return [variable for variable in model.non_trainable_variables if id(variable) not in weights]


def averages_of(model: Any) -> Tensors:
    """The moving averages of an optimizer with `use_ema`, by their position among `other_variables`."""
    variables = enumerate(model.optimizer.variables)
    return {str(position): v.value.detach() for position, v in variables if v.name.endswith("average")}
