"""Keeping a trainer's scores together with the weights that earned them."""

import logging
import numbers
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from keepbest.distributed.wrappers import unwrap
from keepbest.errors import InputError, did_you_mean, listing
from keepbest.integrations.stages import Stages
from keepbest.integrations.weights import Tensors, copy_of, differing, has_shards, weights_of

log = logging.getLogger(__name__)


@dataclass
class Validation:
    weights: Tensors
    scores: dict[str, float] = field(default_factory=dict)
    data: Any = None  # What was scored.


class Witness:
    """Copies a model's weights at the moment that a validation first uses them, whoever has swapped them in."""

    def __init__(self) -> None:
        self.seen: Tensors | None = None
        self._earlier: Tensors | None = None
        self._hooks: list[RemovableHandle] = []

    def watch(self, model: nn.Module, when: Callable[[], bool] = lambda: True) -> None:
        """Forget what was seen, and look at the next forward pass for which `when` holds."""
        earlier = self.seen or self._earlier
        self.forget()
        self._earlier = earlier
        if has_shards(model):  # Reading a sharded model's state in mid-pass would shard it again.
            return
        users, root = weakref.WeakSet(filter(_uses_weights, model.modules())), weakref.ref(model)

        def hook(module: nn.Module, arguments: Any) -> None:
            if not torch.compiler.is_compiling() and module in users and when() and (found := root()) is not None:
                self.look(found)

        # A global hook leaves the model fit to be pickled or scripted, but torch.compile's wrapper warns of one.
        if all(unwrap(inner) is inner for inner in model.modules()):
            self._hooks = [nn.modules.module.register_module_forward_pre_hook(hook)]
        else:
            self._hooks = [inner.register_forward_pre_hook(hook) for inner in users]

    def look(self, model: nn.Module) -> None:
        """Also for after a validation's first batch, since compiled code runs no hooks."""
        self._unhook()
        if self.seen is None:
            self.seen = copy_of(model, self._earlier)

    def forget(self) -> None:
        self._unhook()
        self.seen = self._earlier = None

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


class Scorekeeper:
    """Decides which scores a save carries, and speaks up when the run's metric is not among them."""

    def __init__(self, stages: Stages) -> None:
        self._stages = stages
        self._ranked = False
        self._others: set[str] = set()  # The names of scores that came without the metric.

    def choose(self, model: nn.Module, validations: list[Validation]) -> Validation:
        """A step's scores, with the weights that earned them, as far as they differ from the model's present ones."""
        metric, scored = self._stages.metric, [validation for validation in validations if validation.scores]
        if not scored:
            return Validation({})
        main = next((validation for validation in reversed(scored) if metric in validation.scores), scored[0])
        alike = [validation for validation in scored if not differing(validation.weights, main.weights)]
        scores = {name: value for validation in alike for name, value in validation.scores.items()}
        if metric and metric not in scores:
            self._note_absence(metric, scores)
            return Validation({})
        live = weights_of(model)
        swapped = differing(main.weights, live)
        if live.keys() != main.weights.keys() or (swapped and has_shards(model)):
            log.warning(
                "The model has changed since it was validated, and the weights of then cannot be stored, because %s. "
                "This step is saved without scores.",
                "it is sharded" if live.keys() == main.weights.keys() else "it has gained or lost some",
            )
            return Validation({})
        self._ranked = True
        return Validation(swapped, scores, main.data)

    def finish(self) -> None:
        """For the end of training."""
        metric = self._stages.metric
        if not metric or self._ranked or self._stages.has_best():
            return
        if self._others:
            raise InputError(f"{_absence(metric, self._others)} The checkpoints are saved, but none is the best.")
        log.warning(
            'No checkpoint has the run\'s metric "%s", so none is the best. '
            "Validate at the steps that are saved, and report a score of that name.",
            metric,
        )

    def _note_absence(self, metric: str, scores: Mapping[str, float]) -> None:
        """It may come only now and then, so only what looks like a slip of the pen ends training."""
        if not (self._ranked or self._others or self._stages.has_best()):
            if get_close_matches(metric, scores, cutoff=0.85) or any(name.startswith(metric) for name in scores):
                raise InputError(_absence(metric, scores))
            log.warning("%s Steps are saved without scores until it is among them.", _absence(metric, scores))
        self._others |= set(scores)


def single_numbers(values: Mapping[str, Any]) -> dict[str, float]:
    """Trainers also log text, lists and whole matrices."""
    arrays = (torch.Tensor, np.ndarray, np.generic)
    plain = {k: v.item() if isinstance(v, arrays) and np.prod(v.shape) == 1 else v for k, v in values.items()}
    return {name: float(value) for name, value in plain.items() if isinstance(value, numbers.Real)}


def _absence(metric: str, names: Mapping[str, float] | set[str]) -> str:
    return f'The run\'s metric is "{metric}", and the scores are {listing(sorted(names))}.{did_you_mean(metric, names)}'


def _uses_weights(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
        return False
    return unwrap(module) is not module or next(module.parameters(recurse=False), None) is not None
