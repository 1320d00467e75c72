"""Which of the user's objects are data sets and streams, which a snapshot treats apart."""

import contextlib
import weakref
from typing import Any

import torch

_datasets: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_streams: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def note_dataset(dataset: Any) -> None:
    """Call with what a recipe's `dataset` returned. The data sets that it wraps are noted too."""
    with contextlib.suppress(TypeError):  # A list has no weak references.
        _datasets[id(dataset)] = dataset
    if isinstance(dataset, torch.utils.data.Subset | torch.utils.data.ConcatDataset):
        for inner in getattr(dataset, "datasets", None) or [dataset.dataset]:  # type: ignore[union-attr]
            note_dataset(inner)


def note_stream(dataset: Any) -> None:
    with contextlib.suppress(TypeError):
        _streams[id(dataset)] = dataset


def is_read_as_stream(value: object) -> bool:
    """A stream's place is saved by whatever reads the stream, so the stream is no item and no loose state."""
    return id(value) in _streams


def is_dataset(value: object) -> bool:
    """Only what `dataset` returned counts, since a replay buffer has the same methods."""
    return id(value) in _datasets
