"""What fetching a batch depends on. Loader processes have copies of that, which go stale when the recipe changes it."""

import functools
import itertools
import types
from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from keepbest.checkpoint.digest import ATOMS, digest, is_container, outline
from keepbest.checkpoint.items import State
from keepbest.internals.torch import writes_to
from keepbest.recipe.base import Recipe, Run
from keepbest.state.attributes import Reader
from keepbest.state.snapshot import Node, Scope, Snapshot, scope_of

_FUNCTIONS = (types.FunctionType, property, functools.cached_property)
_DEEPEST = 8  # A container may hold itself.
_SMALL = 64  # Of a longer container or array, a glance takes in only the length and the count of writes.


class Dependencies:
    """All of the data set counts. Of the recipe, its run and the globals, what the code that fetches can name counts.

    A glance is quick enough for every step. A close look reads arrays, tables and containers throughout.
    """

    def __init__(self, recipe: Recipe, dataset: Any, methods: Iterable[str] = (), ignored: Iterable[str] = ()) -> None:
        """`methods` are the recipe's that fetch, besides `collate`. The run's `ignored` attributes do not count."""
        self._scope = scope_of(recipe)
        self._reader = Reader(self._scope.own)
        self._looked_at: list[tuple[Node, list[str] | None]] = []
        for root, first_names in ((dataset, set()), (recipe, {"collate", *methods})):
            snapshot, names = _reach(root, first_names, self._scope)
            for node in snapshot.nodes.values():
                left_out = ignored if isinstance(node.value, Run) else ()
                self._looked_at.append((node, sorted(names.difference(left_out)) if _is_shared(node.value) else None))
        hidden: set[Node | None] = set()
        for node, _ in self._looked_at:
            if node.parent in hidden or (node.parent is not None and len(node.parent.children) > _SMALL):
                hidden.add(node)
        self._glanced_at = [(node, only) for node, only in self._looked_at if node not in hidden]
        self._noted: dict[bool, list[Any]] = {}

    def note(self, *, closely: bool = True) -> None:
        self._noted = {how: self._now(how) for how in {False, closely}}

    def has_changed(self, *, closely: bool) -> bool:
        return self._now(False) != self._noted[False] or (closely and self._now(True) != self._noted[True])

    def _now(self, closely: bool) -> list[Any]:
        found: list[Any] = []
        for node, only in self._looked_at if closely else self._glanced_at:
            if node.attributes or only:
                attributes = self._reader.attributes(node.value)
                names = attributes if only is None else (name for name in only if name in attributes)
                found += [
                    (name, _identity(attributes[name])) for name in names if (node.id, name) not in self._scope.caches
                ]
            if node.role in ("container", "array", "table") and (node.id, None) not in self._scope.caches:
                found.append(_close_look(node.value) if closely else _glance(node.value))
        return found


def _reach(root: Any, names: set[str], scope: Scope) -> tuple[Snapshot, set[str]]:
    """What code can read that starts from `root`, and from these `names` in a recipe. Returns all names that count."""

    def only(holder: Any) -> Container[str] | None:
        return names if _is_shared(holder) else None

    def skips(value: Any) -> bool:
        return value is not root and not isinstance(value, Run) and scope.skips(value)

    narrow = Scope(
        scope.own,
        skips,
        lambda value: False,
        caches=scope.caches,
        only=only,
        opens=lambda value: isinstance(value, State) or (value is root and scope.own.has(value)),
    )
    while True:
        snapshot = Snapshot({"root": root}, narrow)
        functions = (node.value for node in snapshot.nodes.values() if node.kind in _FUNCTIONS)
        if not (more := set[str]().union(*map(scope.own.names_in, functions)) - names):
            return snapshot, names
        names = names | more


def _is_shared(holder: Any) -> bool:
    """Whether the object serves training too, so that only a part of it has to do with fetching."""
    return isinstance(holder, Recipe | Run | types.ModuleType) or (
        isinstance(holder, type) and issubclass(holder, Recipe)
    )


def _identity(value: Any) -> Any:
    return (value if isinstance(value, str | bytes) else repr(value)) if issubclass(type(value), ATOMS) else id(value)


def _glance(value: Any, depth: int = 0) -> Any:
    if isinstance(value, torch.Tensor):
        return 0 if value.is_inference() else writes_to(value)
    if isinstance(value, np.ndarray):
        return digest(value) if value.size <= _SMALL else None
    if not is_container(type(value)):
        return _identity(value)
    if len(value) > _SMALL or depth > _DEEPEST:
        return len(value)
    entries = itertools.chain(value, value.values()) if isinstance(value, Mapping) else value
    return [_glance(one, depth + 1) if is_container(type(one)) else _identity(one) for one in entries]


def _close_look(value: Any) -> str:
    """The arrays and objects in a container are looked at by themselves."""
    return outline(value).digest if is_container(type(value)) else digest(value)
