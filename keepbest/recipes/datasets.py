"""Which of the user's objects are data sets and streams, which a search for state treats apart."""

import contextlib
import weakref
from typing import Any

import torch

_datasets: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_streams: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def note_dataset(dataset: Any) -> None:
    """For what a recipe's `dataset` returned, with those that it wraps."""
    with contextlib.suppress(TypeError):  # A list, say.
        _datasets[id(dataset)] = dataset
    if isinstance(dataset, torch.utils.data.Subset | torch.utils.data.ConcatDataset):
        for inner in getattr(dataset, "datasets", None) or [dataset.dataset]:  # type: ignore[union-attr]
            note_dataset(inner)


def note_stream(dataset: Any) -> None:
    with contextlib.suppress(TypeError):
        _streams[id(dataset)] = dataset


def is_read_as_stream(value: object) -> bool:
    """Its place in the data is then saved by whatever reads it, and is no item or loose state."""
    return id(value) in _streams


def is_dataset(value: object) -> bool:
    """Not by its methods, which a replay buffer has too."""
    return id(value) in _datasets
