"""Batches are any nesting of mappings, sequences and tensors. Whatever else they hold passes through."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch

from keepbest.errors import InputError


def _map(batch: Any, convert: Callable[[Any], Any]) -> Any:
    """Apply `convert` to each tensor, and to each list of text."""
    if isinstance(batch, torch.Tensor):
        return convert(batch)
    if isinstance(batch, Mapping):
        result: Any = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, value in batch.items():
            result[key] = _map(value, convert)
        return result
    if isinstance(batch, list | tuple):
        if batch and all(isinstance(value, str | bytes) for value in batch):
            return convert(batch)
        values = [_map(value, convert) for value in batch]
        return type(batch)(*values) if hasattr(batch, "_fields") else type(batch)(values)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        fields = (field.name for field in dataclasses.fields(batch) if field.init)
        return dataclasses.replace(batch, **{name: _map(getattr(batch, name), convert) for name in fields})
    return batch


def to_device(batch: Any, device: torch.device) -> Any:
    """From pinned memory and without blocking, so that the copy overlaps the work already queued."""
    if device.type == "cpu":
        return batch

    def move(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return (value.pin_memory() if value.is_cpu else value).to(device, non_blocking=True)

    return _map(batch, move)


def length(batch: Any) -> int:
    lengths: list[int] = []
    _map(batch, lambda value: lengths.append(len(value)) if getattr(value, "ndim", 1) else None)
    if not lengths:
        raise InputError("run.accumulate needs a batch that holds tensors whose first dimension is the examples.")
    return lengths[0]


def rows(batch: Any, start: int, stop: int, size: int) -> Any:
    return _map(batch, lambda value: value[start:stop] if getattr(value, "ndim", 1) and len(value) == size else value)
