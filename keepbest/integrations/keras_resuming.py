"""Resuming a Keras model that may be compiled several times in one run."""

import logging
import weakref
from typing import Any

import keras
import torch

from keepbest.checkpoint.items import State
from keepbest.errors import InputError
from keepbest.integrations.keras_variables import Weights, other_variables, seeds_of
from keepbest.integrations.scores import single_numbers
from keepbest.integrations.stages import Plan, Stages
from keepbest.own_loop.run_writer import RunWriter

log = logging.getLogger(__name__)

_of_runs: "weakref.WeakKeyDictionary[RunWriter, Resumer]" = weakref.WeakKeyDictionary()


class Resumer:
    """Gives a checkpoint's optimizer state to the optimizer of the same stage, and to no other.

    A program that is run again compiles and fits its finished stages first, with no epochs left to do.
    """

    def __init__(self) -> None:
        self.epochs_done = 0
        self._model: Any = None  # Is level with the run.
        self._current: Any = None  # The optimizer that the run's steps are counted by.
        self._optimizers: list[tuple[Any, Plan]] = []  # Each that this model was compiled with.
        self._waiting: State | None = None  # Restored, and not yet trained on from.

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
        if self._waiting is not None:  # It had nothing to do, so the next stage starts as it would have.
            torch.set_rng_state(self._waiting.random)

    def _plan(self, model: Any) -> Plan:
        """As it was when the optimizer was first met, since callbacks change the learning rate."""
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
