"""What a recipe's plain state held when its code first used it.

A label list that comes from a `set` has another order in each process. Whatever `setup` and `dataset` build from
the list must see the order of the run's first process, and must not see what training has made of it since. So values
are noted as they are assigned and once they are ready, and a later process is given them at the same moments.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from keepbest.checkpoint.digest import ARRAYS, digest, outline
from keepbest.checkpoint.estimators import is_estimator
from keepbest.checkpoint.items import State, kind_of
from keepbest.checkpoint.loading import read_own_item, read_state
from keepbest.checkpoint.merging import EVERYWHERE, copied, merge
from keepbest.checkpoint.stateful import GENERATORS, set_state, state_if_ready
from keepbest.errors import DamagedCheckpointError
from keepbest.state.authors import OwnCode
from keepbest.store.runs import StoredCheckpoint

FIRST_ITEM = "keepbest-first"

Lookup = Callable[[str, str], Mapping[str, Any]]  # From a moment and an item's name to its values.


class FirstState:
    def __init__(self, lookup: Lookup = lambda moment, name: {}) -> None:
        self._lookup = lookup
        self.overwritten: set[str] = set()  # The paths at which this process's values gave way to the first's.
        self.origins: dict[str, str] = {}  # By path: a hash of what this process made, before it gave way.
        self._noted: dict[tuple[str, str], dict[str, tuple[str, list[Any]]]] = {}

    @classmethod
    def of_run(cls, checkpoints: list[StoredCheckpoint], rank: int) -> "FirstState":
        """The checkpoints all say the same, so the last one that can be read is used."""

        def lookup(moment: str, name: str) -> Mapping[str, Any]:
            for reader in reversed(readers):
                try:
                    return reader(moment, name)
                except DamagedCheckpointError:
                    continue  # Restoring that checkpoint will report the damage.
            return {}

        readers = [_reader(checkpoint, rank) for checkpoint in checkpoints]
        return cls(lookup)

    @classmethod
    def of_parent(cls, parent: StoredCheckpoint, names: tuple[str, ...], rank: int) -> "FirstState":
        """A run that takes these items from a parent starts with them as the parent left them."""

        def lookup(moment: str, name: str) -> Mapping[str, Any]:
            if name not in names or name not in parent.item_names:
                return {}
            return _reader(parent, rank)(moment, name) if moment == "assigned" else read_state(parent, name, rank)

        return cls(lookup)

    def assigned(self, name: str, item: State) -> None:
        self._note("assigned", name, item, is_own=True)

    def ready(self, items: Mapping[str, Any], own: OwnCode) -> None:
        """Call before anything is built from these items. Each counts the first time that it is seen."""
        for name, item in items.items():
            is_own = isinstance(item, State) or is_estimator(item) or own.has(item)
            # Asking a library's data loader for its state would start the loader.
            can_ask = is_own or not isinstance(item, Iterable)
            if can_ask and kind_of(name, item) == "state" and not isinstance(item, GENERATORS):
                self._note("ready", name, item, is_own=is_own)

    def collect(self, items: Mapping[str, Any]) -> dict[str, Any]:
        """For a checkpoint. A value that is still the same is only named, since its item has it."""
        states = {
            name: state_if_ready(items[name]) or {}
            for (_, name), found in self._noted.items()
            if found and name in items
        }
        now = functools.cache(lambda name, key: digest(states[name][key]) if key in states[name] else None)
        return {
            f"{moment} {name}": {
                key: [] if now(name, key) == was else copy
                for key, (was, copy) in values.items()
                if copy or now(name, key) == was
            }
            for (moment, name), values in self._noted.items()
            if values and name in states
        }

    def _note(self, moment: str, name: str, item: Any, *, is_own: bool) -> None:
        """Of a library's item, only the origins are noted."""
        if (moment, name) in self._noted:
            return
        self._noted[moment, name] = noted = {}
        state = state_if_ready(item)
        objects = {key: outline(value).objects for key, value in state.items()} if isinstance(state, Mapping) else {}
        data = {
            key: state[key]
            for key in objects
            if type(key) is str and all(isinstance(one, ARRAYS) for one in objects[key])
        }
        digests = {key: digest(value) for key, value in data.items()}
        portable = {key: digest(value, portable=True) if objects[key] else digests[key] for key, value in data.items()}
        for key, found in portable.items():
            self.origins[f"self.{name}.{key}"] = digest([self.origins.get(f"self.{name}.{key}"), found])
        if not (is_own and data):
            return
        stored = self._lookup(moment, name)
        if differing := [key for key in data if key in stored and digest(stored[key]) != portable[key]]:
            self.overwritten |= {f"self.{name}.{key}" for key in differing}
            rebound = () if isinstance(item, State) and moment == "assigned" else EVERYWHERE
            data |= {key: merge(data[key], copied(stored[key]), rebound) for key in differing}
            digests |= {key: digest(data[key]) for key in differing}
            set_state(item, {**state, **data})
        earlier = dict(self._noted.get(("assigned", name), {}))
        for key, value in data.items():
            # A copy of the first arrays would double every checkpoint that holds averaged weights or a queue.
            is_known = key in earlier and earlier[key][0] == digests[key]
            noted[key] = earlier[key] if is_known else (digests[key], [] if objects[key] else [copied(value)])


def _reader(checkpoint: StoredCheckpoint, rank: int) -> Lookup:
    noted = functools.cache(lambda: read_own_item(checkpoint, FIRST_ITEM, rank))
    saved = functools.cache(lambda name: read_state(checkpoint, name, rank))

    def read(moment: str, name: str) -> Mapping[str, Any]:
        copies = noted().get(f"{moment} {name}", {})
        return {key: copy[0] if copy else saved(name)[key] for key, copy in copies.items()}

    return read
