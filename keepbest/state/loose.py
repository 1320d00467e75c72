"""Loose state: what has changed since training began, and is held by no item.

A counter on `self`, averaged weights in a helper, a generator in a module's globals and a layer that was thawed are
all loose. Each change is saved under the path that its object had at the start, and is made again from there.
"""

import dataclasses
import gc
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from keepbest.checkpoint.digest import address_of, digest, outline
from keepbest.checkpoint.encoding import Encoder
from keepbest.checkpoint.loading import PLACED
from keepbest.checkpoint.stateful import GENERATORS, get_state, state_if_ready
from keepbest.distributed.shards import is_sharded
from keepbest.distributed.wrappers import unwrap
from keepbest.errors import InputError
from keepbest.internals.torch import persistent_buffers
from keepbest.state.attributes import HOOK, MISSING, can_set, is_iterator
from keepbest.state.authors import is_keepbest_file
from keepbest.state.datasets import is_dataset
from keepbest.state.description import Builder, Describer, NowhereError, UnstorableError, paths_in
from keepbest.state.entries import Entry, putting_back
from keepbest.state.links import Links
from keepbest.state.snapshot import Change, Node, Scope, Snapshot, join, value_of
from keepbest.state.traces import Traces
from keepbest.store.manifest import Part
from keepbest.store.runs import StoredCheckpoint

LOOSE_ITEM = "keepbest-loose"


@dataclass
class Restored:
    """What a restore has not done."""

    nowhere: list[str] = field(default_factory=list)  # This process has nothing there.
    overwritten: list[str] = field(default_factory=list)  # This process began with another value than the saving one.
    left_by_scoring: list[Callable[[], object]] = field(default_factory=list)  # These put back what was left out.


def lost_in(checkpoint: StoredCheckpoint) -> list[str]:
    """What any of its workers could not save. No tensor is read."""
    parts = checkpoint.index(LOOSE_ITEM).parts if LOOSE_ITEM in checkpoint.manifest.items else ()
    return list(dict.fromkeys(path for part in parts for path in part.state.get("lost", ())))


