"""For Keras 3 on its torch backend."""

from typing import Any

import keras
import torch
from torch import nn

from keepbest.errors import InputError
from keepbest.tensors.items import State
from keepbest.writing import RunWriter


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


class KeepbestCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Steps are the optimizer's iterations. A save at an epoch's end carries that epoch's `val_*` scores."""

    def __init__(self, run: RunWriter, *, every_steps: int | None = None, every_epochs: int | None = None) -> None:
        super().__init__()
        if every_steps and every_epochs:
            raise InputError("Give every_steps or every_epochs, not both.")
        self._run, self._every_steps, self._every_epochs = run, every_steps, every_epochs or int(not every_steps)
        self._epoch = self._seen = self._saved = 0
        self._random: torch.Tensor | None = None

    def restore(self, model: Any) -> int:
        """Load the newest checkpoint into a compiled model. Returns the `initial_epoch` for `fit`."""
        state = State()
        if not self._run.restore(model=Weights(model), keras=state):
            return 0
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        variables = _other_variables(model)
        if len(variables) != len(state.variables):
            raise InputError("The checkpoint was saved with another optimizer. Compile the model as it was.")
        for variable, value in zip(variables, state.variables, strict=True):
            variable.assign(value)
        self._random = state.random
        return int(state.epochs_done)

    def on_train_begin(self, logs: Any = None) -> None:
        self._seen = self._saved = self._step()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch + 1
        if self._random is not None:  # Dropout draws from torch's generator, and so does starting `fit`.
            torch.set_rng_state(self._random)
            self._random = None

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._every_steps:
            before, self._seen = self._seen, self._step()
            if self._seen // self._every_steps > before // self._every_steps:
                self._save({}, self._epoch - 1)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        numbers = {name: value for name, value in (logs or {}).items() if torch.as_tensor(value).numel() == 1}
        scores = {name: value for name, value in numbers.items() if name.startswith("val_")}
        self._run.log(self._step(), {name: value for name, value in numbers.items() if name not in scores})
        due = self._epoch % self._every_epochs == 0 if self._every_epochs else self._saved == self._step()
        # Not in on_train_end, by when EarlyStopping may have put back weights that these scores are not of.
        if due or self._epoch == self.params["epochs"] or self.model.stop_training:
            self._save(scores, self._epoch)

    def _step(self) -> int:
        return int(self.model.optimizer.iterations)

    def _save(self, scores: dict[str, float], epochs_done: int) -> None:
        self._saved = self._step()
        rest = State(epochs_done=epochs_done, variables=[v.value.detach() for v in _other_variables(self.model)])
        rest.random = torch.get_rng_state()
        self._run.save(self._saved, scores, epoch=self._epoch, model=Weights(self.model), keras=rest)


def _other_variables(model: Any) -> list[Any]:
    """The optimizer's, and the states of the layers' random generators."""
    weights = {id(variable) for variable in model.weights}
    return [*model.optimizer.variables, *(v for v in model.non_trainable_variables if id(v) not in weights)]
