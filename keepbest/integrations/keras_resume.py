"""A Keras model's state as a checkpoint holds it, and resuming a model that is compiled several times in one run."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import torch
from torch import nn

from keepbest.checkpoint.items import State
from keepbest.errors import InputError
from keepbest.integrations.fit import Fit
from keepbest.integrations.own_loop.run_writer import RunWriter
from keepbest.integrations.scores import single_numbers
from keepbest.integrations.stages import record_of
from keepbest.integrations.weights import Tensors
from keepbest.store.runs import StoredCheckpoint

_of_runs: "weakref.WeakKeyDictionary[RunWriter, Resumer]" = weakref.WeakKeyDictionary()


class Resumer:
    """Gives a checkpoint's optimizer state to the optimizer of the same stage, and to no other.

    Stages are counted by the optimizers that the callbacks meet, unless they are declared. A program that is run again
    compiles and fits its finished stages first, with no epochs left to do.
    """

    def __init__(self) -> None:
        self.epochs_done = 0
        self.settings: dict[str, Any] = {}  # Of the last optimizer, as it was first met.
        self._met: Any = None
        self._stage = 0  # Of the last optimizer.
        self._model: Any = None  # The model that is level with the run.
        self._waiting: tuple[StoredCheckpoint, int, State] | None = None  # With its stage, until training goes on.
        self._filled: Any = None  # The optimizer that has its state.

    @staticmethod
    def of(run: RunWriter) -> "Resumer":
        return _of_runs.setdefault(run, Resumer())

    def restore(self, fit: Fit, model: Any) -> int:
        self._meet(fit, model)
        if model is not self._model or self._waiting is not None:
            self._load(fit.run, model)
            self.rewind(fit)
        return self.epochs_done

    def before_fit(self, fit: Fit, model: Any) -> None:
        self._meet(fit, model)
        if self._waiting and self._waiting[1] == self._stage and self._filled is not model.optimizer:
            self._load(fit.run, model)

    def before_first_epoch(self, fit: Fit, model: Any) -> None:
        waiting, self._waiting, self._model = self._waiting, None, model
        fit.stage = self._stage if waiting or fit.stages.number or not fit.stages.reached() else fit.declared
        if waiting is None:
            return
        checkpoint, reached, state = waiting
        if self._stage < reached:
            raise fit.stages.done(self._stage, reached)
        if self._stage > reached and not state.finished:
            raise InputError(
                f"The newest checkpoint is from the middle of stage {reached}, and this model is compiled for stage "
                f"{self._stage}. Finish that stage, or say that this is it: KeepbestCallback(run, stage={reached})."
            )
        if self._stage == reached:
            torch.set_rng_state(state.random)
            fit.resume(checkpoint)

    def rewind(self, fit: Fit) -> None:
        """The random state, as the next stage must find it. A fit that has no epochs left still draws."""
        if self._waiting is not None:
            torch.set_rng_state(self._waiting[2].random)  # All that format 2 has.
            fit.resume(self._waiting[0])
            fit.restore_random_state()
            fit.saved = {}

    def _meet(self, fit: Fit, model: Any) -> None:
        if self._met is (optimizer := model.optimizer):
            return
        self._met, self._stage = optimizer, fit.declared or self._stage + 1
        rate = single_numbers({"lr": keras.ops.convert_to_numpy(getattr(optimizer, "learning_rate", 0))})
        self.settings = {"optimizer": type(optimizer).__name__, **rate}

    def _load(self, run: RunWriter, model: Any) -> None:
        weights, state = Weights(model), State(weights={}, finished=False)
        defaults, thawed = state.state_dict(), [(tensor, tensor.requires_grad) for tensor in weights.parameters()]
        if not run.restore(model=weights, keras=state) or (checkpoint := run._writer.resumed) is None:
            return
        state, reached = State(**defaults | state.state_dict()), record_of(checkpoint)["stage"]
        self._model, self._waiting, self.epochs_done = model, (checkpoint, reached, state), int(state.epochs_done)
        weights.load_state_dict(state.weights, strict=False)
        for tensor, requires_grad in thawed:
            tensor.requires_grad_(requires_grad)
        variables = seeds_of(model)
        if reached == self._stage:
            if not model.optimizer.built:
                model.optimizer.build(model.trainable_variables)
            variables, self._filled = other_variables(model), model.optimizer
            if [tuple(one.shape) for one in variables] != [tuple(one.shape) for one in state.variables]:
                raise InputError(
                    "The checkpoint was saved with another optimizer. Compile the model as it was, or if this is a "
                    f"new stage, give the callback stage={reached + 1}."
                )
        for variable, value in zip(variables, state.variables[len(state.variables) - len(variables) :], strict=False):
            variable.assign(value)


class Progress:
    """What the other callbacks have changed in themselves since the fit began, such as how long they have waited."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        kinds = [type(callback).__name__ for callback in callbacks]
        self._callbacks = {f"{kind} {kinds[:at].count(kind)}": callbacks[at] for at, kind in enumerate(kinds)}
        self._first = {name: dict(vars(callback)) for name, callback in self._callbacks.items()}

    def state(self) -> dict[str, dict[str, Any]]:
        return {
            name: {
                key: value
                for key, value in vars(callback).items()
                if _is_progress(value) and not key.startswith("_") and value is not self._first[name].get(key)
            }
            for name, callback in self._callbacks.items()
        }

    def load(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        for name, callback in self._callbacks.items():
            vars(callback).update(state.get(name, {}))


def _is_progress(value: Any) -> bool:
    """A number, or the weights that early stopping means to put back."""
    are_weights = type(value) is list and all(isinstance(one, np.ndarray) for one in value)
    return are_weights or isinstance(value, int | float | np.number)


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
    """The variables that a resume needs besides the weights."""
    return [*model.optimizer.variables, *seeds_of(model)]


def seeds_of(model: Any) -> list[Any]:
    """The states of the layers' random generators."""
    weights = {id(variable) for variable in model.weights}
    return [variable for variable in model.non_trainable_variables if id(variable) not in weights]


def averages_of(model: Any) -> Tensors:
    """The moving averages of an optimizer with `use_ema`, by their position among `other_variables`."""
    variables = enumerate(model.optimizer.variables)
    return {str(position): v.value.detach() for position, v in variables if v.name.endswith("average")}
