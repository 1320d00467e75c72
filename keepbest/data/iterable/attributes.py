"""The plain values and generators that a stream reads and may change: its own, and for a generator the recipe's."""

import argparse
import functools
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from keepbest.checkpoint.digest import ARRAYS, digest, is_container
from keepbest.checkpoint.items import State
from keepbest.checkpoint.merging import copied, refill
from keepbest.checkpoint.stateful import GENERATORS, get_state, is_stateful, set_state
from keepbest.data.fingerprint import rough_hash
from keepbest.internals.torch import base_of
from keepbest.recipe.base import Recipe, Run
from keepbest.state.attributes import MISSING, Reader, set_attribute
from keepbest.state.authors import OwnCode
from keepbest.state.datasets import note_stream
from keepbest.state.snapshot import Node, Scope, Snapshot, join, scope_of, value_of

Values = dict[str, Any]  # By path. A generator's value is its state.

_LARGEST = 16 * 2**20  # A larger value is not copied. If reading changes one, the examples at a resume show it.
_NOT_ITS_OWN = (Recipe, Run, State, torch.nn.Module, torch.optim.Optimizer)


class _Place(NamedTuple):
    value: Any
    put: Callable[[Any], None] | None


class Attributes:
    def __init__(self, recipe: Recipe, dataset: Any) -> None:
        self._recipe, self.dataset, self._scope = recipe, dataset, scope_of(recipe)
        self.is_own = self._scope.own.has(dataset)
        names = _named_by_dataset(type(recipe), self._scope.own) - {"params", "run"}
        named = {name: value for name, value in vars(recipe).items() if name in names}
        for value in (*named.values(), *getattr(dataset, "__dict__", {}).values()):
            if is_stateful(value) and isinstance(value, Iterable) and not isinstance(value, _NOT_ITS_OWN):
                note_stream(value)  # The stream reads this object, so restoring the object too would skip twice.
        self.of_recipe = list(named) if isinstance(dataset, Iterator) and not self.is_own else []
        self._first: dict[str, tuple[str, Any]] = {}

    def note_first(self) -> None:
        self._first = {path: (digest(value), copied(value)) for path, value in self._values().items()}

    def changed(self) -> Values:
        """The values that differ from those of `note_first`."""
        values = self._values().items()
        return {p: copied(v) for p, v in values if p not in self._first or digest(v) != self._first[p][0]}

    def origins(self, paths: Iterable[str]) -> dict[str, int]:
        """What these were at first, in a form that another process can compare."""
        return {path: rough_hash(self._first[path][1]) for path in paths if path in self._first}

    def put(self, values: Mapping[str, Any]) -> None:
        """Any value that is not given becomes as it was at first."""
        snapshot, places = self._places()
        wanted = {path: value for path, (_, value) in self._first.items()}
        for path, value in values.items():  # Format 2 names some objects by another of their paths.
            parent, _, name = path.rpartition(".")
            holder = snapshot.find(parent) if path not in places and name.isidentifier() else MISSING
            if id(holder) in snapshot.paths:
                path = join(snapshot.paths[id(holder)], name)
                places.setdefault(path, _Place(MISSING, functools.partial(set_attribute, holder, name)))
            wanted[path] = value
        for path, (live, put) in places.items():
            if path not in wanted:
                if path.rpartition(".")[0] == "dataset" and hasattr(type(self.dataset), path.partition(".")[2]) and put:
                    put(MISSING)  # The attribute hides its class's, which is the first value.
            elif isinstance(live, GENERATORS):
                set_state(live, wanted[path])
            elif digest(live) != digest(wanted[path]) and not _refilled(live, value := copied(wanted[path])) and put:
                put(value)

    def generators(self) -> dict[str, Any]:
        return {path: value for path, (value, _) in self._places()[1].items() if isinstance(value, GENERATORS)}

    def counters(self) -> dict[str, Any]:
        """The data set's own numbers and flags, which cost nothing to look at."""
        own = getattr(self.dataset, "__dict__", {}) if self.is_own else {}
        return {name: value for name, value in own.items() if type(value) in (bool, int, float)}

    def _places(self) -> tuple[Snapshot, dict[str, _Place]]:
        own, reader = self._scope.own, Reader(self._scope.own)

        def skips(value: Any) -> bool:
            kind = type(value)
            is_plain = is_container(kind) or issubclass(kind, (*ARRAYS, types.SimpleNamespace, argparse.Namespace))
            is_foreign = isinstance(value, _NOT_ITS_OWN) or not (is_plain or reader.is_own(kind))
            return is_foreign and value is not self._recipe

        def only(holder: Any) -> list[str] | None:
            return self.of_recipe if holder is self._recipe else None

        def opens(value: Any) -> bool:
            return self.is_own and type(value) is type(self.dataset)

        scope = Scope(own, skips, lambda value: False, opens, code=False, only=only)
        snapshot = Snapshot({"dataset": self.dataset, "self": self._recipe}, scope)
        places: dict[str, _Place] = {}
        for node in snapshot.nodes.values():
            if node.id in snapshot.paths and isinstance(node.value, GENERATORS):
                places[snapshot.paths[node.id]] = _Place(node.value, None)
            for name, inner in node.attributes.items() if node.id in snapshot.paths else ():
                if _is_small_data(inner):
                    put = functools.partial(set_attribute, node.value, name)
                    places[join(snapshot.paths[node.id], name)] = _Place(value_of(inner), put)
        return snapshot, places

    def _values(self) -> Values:
        places = self._places()[1].items()
        return {path: get_state(value) if isinstance(value, GENERATORS) else value for path, (value, _) in places}


def _named_by_dataset(recipe: type[Recipe], own: OwnCode) -> set[str]:
    """What `dataset` can name, and the recipe's methods that it can call."""
    names, new = set[str](), {"dataset"}
    while new:
        names |= new
        new = {found for name in new for base in recipe.__mro__ for found in own.names_in(vars(base).get(name))} - names
    return names


def _is_small_data(attribute: Any) -> bool:
    if not isinstance(attribute, Node):
        return True
    parts = [attribute, *attribute.children]
    is_data = all(part.role in ("container", "array") for part in parts)
    return is_data and sum(part.size for part in parts) <= _LARGEST


def _refilled(live: Any, value: Any) -> bool:
    """Fills a value in place where that is possible, since the recipe may hold the same object."""
    if type(live) is not type(value):
        return False
    if isinstance(live, dict | set | list | deque):
        refill(live, value)
        return True
    fits = isinstance(live, np.ndarray | torch.Tensor) and (live.shape, live.dtype) == (value.shape, value.dtype)
    if fits and getattr(live, "base", base_of(live)) is None:  # A view may be of the data itself.
        live[...] = value
        return True
    return False
