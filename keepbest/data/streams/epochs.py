"""Epochs in shared memory, where Hugging Face's streams, among others, keep them for the sake of persistent loaders.

Here each process that reads a stream sets its epoch. Two that shared it would skip an epoch, or undo each other's.
"""

import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from keepbest.recipes.reach import ATOMS, Search
from keepbest.recipes.recipe import Recipe

_MOST_OBJECTS, _MOST_ENTRIES = 20_000, 256
_owners: Any = WeakIdKeyDictionary()


def own_epochs(recipe: Recipe, dataset: Any) -> None:
    """From now on, this process shares them only with those that the stream itself starts."""
    search = Search(package=type(recipe).__module__.partition(".")[0])
    # A generator shows nothing of what it reads, which may be the recipe's or its module's.
    beside = [*vars(recipe).values(), *getattr(type(recipe).dataset, "__globals__", {}).values()]
    for holder in _reachable([dataset, *(found for found in beside if hasattr(type(found), "set_epoch"))], search):
        for value in getattr(holder, "__dict__", {}).values() if hasattr(type(holder), "set_epoch") else ():
            is_number = isinstance(value, torch.Tensor) and value.is_cpu and value.numel() == 1
            if is_number and value.is_shared() and _owners.get(value) != os.getpid():
                value.data, _owners[value] = value.data.clone().share_memory_(), os.getpid()


def _reachable(roots: list[Any], search: Search) -> Iterator[Any]:
    """Nearest first, through containers, streams and the user's own objects."""
    found, seen = list(roots), set[int]()
    for value in found:
        kind, held = type(value), list[Any]()
        if id(value) in seen or issubclass(kind, (*ATOMS, Recipe, torch.nn.Module)):
            continue
        seen.add(id(value))
        if issubclass(kind, Iterable) or search.is_own(kind.__module__):
            yield value
            held += getattr(value, "__dict__", {}).values()
        if issubclass(kind, list | tuple | deque | dict) and len(found) < _MOST_OBJECTS:
            held += itertools.islice(value.values() if isinstance(value, dict) else value, _MOST_ENTRIES)
        found += held if len(found) < _MOST_OBJECTS else ()
