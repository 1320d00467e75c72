"""Describing a value so that another process can make it again, with the same parts shared. No code is named to import.

A description is a list that begins with its kind. docs/format.md has them all.
"""

import abc
import argparse
import contextlib
import copy
import datetime
import decimal
import enum
import fractions
import random
import types
import typing
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from keepbest.checkpoint.digest import ATOMS, MUTABLE, address_of, are_plain, is_container, is_mapped
from keepbest.checkpoint.estimators import estimator_from, estimator_state, is_estimator
from keepbest.checkpoint.items import State
from keepbest.checkpoint.merging import refill
from keepbest.checkpoint.stateful import GENERATORS, get_state, set_state
from keepbest.distributed.wrappers import unwrap
from keepbest.errors import DamagedCheckpointError
from keepbest.state.attributes import MISSING, WRAPPED, Reader, set_attribute
from keepbest.state.authors import OwnCode
from keepbest.state.snapshot import Snapshot

Description = list[Any]

_FROM_TEXT: dict[type, Callable[[str], Any]] = {
    datetime.datetime: datetime.datetime.fromisoformat,
    datetime.date: datetime.date.fromisoformat,
    datetime.time: datetime.time.fromisoformat,
    decimal.Decimal: decimal.Decimal,
    fractions.Fraction: fractions.Fraction,
    uuid.UUID: uuid.UUID,
}
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, State)
_BUILT_IN = {kind.__name__: kind for kind in (*_NAMESPACES, random.Random, np.random.RandomState)}
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


class UnstorableError(Exception):
    pass


class NowhereError(Exception):
    """A description refers to a path at which this process has nothing."""


