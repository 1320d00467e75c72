"""Items: the named objects of a checkpoint, and their state at one moment."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from keepbest.checkpoint.digest import outline
from keepbest.checkpoint.encoding import Encoder
from keepbest.checkpoint.merging import Anchors, anchors_of, place_of, rebound_places
from keepbest.checkpoint.stateful import get_state, is_stateful
from keepbest.distributed.wrappers import parameter_names, replicated_parameters, without_wrappers
from keepbest.errors import InputError
from keepbest.store.manifest import Index, Kind, Part


class State(SimpleNamespace):
    """Plain values that are saved with each checkpoint: `State(labels=[...], tokens_seen=0)`."""

    __slots__ = ("_keepbest_notes",)

    def __init__(self, /, **values: Any) -> None:
        super().__init__(**values)
        anchor(self)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name not in (anchors := _notes(self).anchors):
            anchors[name] = anchors_of(name, value)

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).clear()
        vars(self).update(state)


@dataclass
class _Notes:
    """What is known of each value of a `State`, by its name."""

    anchors: dict[str, Anchors] = field(default_factory=dict)  # The objects that the value began with.
    encoded: dict[str, tuple[str, Any]] = field(default_factory=dict)  # A plain value's hash and JSON at the last save.


def anchor(item: object) -> None:
    """Take the objects that a `State` holds now for those that a resume will find in it."""
    if isinstance(item, State) and not isinstance(item, LoopState | Files):
        _notes(item).anchors = {name: anchors_of(name, value) for name, value in vars(item).items()}


def _notes(state: State) -> _Notes:
    if not hasattr(state, "_keepbest_notes"):  # A copy of a `State` is made without calling the class.
        object.__setattr__(state, "_keepbest_notes", _Notes())
    return state._keepbest_notes  # type: ignore[no-any-return]


class LoopState(State):
    """keepbest's own record of the training loop."""


class Files(State):
    """Side files by name, such as a tokenizer's. They are stored once per experiment."""

    @classmethod
    def of(cls, contents: Mapping[str, bytes]) -> "Files":
        return cls(**{name: torch.from_numpy(np.frombuffer(data, np.uint8).copy()) for name, data in contents.items()})


@dataclass(frozen=True)
class Detached:
    """A module's or an optimizer's state, without the object."""

    kind: Kind
    state: dict[str, Any]


def is_item(value: object) -> bool:
    return isinstance(value, Detached) or is_stateful(value)


def kind_of(name: str, item: object) -> Kind:
    if not is_item(item):
        raise InputError(
            f'"{name}" is a {type(item).__name__}, which has no state_dict and load_state_dict. '
            "Give a module, an optimizer or the like, or put plain values in keepbest.State(...)."
        )
    if isinstance(item, Detached):
        return item.kind
    kinds: list[tuple[Kind, Any]] = [
        ("module", nn.Module),
        ("optimizer", Optimizer),
        ("scheduler", (torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)),
        ("loop", LoopState),
        ("files", Files),
    ]
    return next((kind for kind, types in kinds if isinstance(item, types)), "state")


@dataclass(frozen=True)
class Captured:
    """An item's state as JSON, and the live tensors that it refers to."""

    kind: Kind
    state: Any
    tensors: dict[str, torch.Tensor]
    replicated: frozenset[str] = frozenset()  # Keys of tensors that are known to be equal on all ranks.
    rebound: tuple[str, ...] | None = None  # Of a `State`: the places that a restore must not fill in place.
    checked: frozenset[str] = frozenset()  # Of a `State`: the values that are known to be readable.


def capture(items: Mapping[str, Any]) -> dict[str, Captured]:
    """Modules come first, so that their tensors are dealt to the same ranks at every save."""
    kinds = {name: kind_of(name, item) for name, item in items.items()}
    names = parameter_names(items) if "optimizer" in kinds.values() else {}
    modules = [item for item in items.values() if isinstance(item, nn.Module)]
    replicated = {found for module in modules for found in replicated_parameters(module)}
    captured = {}
    for name in sorted(items, key=lambda name: (kinds[name] != "module", name)):
        item, same, encoder = items[name], replicated, Encoder(name)
        if isinstance(item, State) and kinds[name] == "state":
            captured[name] = _capture_state(name, item, items)
            continue
        if isinstance(item, Detached):
            state = item.state
        elif kinds[name] == "module":
            with without_wrappers(item) as plain:
                state = dict(plain.state_dict(keep_vars=True))
        elif kinds[name] == "optimizer":
            state = _keyed_by_name(item, names)
            slots = (slots for parameter, slots in item.state.items() if id(parameter) in replicated)
            same = {id(value) for values in slots if isinstance(values, dict) for value in values.values()}
        else:
            state, same = get_state(item), set()  # Each rank writes all of its own, which may differ.
            encoder = Encoder(name, items, functions=not isinstance(item, State))
        encoded = encoder.encode(state)
        shared = frozenset(key for key, tensor in encoder.tensors.items() if id(tensor) in same)
        captured[name] = Captured(kinds[name], encoded, encoder.tensors, shared)
    return captured


def refuse_unreadable(captured: Mapping[str, Captured]) -> None:
    """The check comes before `save` returns, since by then the caller counts on the checkpoint."""
    for name, item in captured.items():
        state = {key: item.state[key] for key in item.state.keys() - item.checked} if item.checked else item.state
        _read_back(name, state)


def _read_back(name: str, state: Any) -> None:
    Index(parts=(Part(state={name: state}, tensors={}),)).readable_bytes(f"the item {name!r}")


def _capture_state(name: str, item: State, items: Mapping[str, Any]) -> Captured:
    """A plain value that has not changed since the last save is not encoded again."""
    encoder, notes, state = Encoder(name, items), _notes(item), item.state_dict()
    encoded, checked = {}, set()
    for key, value in state.items():
        now = outline(value)
        if now.objects:
            encoded[key] = encoder.encode(value, (key,))
            continue
        if key not in notes.encoded or notes.encoded[key][0] != now.digest:
            _read_back(name, {key: (fresh := encoder.encode(value, (key,)))})
            notes.encoded[key] = (now.digest, fresh)
        encoded[key] = notes.encoded[key][1]
        checked.add(key)
    anchors = {keys: identity for found in notes.anchors.values() for keys, identity in found.items()}
    if late := sorted(set(encoder.inner_objects) - set(map(place_of, anchors))):
        raise InputError(
            f"{name}{late[0].replace('/', '.')} was created too late to be restored on a resume. "
            "Create it along with its State."
        )
    rebound = rebound_places(anchors, state)
    return Captured("state", encoded, encoder.tensors, rebound=rebound, checked=frozenset(checked))


def _keyed_by_name(optimizer: Optimizer, names: Mapping[int, str]) -> dict[str, Any]:
    """Positions shift when a model's code is reordered; names do not. `#n` stands in for a missing name."""
    state = optimizer.state_dict()
    renamed = {
        index: names.get(id(parameter), f"#{index}")
        for packed, live in zip(state["param_groups"], optimizer.param_groups, strict=True)
        for index, parameter in zip(packed["params"], live["params"], strict=True)
    }
    return state | {
        "state": {renamed.get(index, index): slots for index, slots in state["state"].items()},
        "param_groups": [group | {"params": [renamed[i] for i in group["params"]]} for group in state["param_groups"]],
    }
