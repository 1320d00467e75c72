"""Loose state: what has changed since training began, and is held by no item.

A counter on `self`, a dict of averaged weights in a helper, a generator in a module's globals and a layer that was
thawed are all loose. Each is saved under its path, and a resume puts it back there.
"""

import enum
import logging
import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from keepbest.checkpoint.encoding import Encoder
from keepbest.checkpoint.items import State
from keepbest.checkpoint.merging import EVERYWHERE, merge, rebound_places
from keepbest.checkpoint.stateful import get_state, set_state
from keepbest.distributed.shards import is_sharded
from keepbest.errors import InputError, listing
from keepbest.recipes.changes import anchors_of, copied, is_bulky, signature_of, size_of
from keepbest.recipes.guards import caches_among, guards_among, is_flag, places_named_in
from keepbest.recipes.habits import name_of
from keepbest.recipes.iterators import is_iterator, is_the_loop
from keepbest.recipes.reach import Search, Spot, are_plain, holds_arrays, is_removed, is_table, setter, storage_of
from keepbest.recipes.remaking import UnstorableError, described, rebuilt

log = logging.getLogger(__name__)

LOOSE_ITEM = "keepbest-loose"
_LEAST_ALLOWANCE = 64 * 2**20

Entries = dict[str, dict[str, Any]]
Changes = Mapping[str, tuple[Hashable, Hashable]]  # By path: the signatures before and after. None for nothing.


def arrays_in(value: Any, depth: int = 0) -> Iterable[torch.Tensor | np.ndarray]:
    if isinstance(value, torch.Tensor | np.ndarray):
        yield value
    elif isinstance(value, Mapping | list | tuple) and depth < 6 and len(value) <= 100_000:
        entries = value.values() if isinstance(value, Mapping) else value
        if depth and is_bulky(value) and not holds_arrays(value) and not isinstance(value, Mapping):
            return
        for inner in () if are_plain(entries) else entries:
            yield from arrays_in(inner, depth + 1)


