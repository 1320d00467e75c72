"""Single examples, from any of the forms that Keras takes its data in."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
import torch
from torch.utils.data import DataLoader


class _Rows:
    """Arrays in any nesting, each with a row for every example."""

    def __init__(self, arrays: Any) -> None:
        self._arrays = keras.tree.map_structure(_indexable, arrays)

    def __len__(self) -> int:
        return len(keras.tree.flatten(self._arrays)[0])

    def __getitem__(self, index: int) -> Any:
        return keras.tree.map_structure(lambda array: None if array is None else array[index], self._arrays)


class _Unbatched:
    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        for batch in self._batches:
            rows = _Rows(batch)
            yield from (rows[index] for index in range(len(rows)))


def examples_in(data: Any) -> Any:
    """A loader, a data set or a stream of them. An iterator stays as it is, since reading it would use it up."""
    alone = data[0] if isinstance(data, tuple) and len(data) == 1 else data
    if isinstance(alone, DataLoader | Iterator):
        return alone
    if all(leaf is None or hasattr(leaf, "shape") for leaf in keras.tree.flatten(data)):
        return _Rows(data)
    return _Rows(tuple(map(np.asarray, data))) if isinstance(alone, list | tuple) else _Unbatched(alone)


def cut(arrays: Any, share: float) -> tuple[Any, Any]:
    """The rows to train on and the rest, as `validation_split` takes them."""
    at = math.floor(len(_Rows(arrays)) * (1 - share))
    arrays = keras.tree.map_structure(_indexable, arrays)
    return keras.tree.map_structure(lambda a: a[:at], arrays), keras.tree.map_structure(lambda a: a[at:], arrays)


def _indexable(array: Any) -> Any:
    """A table is indexed by its columns."""
    return array if array is None or isinstance(array, torch.Tensor) or hasattr(array, "tocsr") else np.asarray(array)
