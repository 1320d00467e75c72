"""What a recipe has told its data set. Loader processes have copies, which go stale when that changes."""

import functools
import inspect
import itertools
import types
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from keepbest.internals.torch import writes_to
from keepbest.recipes.authors import is_users_file
from keepbest.recipes.changes import signature
from keepbest.recipes.reach import ATOMS, CONTAINERS, is_table, names_used_by
from keepbest.recipes.recipe import Recipe, Run

_MOST_VALUES, _MOST_VALUES_CLOSELY = 500, 100_000
_SMALL = 64  # Of a longer array or container, a glance takes in little more than the length.
_MAX_DEPTH = 6

Names = frozenset[str]


class Told:
    """It follows only names that the data set's code and `collate` mention.

    A glance is quick enough for every step. A close look reads arrays, tables and containers throughout.
    """

    def __init__(self, recipe: Recipe, dataset: Any, attributes: Iterable[str] = ()) -> None:
        """`attributes` are further ones of the recipe's that the data set reads."""
        methods = [method for _, method in inspect.getmembers(type(dataset), inspect.isfunction)]
        functions: list[Any] = [type(recipe).collate, *methods]
        self._names = frozenset(names_used_by(*functions))
        self._in_collate = names_used_by(type(recipe).collate) | set(attributes)
        self._recipe, self._dataset = recipe, dataset
        tables = {id(function.__globals__): function.__globals__ for function in functions}.values()
        self._globals = [(table, name) for table in tables for name in self._names if name in table]
        self._cells = [cell for function in functions for cell in function.__closure__ or ()]
        self._noted: dict[bool, Hashable] = {}

    def note(self, *, closely: bool = True) -> None:
        """As the loader processes are started."""
        self._noted = {how: self._now(how) for how in {False, closely}}

    def has_changed(self, *, closely: bool) -> bool:
        return self._now(False) != self._noted[False] or (closely and self._now(True) != self._noted[True])

    def _now(self, closely: bool) -> Hashable:
        attributes = [value for name, value in vars(self._recipe).items() if name in self._in_collate]
        roots = [self._dataset, *attributes, *_contents(self._cells), *(table.get(n) for table, n in self._globals)]
        seen: dict[tuple[int, Names], object] = {}
        values = (found for root in roots for found in _values(root, self._names, closely, seen, 0))
        return tuple(itertools.islice(values, _MOST_VALUES_CLOSELY if closely else _MOST_VALUES))


def _values(
    value: Any, names: Names, closely: bool, seen: dict[tuple[int, Names], object], depth: int
) -> Iterator[Hashable]:
    if isinstance(value, ATOMS):
        yield signature(value)
        return
    if (id(value), names) in seen:
        return
    seen[id(value), names] = value
    inner: list[Any] = []
    if isinstance(value, torch.Tensor):
        yield id(value), 0 if value.is_inference() else writes_to(value)
        if closely and value.is_cpu:
            yield signature(value, whole=True)
    elif isinstance(value, np.ndarray) or is_table(value):
        small = isinstance(value, np.ndarray) and value.size <= _SMALL
        yield signature(value, whole=True) if closely or small else id(value)
    elif type(value) in CONTAINERS:
        yield len(value)
        if closely and len(value) > _SMALL:
            yield signature(value, whole=True, objects=True)
        entries = value.values() if isinstance(value, Mapping) else value
        inner = list(itertools.islice(entries, _SMALL if len(value) <= _SMALL else 1))
    elif isinstance(value, types.MethodType):
        inner, names = [value.__func__, value.__self__], names | _used_by(getattr(value, "__code__", None))
    elif isinstance(value, functools.partial):
        inner = [value.func, value.args, value.keywords]
    elif isinstance(value, types.FunctionType):
        yield id(value)
        used = _used_by(value.__code__)
        inner, names = [*_contents(value.__closure__ or ()), *map(value.__globals__.get, used)], names | used
    else:
        yield id(value)
        if not (inspect.ismodule(value) or inspect.isroutine(value) or isinstance(value, type)):
            shared = isinstance(value, Recipe | Run) or hasattr(type(value), "state_dict")
            of_class = {name: found for name, found in vars(type(value)).items() if isinstance(found, ATOMS)}
            attributes = (of_class | getattr(value, "__dict__", {})).items()
            inner = [entry for name, entry in attributes if name in names or not (shared or name.startswith("_"))]
    for entry in inner if depth < _MAX_DEPTH else ():
        yield from _values(entry, names, closely, seen, depth + 1)


@functools.lru_cache(maxsize=256)
def _used_by(code: types.CodeType | None) -> Names:
    if code is None or not is_users_file(code.co_filename):
        return frozenset()
    return frozenset(names_used_by(types.SimpleNamespace(__code__=code)))


def _contents(cells: Any) -> list[Any]:
    found = []
    for cell in cells:
        try:
            found.append(cell.cell_contents)
        except ValueError:  # It is empty.
            continue
    return found
