"""Batches are any nesting of mappings, sequences and tensors. Whatever else they hold passes through."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from keepbest.errors import InputError


def _map(batch: Any, is_leaf: Callable[[Any], bool], convert: Callable[[Any], Any]) -> Any:
    if is_leaf(batch):
        return convert(batch)
    if isinstance(batch, Mapping):
        result: Any = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, value in batch.items():
            result[key] = _map(value, is_leaf, convert)
        return result
    if isinstance(batch, list | tuple):
        values = [_map(value, is_leaf, convert) for value in batch]
        return type(batch)(*values) if hasattr(batch, "_fields") else type(batch)(values)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        names = (field.name for field in dataclasses.fields(batch) if field.init)
        return dataclasses.replace(batch, **{name: _map(getattr(batch, name), is_leaf, convert) for name in names})
    return batch


def to_device(batch: Any, device: torch.device) -> Any:
    """From pinned memory and without blocking, so that the copy overlaps the work already queued."""

    def moves_itself(value: Any) -> bool:  # A tensor, or the like of a PackedSequence, which keeps a part on the CPU.
        return callable(getattr(value, "to", None)) and not isinstance(value, Mapping)

    def move(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value.to(device)
        return (value.pin_memory() if value.is_cpu and device.type == "cuda" else value).to(device, non_blocking=True)

    return batch if device.type == "cpu" else _map(batch, moves_itself, move)


def rows(batch: Any, start: int, stop: int, size: int) -> Any:
    """These examples of a batch of `size`: of every tensor, array or list that has one entry per example."""

    def per_example(value: Any) -> bool:
        if isinstance(value, torch.Tensor | np.ndarray):
            return value.shape[:1] == (size,)
        # With two examples, (x, y) has two entries as well; but each of those has one per example.
        return type(value) in (list, tuple) and len(value) == size and not all(map(holds_examples, value))

    def holds_examples(value: Any) -> bool:
        return all(map(holds_examples, value.values())) if isinstance(value, Mapping) else per_example(value)

    cut: list[Any] = []

    def take(value: Any) -> Any:
        cut.append(value[start:stop])
        return cut[-1]

    part = _map(batch, per_example, take)
    if not cut:
        raise InputError(f"run.accumulate found nothing in the batch with one entry for each of its {size} examples.")
    return part
