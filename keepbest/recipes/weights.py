"""Parameters and optimizer settings as they were before a pass over validation data."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from keepbest.distributed.shards import local_part
from keepbest.recipes.changes import signature, size_of
from keepbest.recipes.inspection import modules_of
from keepbest.recipes.reach import PLAIN

_MOST_WEIGHTS = 128 * 2**20  # Of a larger model, only the weights that torch's own layers are known to change.
_SAMPLED = 64


class Weights:
    def __init__(self, items: Mapping[str, Any]) -> None:
        modules = dict.fromkeys(module for root in modules_of(items) for module in root.modules())
        found = {weight: module for module in modules for weight in module.parameters(recurse=False)}
        usable = [w for w in found if not (nn.parameter.is_lazy(w) or w.is_meta) and type(_local(w)) is torch.Tensor]
        self._renormed = {weight for weight in usable if getattr(found[weight], "max_norm", None) is not None}
        self.are_copied = sum(map(size_of, usable)) <= _MOST_WEIGHTS
        self._were = {weight: (_local(weight), self._part(weight).clone()) for weight in usable}
        self._tables = [table for item in items.values() for table in _tables_of(item)]
        self._settings = [_settings(table) for table in self._tables]
        self._changed: list[nn.Parameter] = []

    def compare(self) -> bool:
        """Whether the recipe's own code has changed any weight."""
        self._changed = [weight for weight, (_, was) in self._were.items() if not _same(self._part(weight), was)]
        return any(weight not in self._renormed for weight in self._changed)

    @property
    def settings_changed(self) -> bool:
        return signature([_settings(table) for table in self._tables]) != signature(self._settings)

    def put_back(self, *, all_of_them: bool) -> None:
        """After `compare`. What an embedding has renormalised is always put back."""
        for weight in self._changed:
            memory, was = self._were[weight]
            if all_of_them or weight in self._renormed:
                if type(weight.data) is torch.Tensor and weight.data_ptr() != memory.data_ptr():
                    weight.data = memory
                memory.data.copy_(was)

    def put_settings_back(self) -> None:
        for table, were in zip(self._tables, self._settings, strict=True):
            table.update(were)

    def _part(self, weight: nn.Parameter) -> torch.Tensor:
        local = _local(weight)
        if self.are_copied or weight in self._renormed:
            return local
        return local.reshape(-1)[:: local.numel() // _SAMPLED | 1]


def _local(weight: nn.Parameter) -> torch.Tensor:
    return local_part(weight)[0].detach()


def _same(now: torch.Tensor, was: torch.Tensor) -> bool:
    if (now.shape, now.dtype, now.device) != (was.shape, was.dtype, was.device):
        return True  # Made anew, which is no change of its values.
    return torch.equal(now, was) or (now.is_floating_point() and torch.equal(now.nan_to_num(), was.nan_to_num()))


def _tables_of(item: Any) -> list[dict[str, Any]]:
    """Where an optimizer, or what wraps one, may note which weights the model holds."""
    groups = None if isinstance(item, nn.Module) else getattr(item, "param_groups", None)
    return [*groups, getattr(item, "__dict__", {})] if isinstance(groups, list) else []


def _settings(table: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in table.items() if type(value) in PLAIN}