class Describer:
    """For one save. Objects that another process will have are described by their paths there."""

    def __init__(self, now: Snapshot, homes: Mapping[int, str], own: OwnCode, in_items: list[Any]) -> None:
        """`in_items` are objects that the snapshot does not have, whose memory a new array may share."""
        self._in_items = in_items
        self._now, self._homes, self._own, self._reader = now, homes, own, Reader(own)
        self.shared: list[Description] = []  # The new objects that are held more than once.
        self.new: dict[int, tuple[Any, Description]] = {}  # By id.
        self.used: list[int] = []  # The ids of all objects that were described or referred to.
        self._owners: dict[int, Any] | None = None

    def describe(self, value: Any, *, content: bool = False) -> Description:
        """With `content`, a container that has a home is described by its entries. A failure leaves no trace."""
        known, shared = len(self.new), len(self.shared)
        try:
            return self._container(value) if content else self._of(value)
        except (UnstorableError, RecursionError):
            self.forget(known, shared)
            raise UnstorableError from None

    def view(self, value: Any) -> Description | None:
        """The description of an array that is a view of another one's memory."""
        if type(value) not in (torch.Tensor, np.ndarray) or self._owner_of(value) is value:
            return None
        with contextlib.suppress(UnstorableError):
            return self.describe(value)
        return None

    def place(self, key: int, path: str) -> None:
        """Says that another process will find a new object at this path, so that the object need not be made."""
        if key in self.new:
            self._rewrite(self.new[key][1], ["at", path])

    def forget(self, known: int, shared: int) -> None:
        """Back to when there were so many new and shared objects."""
        while len(self.new) > known:
            self.new.popitem()
        for _, description in self.new.values() if len(self.shared) > shared else ():
            if description[0] == "shared" and description[1] >= shared:
                description[:] = self.shared[description[1]]
        del self.shared[shared:]

    def _rewrite(self, description: Description, content: Description) -> None:
        """The list is changed in place, since other descriptions already hold it."""
        (self.shared[description[1]] if description[0] == "shared" else description)[:] = content

    def _of(self, value: Any) -> Description:
        if issubclass(type(value), ATOMS):
            return self._atom(value)
        self.used.append(id(value))
        if type(value) is tuple and are_plain(value):  # Python shares equal constants, so a path would mean nothing.
            return self._container(value)
        if id(value) in self._homes:
            is_wrapped = (node := self._now.nodes.get(id(value))) and node.name == WRAPPED
            return ["unwrapped" if is_wrapped else "at", self._homes[id(value)]]
        if isinstance(value, tuple | frozenset):
            return self._container(value)
        if id(value) not in self.new:
            self.new[id(value)] = (value, description := list[Any]())
            description += ["pending"]
            self._rewrite(description, self._new(value))
            return description
        description = self.new[id(value)][1]
        if description[0] != "shared":
            self.shared.append(description[:])
            description[:] = ["shared", len(self.shared) - 1]
        return description

    def _atom(self, value: Any) -> Description:
        if type(value) in _FROM_TEXT:
            return ["text", type(value).__name__, str(value)]
        if type(value) is datetime.timedelta:
            return ["duration", value.days, value.seconds, value.microseconds]
        if isinstance(value, enum.Enum):
            return ["member", self._of(type(value)), value.name]
        if type(value) is int and value in self._now.nodes:  # A dict may know parameters by their ids.
            return ["id", self._of(self._now.nodes[value].value)]
        return ["data", value]

    def _container(self, value: Any) -> Description:
        kind, is_mapping = type(value), isinstance(value, dict)
        entries = [*value.keys(), *value.values()] if is_mapping else value
        is_flat = (kind in MUTABLE or kind in (tuple, frozenset, torch.Size)) and are_plain(entries)
        if is_flat and self._now.nodes.keys().isdisjoint(entries) and getattr(value, "default_factory", None) is None:
            return ["data", value]
        if is_mapping:
            parts = [[self._of(key), self._of(inner)] for key, inner in value.items()]
        else:
            parts = [self._of(inner) for inner in value]
        if kind in (list, tuple, dict, frozenset):
            return [kind.__name__, parts]
        if isinstance(value, tuple):
            return ["named", self._of(kind), parts]
        if id(value) in self._homes:  # The container will be there, and only its entries are wanted.
            return ["dict" if is_mapping else "list", parts]
        (empty := copy.copy(value)).clear()
        factory = getattr(empty, "default_factory", None)
        if id(factory) in self._homes and self._own.has(factory):
            return ["defaultdict", self._of(factory), parts]
        return ["filled", empty, parts]

    def _new(self, value: Any) -> Description:
        kind = type(value)
        if is_container(kind):
            return self._container(value)
        if kind is torch.Tensor or (kind is np.ndarray and not is_mapped(value)):
            return self._array(value)
        if kind is types.MethodType:
            return ["method", self._of(value.__func__), self._of(value.__self__)]
        if kind in GENERATORS:
            return [
                "generator",
                kind.__name__,
                get_state(value),
                value.device.type if kind is torch.Generator else None,
            ]
        if is_estimator(value):
            state = estimator_state(value, foreign := list[Any]())
            if foreign:
                raise UnstorableError
            return ["estimator", kind.__module__, kind.__name__, state]
        is_plain = all(base in (object, abc.ABC, typing.Generic) or self._own.has(base) for base in kind.__mro__)
        if kind is object or not (is_plain or kind in _NAMESPACES):
            raise UnstorableError
        attributes = [
            [["data", name], self._of(inner)] for name, inner in self._reader.attributes(value, private=True).items()
        ]
        return ["object", self._of(kind) if is_plain else ["class", kind.__name__], ["dict", attributes]]

    def _array(self, array: Any) -> Description:
        if (node := self._now.nodes.get(id(array))) and node.digest == "unreadable":
            raise UnstorableError
        owner = self._owner_of(array)
        if owner is array:
            return ["trained" if getattr(array, "requires_grad", False) and array.is_leaf else "data", array]
        first, last = _bounds(owner)
        if _as_text(array.dtype) != _as_text(owner.dtype) or not _is_contiguous(owner):
            if _bounds(array) == (first, last) and _layout(array) == _layout(owner):
                return ["alias", self._of(owner), type(array).__name__]
            raise UnstorableError
        return ["view", self._of(owner), type(array).__name__, *_layout(array)[:2], address_of(array) - first]

    def _owner_of(self, array: Any) -> Any:
        """The largest array that covers this one's memory. Among equals, one that has a home comes first."""
        if self._owners is None:
            nodes = (node.value for node in self._now.nodes.values() if node.role == "array")
            arrays = [*nodes, *(one for one in self._in_items if type(one) in (torch.Tensor, np.ndarray))]
            placed = [(address, one) for one in arrays if (address := address_of(one, whole=True))]
            self._owners = dict(sorted(placed, key=lambda pair: (pair[1].nbytes, id(pair[1]) in self._homes)))
        owner = self._owners.get(address_of(array, whole=True), array)
        (low, high), (first, last) = _bounds(array), _bounds(owner)
        return owner if first <= low < high <= last else array