class LooseState:
    def __init__(
        self,
        roots: Mapping[str, Any],
        items: Callable[[], Mapping[str, Any]],
        scope: Scope,
        set_up: Snapshot | None = None,
        prefix: str = "self.",
    ) -> None:
        """Takes note of how things stand. `set_up` is a snapshot from right after `setup`, which an evaluation runs.

        An item's path is its name after `prefix`.
        """
        self._roots, self._items, self._scope = roots, items, scope
        self._prefix, self._item_names = prefix, set(items())
        self._first = first = self._take()[0]
        self._homes = dict(first.paths)
        self._of_setup: set[int] = set()
        for node in first.nodes.values():
            path = set_up.paths.get(node.id) if set_up is not None and set_up.node_for(node) else None
            if path and (path == self._homes.get(node.id) or first.find(path) is node.value):
                self._homes[node.id] = path  # A shorter path may lead through what an evaluation lacks.
                self._of_setup.add(node.id)
        self._iterators = [node.id for node in first.nodes.values() if self._is_untold(node)]
        self._restored: dict[Change, bool] = {}  # Whether only scoring had made each change that was restored.

    def restore(self, saved: Mapping[str, Any], device: torch.device, *, to_score: bool = False) -> Restored:
        """Call once, with nothing for a new run. What only scoring has changed is left out `to_score` other data."""
        builder, result, steps = (
            Builder(self._first, saved.get("shared", []), device),
            Restored(),
            list[Callable[[], object]](),
        )
        for node in self._first.nodes.values() if device.type != "cpu" else ():
            is_here = node.role == "array" and getattr(node.value, "is_cpu", True)
            if node.digest and node.role in ("array", "stateful") and not is_here:
                node.portable_digest = digest(node.value, portable=True)
        # A state goes first, since loading it may replace the attributes that later entries set.
        entries = [*saved.get("contents", {}).items(), *saved.get("entries", {}).items()]
        for path, entry in sorted(entries, key=lambda pair: "state" not in pair[1]):
            try:
                change, step = putting_back(path, entry, self._first, builder, device, is_placed=PLACED in saved)
            except NowhereError:
                result.nowhere += [path] if not to_score or (entry.get("of setup") and not entry.get("scoring")) else []
                continue
            (result.left_by_scoring if to_score and entry.get("scoring") else steps).append(step)
            if change[0] in self._first.nodes and not entry.get("link"):
                self._restored[change] = bool(entry.get("scoring"))
                if entry.get("origin") not in (None, _origin(self._first.nodes[change[0]], change[1])):
                    result.overwritten.append(path)
        for step in steps:
            step()
        self._first.release()
        return result

    def note_filled_items(self) -> None:
        """Call before `restore` if the items were restored, since that fills what a `State` shares with loose state."""
        shared = Links(self._items()).shared
        self._restored |= {(key, None): False for key in shared if key in self._first.nodes}

    def collect(self, traces: Traces | None = None) -> dict[str, Any]:
        """The item's fields, with live tensors. `traces` knows which changes only scoring has made."""
        now, held = self._take()
        items = self._items()
        firsts, changes = self._compare(now, items)
        known = {key: self._homes[first.id] for key, first in firsts.items()}
        by_path = {self._prefix + name: item for name, item in items.items()}
        homes, links = _paths_in_items(by_path) | known, Links(by_path)
        describer = Describer(now, homes, self._scope.own, links.objects)
        scored, trained = self._only_scored(traces, now)

        fields: dict[str, Any] = {"entries": {}, "contents": {}, "shared": describer.shared, "lost": []}
        lost: list[Change] = [(key, None) for key in self._iterators if key in known]
        for key, name in changes:
            node, used = now.nodes[key], len(describer.used)
            if ((key, name) in scored and node.in_metric) or self._is_saved_elsewhere(node, name, held):
                continue
            try:
                if key not in firsts or self._is_other_item(node, name, items):
                    raise UnstorableError
                entry = _entry(node, firsts[key], name, known[key], describer)
            except UnstorableError:
                lost.append((key, name))
                continue
            if (key, name) in scored and trained.isdisjoint(set(describer.used[used:]) - known.keys()):
                entry["scoring"] = True
            fields["entries" if name else "contents"][join(known[key], name or "")] = entry

        containers = (node for node in now.nodes.values() if node.role == "container" and node.digest)
        unchanged = {known[c.id]: c.value for c in containers if c.id in known and (c.id, None) not in changes}
        fields["entries"] |= links.entries(describer, homes, unchanged)
        self._mark_those_of_setup(fields)
        for key, name in lost:
            if not _is_declared(now.nodes[key], name):
                fields["lost"].append(join(known[key], name or "") if key in known else now.path_of((key, name)))
        return {name: value for name, value in fields.items() if value}

    def _compare(self, now: Snapshot, items: Mapping[str, Any]) -> tuple[dict[int, Node], dict[Change, None]]:
        """By id, the first node of each object that another process will have too; and the changes, in order.

        A module or a stateful object cannot be made from data. Such an object is the heir of one of its class whose
        place it has taken and which nothing holds any more. A restore gives that first object the heir's differences.
        """
        same = {node.id: first for node in now.nodes.values() if (first := self._first.node_for(node))}
        changes = [*now.changes_since(self._first), *(change for change in self._restored if change[0] in same)]
        scheduled = {id(vars(item).get("optimizer")) for item in items.values() if isinstance(item, LRScheduler)}
        firsts, taken, kept = dict(same), same.keys() | scheduled, dict[Change, None]()
        for key, name in changes:  # The list grows by the changes of each heir.
            new: Any = now.nodes[key].attributes.get(name) if name is not None else None
            old: Any = firsts[key].attributes.get(name) if name is not None else None
            is_pair = isinstance(new, Node) and isinstance(old, Node) and new.kind == old.kind and not old.by_value
            if is_pair and firsts.get(new.id) is old:
                continue
            if not (is_pair and new.id not in firsts and old.id not in taken and _may_inherit(new)):
                kept[key, name] = None
                continue
            firsts[new.id] = old
            taken.add(old.id)
            changes += [(new.id, inner) for inner in new.differences_from(old)]
        return {key: first for key, first in firsts.items() if first.id in self._homes}, kept

    def _is_other_item(self, node: Node, name: str | None, items: Mapping[str, Any]) -> bool:
        """Whether an item's name has gone to another object, whose state a restore would load into the first one."""
        if name not in self._item_names or name not in items or node.value is not self._roots.get("self"):
            return False
        return not isinstance(items[name], nn.Module) or bool(items[name].state_dict())

    def _only_scored(self, traces: Traces | None, now: Snapshot) -> tuple[set[Change], set[int]]:
        """The changes that only scoring has made, and the ids of the objects that anything else has changed."""
        scored, trained = traces.by_scoring(now) if traces else (set(), set())
        for change, is_scored in self._restored.items():
            (scored if is_scored else trained).add(change)
        return scored - trained, {key for key, _ in trained}

    def _take(self) -> tuple[Snapshot, set[int]]:
        """The snapshot, and the memory that the items save."""
        items = self._items().values()
        ids, own = set(map(id, items)), self._scope.own
        # Asking a library's data loader for its state would start the loader.
        asked = (item for item in items if isinstance(item, nn.Module | Optimizer) or own.has(item))
        held = {memory for item in asked for memory in _memories_in(state_if_ready(item))}

        def hashes(value: Any) -> bool:
            if isinstance(value, torch.Tensor | np.ndarray):
                return _memory_of(value) not in held
            return id(value) not in ids

        return Snapshot(self._roots, dataclasses.replace(self._scope, hashes=hashes)), held

    def _is_untold(self, node: Node) -> bool:
        """Whether this is an iterator whose place nothing tells. The user's own keeps its place in its attributes."""
        value = node.value
        if node.role != "object" or not is_iterator(value) or self._scope.own.has(value) or self._scope.skips(value):
            return False
        is_finished = isinstance(value, types.GeneratorType) and value.gi_frame is None
        return not (is_finished or _is_the_loop(value))

    def _is_saved_elsewhere(self, node: Node, name: str | None, held: set[int]) -> bool:
        if name is None:
            return node.digest is None
        value = value_of(node.attributes.get(name))
        if is_dataset(value) and self._first.node_for(node.attributes[name]) is None:
            return True  # `dataset` has made it, and will make it again.
        if node.role == "stateful":
            state = state_if_ready(node.value)
            if isinstance(state, Mapping) and name.lstrip("_") in {str(key).lstrip("_") for key in state}:
                return True
        elif not (isinstance(node.value, nn.Module) and name not in vars(node.value)):
            return False
        memories = _memories_in(value)
        return bool(memories) and memories <= held

    def _mark_those_of_setup(self, fields: Mapping[str, Any]) -> None:
        """An evaluation must find a place for each of these."""
        paths = {self._homes[key] for key in self._of_setup}
        for path, entry in (*fields["entries"].items(), *fields["contents"].items()):
            needed = [
                entry.get("parent", path),
                *paths_in(entry.get("made") or entry.get("content"), fields["shared"], set()),
            ]
            if paths.issuperset(needed):
                entry["of setup"] = True


