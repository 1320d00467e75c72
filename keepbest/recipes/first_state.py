"""What a recipe's plain state held when its code first used it.

A label list that comes from a `set` has another order in each process. Whatever `setup` and `dataset` build from
it must see the order of the run's first process, and must not see what training has made of it since. So values
are noted as they are assigned and once they are ready, and a later process is given them at the same moments.
"""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from keepbest.checkpoint.items import State, kind_of
from keepbest.checkpoint.loading import read_own_item, read_state
from keepbest.checkpoint.merging import EVERYWHERE, merge
from keepbest.checkpoint.stateful import GENERATORS, set_state
from keepbest.errors import DamagedCheckpointError
from keepbest.recipes.changes import copied, signature, size_of
from keepbest.recipes.reach import Search
from keepbest.store.runs import StoredCheckpoint

FIRST_ITEM = "keepbest-first"
_LARGEST_COPY = 4 * 2**20
_LARGEST_ITEM = 64 * 2**20

Lookup = Callable[[str, str], Mapping[str, Any]]  # From a moment and an item's name to its values.


class FirstState:
    def __init__(self, lookup: Lookup = lambda moment, name: {}) -> None:
        self._lookup = lookup
        self.overwritten: dict[str, Any] = {}  # By path: this process's values that gave way to the first's.
        self._noted: dict[tuple[str, str], dict[str, tuple[Hashable, list[Any]]]] = {}

    @classmethod
    def of_run(cls, checkpoints: list[StoredCheckpoint], rank: int) -> "FirstState":
        """From the last of these that can be read. They all say the same."""

        def lookup(moment: str, name: str) -> Mapping[str, Any]:
            for reader in reversed(readers):
                try:
                    return reader(moment, name)
                except DamagedCheckpointError:
                    continue  # Restoring it will say so.
            return {}

        readers = [_reader(checkpoint, rank) for checkpoint in checkpoints]
        return cls(lookup)

    @classmethod
    def of_parent(cls, parent: StoredCheckpoint, names: tuple[str, ...], rank: int) -> "FirstState":
        """A run that takes these items from another starts with them as that one left them."""

        def lookup(moment: str, name: str) -> Mapping[str, Any]:
            if name not in names or name not in parent.item_names:
                return {}
            return _reader(parent, rank)(moment, name) if moment == "assigned" else read_state(parent, name, rank)

        return cls(lookup)

    def assigned(self, name: str, item: State) -> None:
        self._note("assigned", name, item)

    def ready(self, items: Mapping[str, Any]) -> None:
        """Call before anything is built from these items. Each counts the first time that it is seen."""
        for name, item in items.items():
            own = isinstance(item, State) or Search().is_own(type(item).__module__)
            if own and kind_of(name, item) == "state" and not isinstance(item, GENERATORS):
                self._note("ready", name, item)

    def collect(self, items: Mapping[str, Any]) -> dict[str, Any]:
        """For a checkpoint. A value that is still the same is only named, since its item has it."""
        states = {name: Search.state_of(items[name]) or {} for _, name in self._noted if name in items}
        now = functools.cache(lambda name, key: signature(states[name][key]) if key in states[name] else None)
        return {
            f"{moment} {name}": {
                key: [] if now(name, key) == was else copy
                for key, (was, copy) in values.items()
                if copy or now(name, key) == was
            }
            for (moment, name), values in self._noted.items()
            if values and name in states
        }

    def _note(self, moment: str, name: str, item: Any) -> None:
        if (moment, name) in self._noted:
            return
        self._noted[moment, name] = {}
        state = Search.state_of(item)
        if not isinstance(state, Mapping) or size_of(state) > _LARGEST_ITEM:
            return
        data = {key: value for key, value in state.items() if isinstance(key, str) and Search().is_data([value])}
        stored = self._lookup(moment, name) if data else {}
        if differing := [key for key in data if key in stored and signature(stored[key]) != signature(data[key])]:
            self.overwritten |= {f"self.{name}.{key}": copied(data[key]) for key in differing}
            rebound = () if isinstance(item, State) and moment == "assigned" else EVERYWHERE
            data |= {key: merge(data[key], copied(stored[key]), rebound) for key in differing}
            set_state(item, {**state, **data})
        self._noted[moment, name] = {
            key: (signature(value), [copied(value)] if size_of(value) <= _LARGEST_COPY else [])
            for key, value in data.items()
        }


def _reader(checkpoint: StoredCheckpoint, rank: int) -> Lookup:
    noted = functools.cache(lambda: read_own_item(checkpoint, FIRST_ITEM, rank))
    saved = functools.cache(lambda name: read_state(checkpoint, name, rank))

    def read(moment: str, name: str) -> Mapping[str, Any]:
        copies = noted().get(f"{moment} {name}", {})
        return {key: copy[0] if copy else saved(name)[key] for key, copy in copies.items()}

    return read
