"""Readers in loader processes, where `torch.utils.data.get_worker_info` tells a stream which one it is in."""

import multiprocessing
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from keepbest.errors import RecipeError

T = TypeVar("T")


class _InEachProcess(IterableDataset[Any]):
    def __init__(self, read: Callable[[int], Iterator[Any]], dataset: Any) -> None:
        self._read, self._dataset = read, dataset

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        assert info is not None
        object.__setattr__(info, "dataset", self._dataset)
        return ((info.id, value) for value in self._read(info.id))


class Loaders(Generic[T]):
    """What `read` gives in each process, to be taken in any order. With no processes, there is one reader, here."""

    def __init__(self, read: Callable[[int], Iterator[T]], processes: int, dataset: Any, seed: int) -> None:
        self.count = max(processes, 1)
        self._arrived: list[deque[T]] = [deque() for _ in range(self.count)]
        self._values: Iterator[Any]
        if not processes:
            self._values = ((0, value) for value in read(0))
            return
        loader: DataLoader[Any] = DataLoader(
            _InEachProcess(read, dataset),
            batch_size=None,
            collate_fn=lambda value: value,
            num_workers=processes,
            generator=torch.Generator().manual_seed(seed),
            multiprocessing_context=multiprocessing.get_context("fork"),
        )
        self._values = iter(loader)

    def next_of(self, reader: int) -> T:
        """It stays the next until it is taken."""
        while not self._arrived[reader]:
            number, value = next(self._values, (None, None))
            if number is None:  # Each reader says when it has ended, and is then asked for no more.
                raise RecipeError("A StopIteration ended the loader processes before the end of their stream.")
            self._arrived[number].append(value)
        return self._arrived[reader][0]

    def take(self, reader: int) -> T:
        self.next_of(reader)
        return self._arrived[reader].popleft()

    def close(self) -> None:
        """The processes end with their iterator."""
        self._values = iter(())
