"""The plain values and generators that a stream reads and may change: its own, and for a generator the recipe's."""

import functools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from keepbest.checkpoint.items import State
from keepbest.checkpoint.stateful import GENERATORS, get_state, is_stateful, set_state
from keepbest.data.hashing import rough_hash
from keepbest.internals.torch import base_of
from keepbest.recipes.changes import copied, signature, size_of
from keepbest.recipes.datasets import note_stream
from keepbest.recipes.reach import Search, Spot, names_used_by, setter
from keepbest.recipes.recipe import Recipe, Run

Values = dict[str, Any]  # By path. A generator's is its state.

_LARGEST = 16 * 2**20  # A larger value is taken for data, which reading does not change.
_NOT_ITS_OWN = (Recipe, Run, State, torch.nn.Module, torch.optim.Optimizer)


class Attributes:
    def __init__(self, recipe: Recipe, dataset: Any) -> None:
        self._recipe, self.dataset = recipe, dataset
        self._package = type(recipe).__module__.partition(".")[0]
        self.is_own = Search(package=self._package).is_own(type(dataset).__module__)
        named = {name: vars(recipe)[name] for name in _named_by_dataset(recipe)}
        for value in (*named.values(), *getattr(dataset, "__dict__", {}).values()):
            if is_stateful(value) and isinstance(value, Iterable) and not isinstance(value, _NOT_ITS_OWN):
                note_stream(value)  # The stream reads it, so restoring it too would skip twice.
        self.of_recipe = list(named) if isinstance(dataset, Iterator) and not self.is_own else []
        self._first: dict[str, tuple[Any, Any]] = {}

    def note_first(self) -> None:
        self._first = {path: (signature(value), copied(value)) for path, value in self._values().items()}

    def changed(self) -> Values:
        """Since `note_first`."""
        values = self._values().items()
        return {p: copied(v) for p, v in values if p not in self._first or signature(v) != self._first[p][0]}

    def origins(self, paths: Iterable[str]) -> dict[str, int]:
        """What these were at first, as another process can compare it."""
        return {path: rough_hash(self._first[path][1]) for path in paths if path in self._first}

    def put(self, values: Mapping[str, Any]) -> None:
        """Any that is not given becomes as it was at first."""
        spots, wanted = self._spots(), {path: value for path, (_, value) in self._first.items()} | dict(values)
        for path, value in wanted.items():
            spot, parent = spots.get(path), path.rpartition(".")[0]
            if spot and isinstance(spot.value, GENERATORS):
                set_state(spot.value, value)
            elif spot is None or (spot.kind == "data" and signature(spot.value) != signature(value)):
                holder = self._recipe if parent == "self" else spots[parent].value if parent in spots else None
                put = spot.put if spot else setter(holder, path, parent)
                if not (spot and _refilled(spot.value, copied(value))) and put is not None:
                    put(copied(value))
        for path, spot in spots.items():  # Those that hide their class's.
            name = path.removeprefix("dataset.")
            is_new = path not in wanted and spot.kind == "data" and size_of(spot.value) <= _LARGEST
            if is_new and spot.parent == "dataset" and hasattr(type(self.dataset), name):
                getattr(self.dataset, "__dict__", {}).pop(name, None)

    def generators(self) -> dict[str, Any]:
        return {path: spot.value for path, spot in self._spots().items() if isinstance(spot.value, GENERATORS)}

    def counters(self) -> dict[str, Any]:
        """The data set's own numbers and flags, which cost nothing to look at."""
        own = getattr(self.dataset, "__dict__", {}) if self.is_own else {}
        return {name: value for name, value in own.items() if type(value) in (bool, int, float)}

    def _spots(self) -> dict[str, Spot]:
        plain = type(self.dataset) if self.is_own else ()
        search = Search(package=self._package, skip=lambda v: isinstance(v, _NOT_ITS_OWN), plain=plain, code=False)
        spots = search.of(
            {"dataset": self.dataset} | {f"self.{name}": vars(self._recipe).get(name) for name in self.of_recipe}
        )
        for name in self.of_recipe:
            spots[f"self.{name}"].put = functools.partial(setattr, self._recipe, name)
        return {path: spot for path, spot in spots.items() if not spot.foreign}

    def _values(self) -> Values:
        return {
            path: get_state(spot.value) if spot.kind == "stateful" else spot.value
            for path, spot in self._spots().items()
            if (spot.kind == "stateful" and isinstance(spot.value, GENERATORS))
            or (spot.kind == "data" and size_of(spot.value) <= _LARGEST)
        }


def _named_by_dataset(recipe: Recipe) -> list[str]:
    """The attributes that `dataset` mentions, or the methods that it mentions do."""
    names, waiting = {"params", "run"}, ["dataset"]
    while waiting:
        new = names_used_by(getattr(type(recipe), waiting.pop(), None)) - names
        names |= new
        waiting += new
    return [name for name in vars(recipe) if name in names - {"params", "run"}]


def _refilled(live: Any, value: Any) -> bool:
    """In place, since the recipe may hold the same object."""
    if type(live) is not type(value):
        return False
    if isinstance(live, dict | set | list | deque):
        live.clear()
        live.extend(value) if isinstance(live, list | deque) else live.update(value)
        return True
    fits = isinstance(live, np.ndarray | torch.Tensor) and (live.shape, live.dtype) == (value.shape, value.dtype)
    if fits and getattr(live, "base", base_of(live)) is None:  # A view may be of the data itself.
        live[...] = value
        return True
    return False
