"""What a scorer needs of each framework, and per-example results from steps that know only batches."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torchmetrics
from torch import nn

Means = dict[str, tuple[float, float]]  # By key: a batch's value, and its weight among the batches.


class Reached(BaseException):
    """Ends a script as it calls its trainer. The script's own `except Exception` must not catch this."""

    def __init__(self, trainer: Any, arguments: Mapping[str, Any]) -> None:
        self.trainer, self.arguments = trainer, arguments


@dataclass
class Results:
    means: Means = field(default_factory=dict)
    inputs: dict[str, tuple[Any, ...]] = field(default_factory=dict)  # Of whole-split metrics, by key.


class Framework(abc.ABC):
    """Made of a script's trainer, at the moment that it would have begun to train."""

    entry: tuple[type, str]  # The class and the method with which a script starts to train.
    model: nn.Module  # As the callback saves it.
    batch_size: int  # One that is known to fit.

    @abc.abstractmethod
    def __init__(self, reached: Reached, test_data: Any, ranks: int) -> None: ...

    @abc.abstractmethod
    def training_data(self) -> Sequence[Any]:
        """As the callback took its sample of it."""

    @abc.abstractmethod
    def open(self, *, for_test: bool) -> Any:
        """The data set that later steps are on. None if the script has none."""

    @abc.abstractmethod
    def step(self, examples: list[Any], device: torch.device) -> Results: ...

    @abc.abstractmethod
    def metrics(self, inputs: Mapping[str, tuple[Any, ...]]) -> dict[str, torchmetrics.Metric]:
        """New objects for the whole split, given the inputs of a first step."""


def per_example(batch: Means, alone: Sequence[Means], size: int) -> dict[str, np.ndarray]:
    """For each key, a row of sums and a row of counts, whose totals are the batch's own.

    A value that is not the mean of its examples', such as a contrastive loss, goes to the first example whole. An
    interval then takes that batch as one unit.
    """
    found = {}
    for key, (value, weight) in batch.items():
        values, weights = np.array([one.get(key, (math.nan, 1)) for one in alone] or [(math.nan, 1)]).T
        found[key] = rows = np.zeros((2, size))
        if weights.sum() and math.isclose(values @ weights / weights.sum(), value, rel_tol=1e-3, abs_tol=1e-6):
            rows[:] = values * weights * weight / weights.sum(), weights * weight / weights.sum()
        else:
            rows[:, 0] = value * weight, weight
    return found


class Computed(torchmetrics.Metric):
    """One result of a function that takes the whole split's tensors. Those of unequal lengths are padded with -100."""

    def __init__(self, function: Callable[[list[torch.Tensor]], Mapping[str, Any]], key: str, count: int) -> None:
        super().__init__()
        self._function, self._key, self._count = function, key, count
        for position in range(count):
            self.add_state(f"part{position}", [], dist_reduce_fx=None)

    def update(self, *tensors: torch.Tensor) -> None:
        for position, tensor in enumerate(tensors):
            getattr(self, f"part{position}").append(tensor.detach().cpu())

    def compute(self) -> torch.Tensor:
        columns = [_joined(getattr(self, f"part{position}")) for position in range(self._count)]
        return torch.tensor(float(self._function(columns)[self._key]), dtype=torch.float64)


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    shape = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]

    def padded(part: torch.Tensor) -> torch.Tensor:
        margins = [side for have, want in zip(part.shape[:0:-1], shape[::-1], strict=True) for side in (0, want - have)]
        return nn.functional.pad(part, margins, value=-100) if any(margins) else part

    return torch.cat([padded(part).cpu() for part in parts])