def held_by(items: Iterable[Any]) -> set[int]:
    """The memory that these items save. Asking a library's data loader for its state would start it."""
    known = (nn.Module, torch.optim.Optimizer, State)
    asked = (item for item in items if isinstance(item, known) or Search().is_own(type(item).__module__))
    return {storage_of(array) for item in asked for array in arrays_in(Search.state_of(item))}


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
        self._scored: dict[str, Hashable] = {}  # What scoring left, where nothing else had changed it.
        self._caches: set[str] = set()
        self._flags: list[str] = []  # What the restore brought back, and what it passed over.
        self._passed: list[str] = []
        self._homes: dict[int, str] = {}
        self.lost: list[str] = []  # What the last `collect` found and could not store.
        self._first = spots = self._search().spots
        for spot in spots.values():
            signature_of(spot)
        self._anchors = {path: anchors_of(spot.value) for path, spot in spots.items() if spot.kind == "data"}
        self._homes = {id(spot.value): path for path, spot in reversed(spots.items()) if spot.kind != "data"}
        self._loops = {path for path, spot in spots.items() if is_iterator(spot.value) and is_the_loop(spot.value)}
        for spot in spots.values():
            if spot.kind == "data":  # The recipe may want its memory back.
                spot.value = None

    def collect(self) -> Entries:
        """Whatever differs from the start, or ever did. Tensors are the live ones."""
        search = self._search()
        spots, entries, replaced = search.spots, Entries(), set[str]()
        modules = (item for item in self._items().values() if isinstance(item, nn.Module))
        weights = sum(size_of(weight) for module in modules for weight in module.parameters())
        allowance, self.lost = max(_LEAST_ALLOWANCE, 2 * weights), []
        changed = self._changed(search)
        scored = self._left_by_scoring(changed, spots)
        self._caches = caches_among(changed, spots, search.habits) if changed else set()
        for path, spot in spots.items():
            if spot.parent in replaced or path in self._caches or (spot.in_metric and path in scored):
                replaced.add(path)
                continue
            if path not in changed:
                continue
            try:
                entry = self._entry(path, spot, search)
                if (size := size_of(entry)) > allowance:
                    raise UnstorableError
                encoder = Encoder(path)
                encoder.encode(entry)
                if any(map(is_sharded, encoder.tensors.values())):
                    raise UnstorableError
            except (UnstorableError, InputError, RecursionError):
                self.lost.append(path)
                replaced.add(path)
                continue
            on_gpu = any(tensor.is_cuda for tensor in encoder.tensors.values())
            marks = {"scoring": path in scored, "needs": places_named_in(entry.get("data", entry.get("made")))}
            entries[path] = entry | {"parent": spot.parent, "gpu": on_gpu} | {k: v for k, v in marks.items() if v}
            allowance -= size
            if "state" not in entry:
                replaced.add(path)
        self.lost += self._gone(spots, replaced) if search.is_whole else []
        self.lost += (withheld := self._guards_of_lost(entries, search))
        if needy := [path for path, entry in entries.items() if "needs" in entry]:
            for path in guards_among(entries, spots, needy, search.habits):
                entries[path]["guard"] = True
        self._known = set(entries)
        return {path: entry for path, entry in entries.items() if path not in withheld}

    def note_scoring(self, changes: Changes) -> None:
        for path, (before, after) in changes.items():
            first = self._first[path].signed if path in self._first else None
            if before == first or before == self._scored.get(path, first):
                self._scored[path] = after

    def warn_of_losses(self) -> None:
        if news := [path for path in self.lost if path not in self._told]:
            log.warning(
                "%s changed during training and cannot be saved. If training depends on that, a resume will not be "
                "the same run: keep it in a keepbest.State, or in an attribute that setup creates.",
                listing(news, 6),
            )
        if caches := sorted(path for path in self._caches - self._told if "[" not in path):
            log.info("Not saved, as a cache that only the fetching of examples fills: %s.", listing(caches, 3))
        self._told.update(news, caches)

    def restore(self, entries: Mapping[str, Any], device: torch.device, *, to_score: bool = False) -> None:
        """Paths that lead nowhere are passed over, as those of `setup_training` are in an evaluation.

        What only scoring has changed belongs to the data that was scored, so it is left out `to_score` again.
        """
        gone = [path for path, entry in entries.items() if not all(map(os.path.exists, entry.get("needs", ())))]
        self._passed = gone and [path for path, entry in entries.items() if path in gone or entry.get("guard")]
        wanted = {p: e for p, e in entries.items() if p not in self._passed and not (to_score and e.get("scoring"))}
        spots = self._search().spots if wanted else {}
        for path, entry in wanted.items():
            spot, parent = spots.get(path), spots.get(entry["parent"])
            if "state" in entry:
                if spot is not None and spot.kind == "stateful":
                    set_state(spot.value, merge(get_state(spot.value), entry["state"], EVERYWHERE))
                continue
            put = spot.put if spot else setter(parent.value, path, entry["parent"]) if parent else None
            entry = _moved(entry, device) if entry["gpu"] else entry
            try:
                saved = entry["data"] if "data" in entry else rebuilt(entry["made"], spots)
            except KeyError:
                continue
            live = spot.value if spot and spot.kind == "data" else None
            value = merge(live, saved, entry["rebound"]) if "data" in entry else saved
            if put is not None and (spot is None or value is not spot.value):
                put(value)
            if is_flag(path, value):
                self._flags.append(f"{path} = {value!r:.40}")
        self._known = set(wanted)
        if scored := {path for path, entry in wanted.items() if entry.get("scoring")}:
            for path, spot in self._search().spots.items():
                if path in scored or spot.parent in scored:
                    scored.add(path)
                    self._scored[path] = signature_of(spot)

    def values_at(self, paths: Iterable[str]) -> dict[str, Any]:
        spots = self._search().spots
        return {path: spots[path].value for path in paths if path in spots}

    def tell_of_restore(self, *, flags: bool = True) -> None:
        if flags and self._flags:
            log.info(
                "Restored %s. If such a flag stands for something that was done outside the recipe's own objects, "
                "that is not done again: do it in setup.",
                listing(self._flags, 6),
            )
        if self._passed:
            log.warning(
                "%s stays as setup left it, because a file or folder that was made during training is gone. If "
                "anything depends on what was in it, results will differ: keep that in a keepbest.State.",
                listing(self._passed, 6),
            )

    def _search(self) -> Search:
        items = list(self._items().values())
        search = self._searcher(held=held_by(items), saved=items, homes=self._homes)
        search.of(self._roots())
        return search

    def _changed(self, search: Search) -> set[str]:
        spots = search.spots
        changed = {path for path, spot in spots.items() if path in self._known or self._has_changed(path, search)}
        # A library's plain values matter where its arrays have changed, as a fitted scaler's count does.
        fitted = {spots[path].parent for path in changed if holds_arrays(spots[path].value)}

        def matters(path: str, spot: Spot) -> bool:
            if not spot.foreign or spot.kind == "stateful" or (spot.kind == "data" and spot.parent in fitted):
                return True
            return path in self._first and name_of(path) in search.habits.assigned

        return {path for path in changed if matters(path, spots[path])}

    def _has_changed(self, path: str, search: Search) -> bool:
        spot, first = search.spots[path], self._first.get(path)
        if is_iterator(spot.value) and spot.kind == "object":
            return path not in self._loops
        if first is None or (first.kind, first.signed) != (spot.kind, signature_of(spot)):
            return True
        if spot.kind != "object" or spot.value is first.value:
            return False
        # Another object of the same class: one that is still at its own path too, or one whose inside is not seen.
        if (home := search.spots.get(self._homes.get(id(spot.value), ""))) and home.value is spot.value:
            return spot.put is not None and not any(spot.value is item for item in self._items().values())
        return search.is_opaque(spot.value) and not is_table(spot.value)

    def _left_by_scoring(self, changed: set[str], spots: Mapping[str, Spot]) -> set[str]:
        scored = {path for path in changed if path in self._scored and self._scored[path] == signature_of(spots[path])}
        for path in changed - scored if scored else ():
            while path := spots[path].parent:
                scored.discard(path)
        return scored

    def _gone(self, spots: Mapping[str, Spot], replaced: set[str]) -> list[str]:
        """Hooks, attributes and entries that have been removed from what is still there."""
        return [
            path
            for path, first in self._first.items()
            if path not in spots and not (first.foreign or first.crowded) and first.parent not in replaced
            if first.parent in spots and spots[first.parent].value is self._first[first.parent].value
            if is_removed(path, first.parent, spots[first.parent].value)
        ]

    def _entry(self, path: str, spot: Spot, search: Search) -> dict[str, Any]:
        first = self._first.get(path)
        if first and spot.kind == first.kind == "stateful":
            return {"state": get_state(spot.value)}
        anchors = self._anchors.get(path, {})
        rebound = rebound_places(anchors, spot.value) if spot.kind == "data" else ("",)
        in_place = "" in anchors and "" not in rebound
        holder = search.spots[spot.parent].value if spot.parent in self._first else None
        if is_iterator(spot.value) or not (in_place or (spot.put if first else setter(holder, path, spot.parent))):
            raise UnstorableError
        if spot.kind == "data" and not isinstance(spot.value, enum.Enum):
            # The metrics of a collection share their tensors only once they have been compared.
            return {"data": copied(spot.value) if spot.in_metric else spot.value, "rebound": rebound}
        if self._homes.get(id(spot.value)) == path and is_table(spot.value):
            raise UnstorableError
        return {"made": described(spot.value, self._homes, search.is_own)}

    def _guards_of_lost(self, entries: Entries, search: Search) -> list[str]:
        """A flag may say "the file is open". Restored without the file, it would keep that from being opened again."""
        spots = search.spots
        made = [
            p
            for p in self.lost
            if not (p in spots and is_iterator(spots[p].value) and id(spots[p].value) in self._homes)
        ]
        if all(" in " in path and path in spots and spots[path].kind == "data" for path in made):  # Locals of `fit`.
            return [path for path in entries if made and is_flag(path, spots[path].value)]
        return guards_among(entries, spots, made, search.habits)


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
