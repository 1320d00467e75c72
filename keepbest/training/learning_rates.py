"""The learning rates that optimizers step with, whenever in the step a schedule sets them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

_NUMBERS = (float, int, np.number)


class LearningRates:
    """The hook is torch's global one, so that the user's objects stay as they are."""

    def __init__(self) -> None:
        self.has_news = False
        self._latest: dict[str, Any] = {}  # By curve. A rate that is a tensor stays on its device.
        self._optimizers: dict[str, Optimizer] = {}

    def watching(self) -> Any:
        """A context manager."""
        return register_optimizer_step_pre_hook(self._stepping)

    def follow(self, items: Mapping[str, Any]) -> None:
        """The optimizers among these, under their names."""
        found = {name: item for name, item in items.items() if isinstance(item, Optimizer)}
        if found and found.keys() != self._optimizers.keys():
            self._latest, self.has_news = {}, False
        self._optimizers = found or self._optimizers

    def take(self) -> Mapping[str, Any]:
        self.has_news = False
        return self._latest

    def read(self) -> None:
        """As they stand, which holds for an optimizer that is compiled or sits a step out."""
        for name, optimizer in self._optimizers.items():
            self._note(name, optimizer.param_groups)

    def _stepping(self, stepped: Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling():  # Anything more would be compiled into the user's step.
            return
        for name, optimizer in self._optimizers.items():
            if optimizer.param_groups[0] is stepped.param_groups[0]:  # A wrapper has the groups of what it wraps.
                self._note(name, optimizer.param_groups)

    def _note(self, name: str, groups: list[dict[str, Any]]) -> None:
        self.has_news = True
        for number, group in enumerate(groups):
            curve, rate = f"lr/{name}/{number}" if len(groups) > 1 else f"lr/{name}", group.get("lr")
            if isinstance(rate, _NUMBERS):
                self._latest[curve] = rate
            elif isinstance(rate, torch.Tensor) and rate.numel() == 1:
                self._latest[curve] = rate.detach().reshape(()).clone()
