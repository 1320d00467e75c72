"""Loose state: what has changed since training began, and is held by no item.

A counter on `self`, a dict of averaged weights in a helper, a generator in a module's globals and a layer that was
thawed are all loose. Each is saved under its path, and a resume puts it back there.
"""

import enum
import io
import logging
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from keepbest.checkpoint.encoding import Encoder
from keepbest.checkpoint.items import State
from keepbest.checkpoint.merging import EVERYWHERE, identities, merge, rebound_places
from keepbest.checkpoint.stateful import get_state, is_stateful, set_state
from keepbest.distributed.shards import is_sharded
from keepbest.errors import InputError, listing
from keepbest.recipes.changes import signature_of, size_of
from keepbest.recipes.reach import ATOMS, CONTAINERS, Search, Spot, holds_arrays, setter, storage_of

log = logging.getLogger(__name__)

LOOSE_ITEM = "keepbest-loose"
_LEAST_ALLOWANCE = 64 * 2**20
_SWITCHES = (".requires_grad", ".training")  # torch's own, which mean the same whatever else comes back.

Entries = dict[str, dict[str, Any]]


def arrays_in(value: Any, depth: int = 0) -> Iterable[torch.Tensor | np.ndarray]:
    if isinstance(value, torch.Tensor | np.ndarray):
        yield value
    elif isinstance(value, Mapping | list | tuple) and depth < 6 and len(value) <= 100_000:
        for inner in value.values() if isinstance(value, Mapping) else value:
            if not isinstance(inner, str | int | float):
                yield from arrays_in(inner, depth + 1)


def held_by(items: Iterable[Any]) -> set[int]:
    """The memory that these items save. Asking a library's data loader for its state would start it."""
    known = (nn.Module, torch.optim.Optimizer, State)
    asked = (item for item in items if isinstance(item, known) or Search().is_own(type(item).__module__))
    return {storage_of(array) for item in asked for array in arrays_in(Search.state_of(item))}


class _UnstorableError(Exception):
    pass