def _memory_of(array: torch.Tensor | np.ndarray) -> int:
    return address_of(array, whole=True) or id(array)


def _memories_in(value: Any) -> set[int]:
    return {_memory_of(one) for one in outline(value).objects if isinstance(one, torch.Tensor | np.ndarray)}


def _may_inherit(node: Node) -> bool:
    is_generator = isinstance(node.value, GENERATORS) and node.digest is not None  # Unless it is an item, it is data.
    return isinstance(node.value, nn.Module | nn.Parameter) or (node.role == "stateful" and not is_generator)


def _entry(node: Node, first: Node, name: str | None, path: str, describer: Describer) -> Entry:
    counts = len(describer.new), len(describer.shared)
    if name is None:
        entry = _content(node, first, describer)
    elif not can_set(node.value, name):
        raise UnstorableError
    elif name in node.attributes:
        entry = {"parent": path, "name": name, "made": describer.describe(value_of(node.attributes[name]))}
    else:
        entry = {"parent": path, "name": name, "removed": True}
    try:
        encoder = Encoder("")
        Part(state=encoder.encode([entry, describer.shared[counts[1] :]]), tensors={}).readable_bytes("")
        is_storable = not any(map(is_sharded, encoder.tensors.values()))
    except InputError:
        is_storable = False
    if not is_storable:
        describer.forget(*counts)
        raise UnstorableError
    return entry | ({"origin": origin} if (origin := _origin(first, name)) else {})


def _origin(node: Node, name: str | None) -> str | None:
    """A hash of what was there at first, where another process would have the same."""
    first = node if name is None else node.attributes.get(name, MISSING)
    if not isinstance(first, Node):
        return None if first is MISSING else digest(first)
    is_generator = first.role == "stateful" and issubclass(first.kind, GENERATORS)
    return None if first.children or is_generator else first.portable_digest or first.digest


def _content(node: Node, first: Node, describer: Describer) -> Entry:
    if node.role == "stateful":
        return {"state": get_state(node.value)}
    if node.role == "container":
        return {"content": describer.describe(node.value, content=True)}
    if node.role != "array" or node.digest == "unreadable":
        raise UnstorableError
    return {"content": ["data", node.value]} | ({"moved": True} if node.address != first.address else {})


def _paths_in_items(items: Mapping[str, Any]) -> dict[int, str]:
    """The items are restored first, so they and their tensors can be named as they are now."""
    paths = {id(item): name for name, item in items.items()}
    for name, item in items.items():
        if isinstance(item, nn.Module):
            paths |= {id(buffer): path for path, buffer in persistent_buffers(unwrap(item), name)}
    return paths


def _is_declared(node: Node, name: str | None) -> bool:
    """Whether this lies inside an object whose `state_dict` answers for it. None answers for a hook."""
    return node.declarer is not None and (node.declarer is not node if name is None else not name.startswith(HOOK))


def _is_the_loop(value: Any, depth: int = 0) -> bool:
    """Whether this is `run.batches()`, or wraps it as `enumerate` does. Ask while a batch is being taken."""
    if isinstance(value, types.GeneratorType):
        return value.gi_running or is_keepbest_file(value.gi_code.co_filename)
    inner = (found for found in gc.get_referents(value) if is_iterator(found) or type(found) is tuple)
    return depth < 4 and any(_is_the_loop(found, depth + 1) for found in inner)