class Builder:
    """For one restore. Build every value before changing anything, since paths describe how things stood."""

    def __init__(self, first: Snapshot, shared: list[Description], device: torch.device) -> None:
        self._first, self._shared, self._device = first, shared, device
        self._made: dict[int, Any] = {}

    def build(self, description: Description) -> Any:
        made = len(self._made)
        try:
            return self._build(description)
        except NowhereError:
            while len(self._made) > made:
                self._made.popitem()
            raise

    def _build(self, description: Description, number: int | None = None) -> Any:
        def kept(value: Any) -> Any:
            """A shared object is noted before its parts are built, since a part may hold the object."""
            if number is not None:
                self._made[number] = value
            return value

        def filled(container: Any, parts: list[Any]) -> Any:
            kept(container)
            if isinstance(container, dict):
                refill(container, {self._build(key): self._build(inner) for key, inner in parts})
            else:
                refill(container, [self._build(part) for part in parts])
            return container

        match description:
            case ["data", value]:
                return kept(value)
            case ["trained", tensor]:
                return kept(tensor.requires_grad_())
            case ["shared", int(shared)]:
                return self._made[shared] if shared in self._made else self._build(self._shared[shared], shared)
            case ["at" | "unwrapped" as how, path]:
                if (found := self._first.find(path)) is MISSING:
                    raise NowhereError(path)
                return unwrap(found) if how == "unwrapped" and isinstance(found, nn.Module) else found
            case ["id", inner]:
                return id(self._build(inner))
            case ["text", kind, text]:
                return {found.__name__: read for found, read in _FROM_TEXT.items()}[kind](text)
            case ["duration", *parts]:
                return datetime.timedelta(*parts)
            case ["member", kind, name]:
                if name not in (members := self._build(kind).__members__):
                    raise NowhereError(name)
                return members[name]
            case ["class", name]:
                return _BUILT_IN[name]
            case ["method", function, owner]:
                return kept(types.MethodType(self._build(function), self._build(owner)))
            case ["tuple" | "frozenset" as kind, parts]:
                return (tuple if kind == "tuple" else frozenset)(map(self._build, parts))
            case ["named", kind, parts]:
                return tuple.__new__(self._build(kind), map(self._build, parts))
            case ["list" | "dict" as kind, parts]:
                return filled([] if kind == "list" else {}, parts)
            case ["filled", empty, parts]:
                return filled(empty, parts)
            case ["defaultdict", factory, parts]:
                return filled(defaultdict(self._build(factory)), parts)
            case ["generator", kind, state, device]:
                return kept(self._generator(kind, state, device))
            case ["estimator", module, name, state]:
                return kept(estimator_from(module, name, state))
            case ["alias", owner, kind]:
                memory = torch.as_tensor(self._build(owner)).detach()
                return kept(memory if kind == "Tensor" else memory.numpy())
            case ["view", owner, kind, shape, strides, start]:
                return kept(_view(self._build(owner), kind, shape, strides, start))
            case ["object", kind, attributes]:
                made = kept(self._build(kind)() if kind[0] == "class" else object.__new__(self._build(kind)))
                for name, value in self._build(attributes).items():
                    set_attribute(made, name, value)
                return made
        raise DamagedCheckpointError(f"A checkpoint holds the unknown description {description[:1]!r:.60}.")

    def _generator(self, kind: str, state: Any, device: str | None) -> Any:
        if device is not None:
            generator: Any = torch.Generator("cpu" if device == "cpu" else self._device)
        elif kind == "Generator" and state["bit_generator"] in _BIT_GENERATORS:
            generator = np.random.Generator(getattr(np.random, state["bit_generator"])())
        else:
            generator = _BUILT_IN[kind]()
        set_state(generator, state)
        return generator


def paths_in(description: Any, shared: list[Description], seen: set[int]) -> Iterator[str]:
    """The paths that a description refers to."""
    match description:
        case ["at" | "unwrapped", str(path)]:
            yield path
        case ["shared", int(number)] if number not in seen:
            seen.add(number)
            yield from paths_in(shared[number], shared, seen)
        case list() if description[:1] not in (["data"], ["trained"], ["generator"], ["estimator"]):
            for part in description:
                yield from paths_in(part, shared, seen)


def _as_text(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _is_contiguous(array: Any) -> bool:
    return bool(array.is_contiguous() if isinstance(array, torch.Tensor) else array.flags.c_contiguous)


def _layout(array: Any) -> tuple[list[int], list[int], str]:
    """The shape, the strides in bytes, and the dtype."""
    strides = [step * array.itemsize for step in array.stride()] if isinstance(array, torch.Tensor) else array.strides
    return list(array.shape), list(strides), _as_text(array.dtype)


def _bounds(array: Any) -> tuple[int, int]:
    """The addresses between which an array's elements lie."""
    if not (start := address_of(array)) or 0 in array.shape:
        return 0, 0
    reaches = [(length - 1) * step for length, step in zip(*_layout(array)[:2], strict=True)]
    below, above = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
    return start + below, start + above + array.itemsize


def _view(owner: Any, kind: str, shape: list[int], strides: list[int], start: int) -> Any:
    if kind == "Tensor":
        base, size = torch.as_tensor(owner).detach(), owner.itemsize
        return base.as_strided(shape, [step // size for step in strides], int(base.storage_offset()) + start // size)
    memory = owner.detach().numpy() if isinstance(owner, torch.Tensor) else owner
    return np.ndarray(shape, memory.dtype, memory, start, strides)