class LooseState:
    def __init__(
        self,
        roots: Callable[[], Mapping[str, Any]],
        items: Callable[[], Mapping[str, Any]],
        search: Callable[..., Search],
    ) -> None:
        """Takes note of how things stand. The arguments are asked again at each save."""
        self._roots, self._items, self._searcher = roots, items, search
        self._known: set[str] = set()  # Once loose, a path stays so.
        self._told: set[str] = set()
        self.lost: list[str] = []  # What the last `collect` found and could not store.
        spots = self._search()
        self._first: dict[str, tuple[str, Hashable]] = {p: (s.kind, signature_of(s)) for p, s in spots.items()}
        self._anchors = {path: identities(spot.value) for path, spot in spots.items() if spot.kind == "data"}
        self._objects = {id(s.value): (p, s.value) for p, s in reversed(spots.items()) if s.kind != "data"}

    def collect(self) -> Entries:
        """Whatever differs from the start, or ever did. Tensors are the live ones."""
        spots, entries, replaced = self._search(), {}, set[str]()
        modules = (item for item in self._items().values() if isinstance(item, nn.Module))
        weights = sum(size_of(weight) for module in modules for weight in module.parameters())
        allowance, self.lost = max(_LEAST_ALLOWANCE, 2 * weights), []
        changed = {path for path, spot in spots.items() if path in self._known or self._has_changed(path, spot)}
        # A library's plain values matter where its arrays have changed, as a fitted scaler's count does.
        fitted = {spots[path].parent for path in changed if holds_arrays(spots[path].value)}
        for path, spot in spots.items():
            if spot.parent in replaced:
                replaced.add(path)
                continue
            library = spot.foreign and spot.kind != "stateful" and (spot.kind == "object" or spot.parent not in fitted)
            if library or path not in changed:
                continue
            try:
                entry = self._entry(path, spot, spots)
                if (size := size_of(entry)) > allowance:
                    raise _UnstorableError
                encoder = Encoder(path)
                encoder.encode(entry)
                if any(map(is_sharded, encoder.tensors.values())):
                    raise _UnstorableError
            except (_UnstorableError, InputError, RecursionError):
                self.lost.append(path)
                replaced.add(path)
                continue
            on_gpu = any(tensor.is_cuda for tensor in encoder.tensors.values())
            entries[path], allowance = entry | {"parent": spot.parent, "gpu": on_gpu}, allowance - size
            if "state" not in entry:
                replaced.add(path)
        self.lost += (withheld := self._guards_of_lost(entries, spots))
        self._known = set(entries)
        return {path: entry for path, entry in entries.items() if path not in withheld}

    def warn_of_losses(self) -> None:
        if news := [path for path in self.lost if path not in self._told]:
            self._told.update(news)
            log.warning(
                "%s changed during training and cannot be saved. If training depends on that, a resume will not be "
                "the same run: keep it in a keepbest.State, or in an attribute that setup creates.",
                listing(news, 6),
            )

    def restore(self, entries: Mapping[str, Any], device: torch.device) -> None:
        """Paths that lead nowhere are passed over, as those of `setup_training` are in an evaluation."""
        spots = self._search()
        for path, entry in entries.items():
            spot, parent = spots.get(path), spots.get(entry["parent"])
            if "state" in entry:
                if spot is not None and spot.kind == "stateful":
                    set_state(spot.value, merge(get_state(spot.value), entry["state"], EVERYWHERE))
                continue
            put = spot.put if spot else setter(parent.value, path, entry["parent"]) if parent else None
            entry = _moved(entry, device) if entry["gpu"] else entry
            try:
                saved = entry["data"] if "data" in entry else _rebuilt(entry["made"], spots)
            except KeyError:
                continue
            live = spot.value if spot and spot.kind == "data" else None
            value = merge(live, saved, entry["rebound"]) if "data" in entry else saved
            if put is not None and (spot is None or value is not spot.value):
                put(value)
        self._known = set(entries)

    def _search(self) -> dict[str, Spot]:
        items = list(self._items().values())
        return self._searcher(held=held_by(items), saved=items).of(self._roots())

    def _has_changed(self, path: str, spot: Spot) -> bool:
        # There is no telling where an iterator stands.
        iterates = hasattr(type(spot.value), "__next__") and not isinstance(spot.value, io.IOBase)
        return self._first.get(path) != (spot.kind, signature_of(spot)) or (iterates and path.startswith("self."))

    def _entry(self, path: str, spot: Spot, spots: Mapping[str, Spot]) -> dict[str, Any]:
        was = self._first.get(path, (None,))[0]
        if spot.kind == was == "stateful":
            return {"state": get_state(spot.value)}
        rebound = rebound_places(self._anchors.get(path, {}), spot.value) if spot.kind == "data" else ("",)
        in_place = "" in self._anchors.get(path, {}) and "" not in rebound
        holder = spots[spot.parent].value if spot.parent in self._first else None
        if hasattr(type(spot.value), "__next__") or not (
            in_place or (spot.put if was else setter(holder, path, spot.parent))
        ):
            raise _UnstorableError
        if spot.kind == "data" and not isinstance(spot.value, enum.Enum):
            return {"data": spot.value, "rebound": rebound}
        return {"made": self._described(spot.value)}

    def _described(self, value: Any) -> list[Any]:
        """How to make a value again from data, the user's own classes, and objects that were there at the start."""
        if id(value) in self._objects:
            return ["at", self._objects[id(value)][0]]
        if isinstance(value, enum.Enum):
            return ["member", self._described(type(value)), value.name]
        if isinstance(value, (*ATOMS, torch.Tensor, np.ndarray)) and not isinstance(value, nn.Parameter):
            return ["data", value]
        if type(value) in (list, tuple):
            return [type(value).__name__, [self._described(inner) for inner in value]]
        if type(value) is dict:
            return ["dict", [[self._described(key), self._described(inner)] for key, inner in value.items()]]
        if type(value) in CONTAINERS:
            return ["data", value]
        own = self._searcher().is_own
        plain = all(base is object or own(base.__module__) for base in type(value).__mro__)
        if not plain or not hasattr(value, "__dict__") or is_stateful(value):
            raise _UnstorableError
        return ["object", self._described(type(value)), self._described(dict(vars(value)))]

    def _guards_of_lost(self, entries: Entries, spots: Mapping[str, Spot]) -> list[str]:
        """A flag may say "the file is open". Restored without the file, it would keep that from being opened again."""
        made = {spots[path].parent for path in self.lost if spots[path].kind != "data"}
        return [
            path
            for path, entry in entries.items()
            if made and isinstance(entry.get("data"), int) and not path.endswith(_SWITCHES)
            if isinstance(entry["data"], bool) or entry["parent"] in made
        ]


def _rebuilt(description: list[Any], spots: Mapping[str, Spot]) -> Any:
    match description:
        case ["at", path]:
            return spots[path].value
        case ["member", kind, name]:
            return _rebuilt(kind, spots)[name]
        case ["list" | "tuple" as kind, parts]:
            return (list if kind == "list" else tuple)(_rebuilt(part, spots) for part in parts)
        case ["dict", pairs]:
            return {_rebuilt(key, spots): _rebuilt(value, spots) for key, value in pairs}
        case ["object", kind, attributes]:
            made = object.__new__(_rebuilt(kind, spots))
            vars(made).update(_rebuilt(attributes, spots))
            return made
    return description[1]


def _moved(value: Any, device: torch.device) -> Any:
    """Of freshly read data."""
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if type(value) in (list, tuple):
        return type(value)(_moved(inner, device) for inner in value)
    if isinstance(value, dict):
        for key, inner in value.items():
            value[key] = _moved(inner, device)
    return value
