"""What a recipe has told its data set. Loader processes have copies, which go stale when that changes."""

import inspect
import itertools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from keepbest.recipes.reach import ATOMS, names_used_by
from keepbest.recipes.recipe import Recipe, Run

_MOST_VALUES = 500
_SMALL = 64  # Of a longer array or container, little more than the length is looked at.


class Told:
    """Quick enough for every step: it follows only names that the data set's code and `collate` mention."""

    def __init__(self, recipe: Recipe, dataset: Any) -> None:
        methods = [method for _, method in inspect.getmembers(type(dataset), inspect.isfunction)]
        self._functions: list[Any] = [type(recipe).collate, *methods]
        self._names = names_used_by(*self._functions)
        self._in_collate = names_used_by(type(recipe).collate)
        self._recipe, self._dataset = recipe, dataset
        tables = {id(function.__globals__): function.__globals__ for function in self._functions}.values()
        self._globals = [(table, name) for table in tables for name in self._names if name in table]

    def now(self) -> Hashable:
        attributes = [value for name, value in vars(self._recipe).items() if name in self._in_collate]
        roots = [self._dataset, *attributes, *(table.get(name) for table, name in self._globals)]
        return tuple(itertools.islice((found for root in roots for found in self._values(root, 0)), _MOST_VALUES))

    def _values(self, value: Any, depth: int) -> Iterator[Hashable]:
        if isinstance(value, ATOMS):
            yield value if value == value else None
        elif isinstance(value, torch.Tensor):
            yield id(value), 0 if value.is_inference() else value._version
        elif isinstance(value, np.ndarray):
            yield value.tobytes() if value.size <= _SMALL else id(value)
        elif isinstance(value, Mapping | list | tuple) and type(value).__module__ in ("builtins", "collections"):
            yield len(value)
            inner = value.values() if isinstance(value, Mapping) else value
            for entry in itertools.islice(inner, _SMALL if len(value) <= _SMALL else 1) if depth < 5 else ():
                yield from self._values(entry, depth + 1)
        else:
            yield id(value)
            if depth < 5 and not (inspect.ismodule(value) or inspect.isroutine(value) or isinstance(value, type)):
                shared = isinstance(value, Recipe | Run) or hasattr(type(value), "state_dict")
                of_class = {name: found for name, found in vars(type(value)).items() if isinstance(found, ATOMS)}
                for name, entry in (of_class | getattr(value, "__dict__", {})).items():
                    if name in self._names or not (shared or name.startswith("_")):
                        yield from self._values(entry, depth + 1)
