"""A Keras model's state as a checkpoint holds it, and resuming a model that is compiled several times in one run."""

import logging
import weakref
from typing import Any

import keras
import torch
from torch import nn

from keepbest.checkpoint.items import State
from keepbest.errors import InputError
from keepbest.integrations.own_loop.run_writer import RunWriter
from keepbest.integrations.scores import single_numbers
from keepbest.integrations.stages import Stages, StageSettings
from keepbest.integrations.weights import Tensors

log = logging.getLogger(__name__)

_of_runs: "weakref.WeakKeyDictionary[RunWriter, Resumer]" = weakref.WeakKeyDictionary()


class Resumer:
    """Gives a checkpoint's optimizer state to the optimizer of the same stage, and to no other.

    A program that is run again compiles and fits its finished stages first, with no epochs left to do.
    """

    def __init__(self) -> None:
        self.epochs_done = 0
        self._model: Any = None  # The model that is level with the run.
        self._current: Any = None  # The optimizer that the run's steps are counted by.
        self._optimizers: list[tuple[Any, StageSettings]] = []  # One for each time that the model was compiled.
        self._waiting: State | None = None  # The restored state, until training goes on from there.

    @staticmethod
    def of(run: RunWriter) -> "Resumer":
        return _of_runs.setdefault(run, Resumer())

    def restore(self, run: RunWriter, model: Any) -> int:
        stages = Stages.of(run)
        plan = self._plan(model)
        if self._current is not None and self._waiting is None and stages.plans and plan != stages.plans[-1]:
            return self.epochs_done  # The next stage, of a model that has just been through the one before.
        if self._waiting is None or self._fits(stages, model):
            self._load(run, model)
        if self._waiting is None:
            return 0
        if self._current is not model.optimizer and plan not in stages.plans and len(self._optimizers) == 1:
            log.warning("The model is compiled differently from before, so a new stage begins with a new optimizer.")
        ends = [end for known, end in zip(stages.plans, stages.ends, strict=False) if known == plan]
        return max([self.epochs_done, *ends]) if plan != stages.plans[-1] else self.epochs_done

    def before_fit(self, run: RunWriter, model: Any) -> None:
        self._plan(model)
        stages = Stages.of(run)
        if self._waiting is None or self._current is model.optimizer or not self._fits(stages, model):
            return
        if len(self._optimizers) <= len(stages.plans) or not self._waiting.finished:
            self._load(run, model)

    def before_first_epoch(self, stages: Stages, model: Any) -> None:
        plan, step = self._plan(model), int(model.optimizer.iterations)
        if self._current is model.optimizer:
            if self._waiting is not None:  # Dropout draws from torch's generator, and so does starting `fit`.
                torch.set_rng_state(self._waiting.random)
        elif self._waiting is not None and plan in stages.plans[len(self._optimizers) - 1 : -1]:
            raise InputError(
                f"The newest checkpoint is from stage {len(stages.plans)} of this run, and the model is compiled as "
                f"for stage {stages.plans.index(plan) + 1}, with epochs left to do. Skip the stages that are done."
            )
        else:
            stages.ends.extend([self.epochs_done] if stages.plans else [])
            stages.add(step, plan)
        self._current, self._waiting = model.optimizer, None

    def after_fit(self) -> None:
        if self._waiting is not None:  # The fit had no epochs left, so its draws must not reach the next stage.
            torch.set_rng_state(self._waiting.random)

    def _plan(self, model: Any) -> StageSettings:
        """The stage's settings as they were when its optimizer was first met, since callbacks change the rate."""
        if model is not self._model:
            self._model, self._current, self._optimizers, self._waiting = model, None, [], None
        optimizer = model.optimizer
        if not self._optimizers or self._optimizers[-1][0] is not optimizer:
            rate = single_numbers({"lr": keras.ops.convert_to_numpy(getattr(optimizer, "learning_rate", 0))})
            trained = [position for position, variable in enumerate(model.weights) if variable.trainable]
            self._optimizers.append((optimizer, {"optimizer": type(optimizer).__name__, "trained": trained, **rate}))
        return self._optimizers[-1][1]

    def _fits(self, stages: Stages, model: Any) -> bool:
        return self._plan(model) == stages.plans[-1]

    def _load(self, run: RunWriter, model: Any) -> None:
        stages, plan, weights = Stages.of(run), self._plan(model), Weights(model)
        state = State(weights={}, stages=None, finished=False)
        defaults, thawed = state.state_dict(), [(tensor, tensor.requires_grad) for tensor in weights.parameters()]
        if not run.restore(model=weights, keras=state):
            return
        self._waiting = state = State(**defaults | state.state_dict())
        weights.load_state_dict(state.weights, strict=False)
        for tensor, requires_grad in thawed:
            tensor.requires_grad_(requires_grad)
        stages.load(state.stages)
        stages.plans = stages.plans or [plan]
        self.epochs_done, self._current = int(state.epochs_done), None
        torch.set_rng_state(state.random)
        is_new = not int(model.optimizer.iterations)
        if plan != stages.plans[-1] and is_new and (plan in stages.plans or state.finished or self._optimizers[1:]):
            # The checkpoint's optimizer is that of another stage.
            seeds = seeds_of(model)
            for variable, value in zip(seeds, state.variables[len(state.variables) - len(seeds) :], strict=False):
                variable.assign(value)
            return
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        variables = other_variables(model)
        if [tuple(v.shape) for v in variables] != [tuple(v.shape) for v in state.variables]:
            raise InputError("The checkpoint was saved with another optimizer. Compile the model as it was.")
        if is_new and plan != stages.plans[-1]:
            log.warning("The checkpoint is from the middle of a fit, so its optimizer and learning rate are restored.")
        for variable, value in zip(variables, state.variables, strict=True):
            variable.assign(value)
        self._current, self._optimizers[-1] = model.optimizer, (model.optimizer, stages.plans[-1])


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
