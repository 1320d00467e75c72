"""Gradients that no optimizer has used yet, as when a recipe accumulates them over several steps."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from keepbest.distributed.shards import local_part
from keepbest.distributed.wrappers import parameter_names
from keepbest.internals.torch import sparse_parts, takes_step_hooks, writes_to
from keepbest.recipe.inspection import modules_of

_MOST_UNCLAIMED = 64 * 2**20  # Of weights that no optimizer trains. They count only through a clipped norm.


class Gradients:
    def __init__(self) -> None:
        self._used: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}  # By the id of the parameter.
        self._watched: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def watch(self, items: Mapping[str, Any]) -> None:
        for optimizer in _optimizers(items):
            # A wrapper that never ran `Optimizer.__init__` has no hooks, so its gradients are always saved.
            if optimizer not in self._watched and takes_step_hooks(optimizer):
                self._watched.add(optimizer)
                optimizer.register_step_post_hook(self._note_step)

    def unused(self, items: Mapping[str, Any]) -> dict[str, Any]:
        """By name: this rank's part of each, or None for one that is all zeros."""
        self.watch(items)
        optimizers = _optimizers(items)
        trained = {id(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
        found = {
            name: (parameter, parameter.grad)
            for name, parameter in _parameters(items).items()
            if parameter.grad is not None and not self._is_used(parameter, parameter.grad)
        }
        if optimizers and sum(p.nbytes for p, _ in found.values() if id(p) not in trained) > _MOST_UNCLAIMED:
            found = {name: pair for name, pair in found.items() if id(pair[0]) in trained}
        return {name: _stored(gradient) for name, (_, gradient) in found.items()}

    def restore(self, items: Mapping[str, Any], saved: Mapping[str, Any]) -> list[str]:
        """Returns the parameters whose gradients were sharded otherwise, and are left out."""
        parameters, unfit = _parameters(items), []
        for name, stored in saved.items():
            parameter = parameters[name]
            if isinstance(stored, tuple):
                parameter.grad = torch.sparse_coo_tensor(stored[0], stored[1], parameter.shape, device=parameter.device)
            elif stored is None or stored.shape == local_part(parameter)[0].shape:
                parameter.grad = torch.zeros_like(parameter)
                if stored is not None:
                    local_part(parameter.grad)[0].copy_(stored)
            else:
                unfit.append(f"self.{name}")
        return unfit

    def _note_step(self, optimizer: Optimizer, *arguments: Any) -> None:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    self._used[id(parameter)] = (weakref.ref(gradient), writes_to(gradient))

    def _is_used(self, parameter: nn.Parameter, gradient: torch.Tensor) -> bool:
        used, version = self._used.get(id(parameter), (None, 0))
        return used is not None and used() is gradient and version == writes_to(gradient)


def _optimizers(items: Mapping[str, Any]) -> list[Optimizer]:
    return [item for item in items.values() if isinstance(item, Optimizer)]


def _parameters(items: Mapping[str, Any]) -> dict[str, nn.Parameter]:
    names = parameter_names(items)
    return {names[id(parameter)]: parameter for module in modules_of(items) for parameter in module.parameters()}


def _stored(gradient: torch.Tensor) -> Any:
    if gradient.is_sparse:
        return sparse_parts(gradient)
    return local if (local := local_part(gradient)[0]).any() else None
