"""Everything that a user's objects can reach, by the path that their code would take to it.

The user's own classes and modules are searched throughout. Of a library's objects, only the tensors, arrays and
stateful objects that they hold are taken, since the rest is the library's business.
"""

import argparse
import datetime
import decimal
import enum
import fractions
import functools
import inspect
import itertools
import logging
import random
import sys
import types
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from keepbest.checkpoint.stateful import GENERATORS, get_state, is_stateful
from keepbest.distributed.shards import local_part
from keepbest.distributed.wrappers import unwrap
from keepbest.internals.torch import buffer_table, child_table, parameter_table
from keepbest.internals.torchmetrics import gathered_names
from keepbest.recipes.authors import is_keepbest_file, is_library_file
from keepbest.recipes.datasets import is_read_as_stream
from keepbest.recipes.effects import hooks_of
from keepbest.recipes.habits import Habits, habits_of

MOST_ENTRIES = 1000  # A longer container is data, and only its start is searched.
_MOST_SPOTS = 200_000
_MOST_CROWDED = 10_000  # Spots inside the objects of long containers, in one walk.
_CROWD = 64
_MAX_DEPTH, _MAX_LIBRARY_DEPTH = 24, 6

ATOMS = (type(None), bool, int, float, complex, str, bytes, range, np.generic, PurePath, torch.dtype, torch.device)
PLAIN = frozenset({type(None), bool, int, float, str, bytes})
VALUES = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, fractions.Fraction, uuid.UUID)
CONTAINERS = (dict, OrderedDict, defaultdict, Counter, list, tuple, torch.Size, deque, set, frozenset)
_OF_ANY_MODULE = frozenset(vars(nn.Module())) - {"training"}

Put = Callable[[Any], None]


@dataclass(slots=True)
class Spot:
    """Data is plain values, arrays and containers of those. An object's content has spots of its own."""

    kind: Literal["data", "stateful", "object"]
    value: Any
    put: Put | None  # Puts another value here, where that is possible.
    parent: str
    in_module: bool
    foreign: bool = False  # It is inside a library's object.
    in_metric: bool = False
    crowded: bool = False  # It is inside one of many objects in a container, which share what a walk may cost.
    signed: tuple[Any] | None = None


@dataclass(frozen=True, eq=False)
class Rest:
    """What a container or an object holds beyond its first entries, where that has no spots of its own."""

    holder: Any
    start: int


def is_metric(value: object) -> bool:
    torchmetrics = sys.modules.get("torchmetrics")
    return torchmetrics is not None and isinstance(value, torchmetrics.Metric | torchmetrics.MetricCollection)


def is_table(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def are_plain(entries: Iterable[Any]) -> bool:
    return PLAIN.issuperset(map(type, entries))


def storage_of(array: torch.Tensor | np.ndarray) -> int:
    """Equal for tensors that share memory."""
    if isinstance(array, np.ndarray):
        return int(array.ctypes.data)
    if array.layout != torch.strided or nn.parameter.is_lazy(array):
        return id(array)
    return local_part(array)[0].untyped_storage().data_ptr() or id(array)


def names_used_by(*functions: Any) -> set[str]:
    """The attributes and globals that this code mentions."""
    waiting = [code for function in functions if (code := getattr(function, "__code__", None))]
    names: set[str] = set()
    while waiting:
        names.update((code := waiting.pop()).co_names)
        waiting += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
    return names


class Search:
    """One walk. `spots` is in the order of discovery, so a parent comes before what it holds."""

    def __init__(
        self,
        *,
        package: str = "",
        held: Container[int] = (),
        saved: Iterable[object] = (),
        skip: Callable[[object], bool] = lambda value: False,
        plain: type | tuple[type, ...] = (),
        code: bool = True,
        homes: Mapping[int, str] | None = None,
    ) -> None:
        """`package` is the user's although it is installed. `saved` objects and `held` memory are saved elsewhere.

        `plain` objects are searched as the user's own are, although they have a state of their own.
        With `code`, the walk takes in closures, class attributes and the globals of the user's modules.
        `homes` has the paths of an earlier walk, by id. An object that is still there is searched there.
        """
        self.spots: dict[str, Spot] = {}
        self._package, self._held, self._skip, self._code = package, held, skip, code
        self._plain, self._homes = plain, homes or {}
        self._moved: deque[tuple[str, Spot, int, int]] = deque()
        self._own: dict[str | None, bool] = {}
        self._room = _MOST_CROWDED
        self._saved = {id(item) for item in saved}
        self._names: dict[type, set[str]] = {}
        self._seen: dict[int, object] = {}
        self._waiting: deque[tuple[str, Spot, int, int]] = deque()

    def of(self, roots: Mapping[str, Any]) -> dict[str, Spot]:
        """Breadth first, so that each object gets its shortest path."""
        for path, value in roots.items():
            self._add(path, Spot("object", value, None, "", False), 0, 0)
        while (self._waiting or self._moved) and len(self.spots) < _MOST_SPOTS:
            if self._waiting:
                self._open(*self._waiting.popleft())
            else:
                self._enter(*self._moved.popleft())
        return self.spots

    @property
    def is_whole(self) -> bool:
        return len(self.spots) < _MOST_SPOTS

    @property
    def habits(self) -> Habits:
        """Of the user's modules that this walk has met."""
        modules = [sys.modules.get(name or "") for name, own in self._own.items() if own]
        return habits_of(frozenset((file, id(m)) for m in modules if (file := getattr(m, "__file__", None))))

    @staticmethod
    def state_of(item: Any) -> Any:
        """None for an object that cannot tell its state before the first step."""
        try:
            return get_state(item)
        except (AttributeError, TypeError, KeyError, NotImplementedError):
            return None

    def is_data(self, value: Any) -> bool:
        return self._is_data(value, [MOST_ENTRIES * 2])

    def is_opaque(self, value: Any) -> bool:
        """Whether a walk may miss what makes this object differ from another of its class."""
        seen = (*CONTAINERS, *VALUES, Rest, nn.Module, torch.Tensor, types.SimpleNamespace, argparse.Namespace)
        code = inspect.isroutine(value) or isinstance(value, functools.partial)
        return not (code or isinstance(value, seen) or _has_state(value) or self.is_own(type(value).__module__))

    def is_own(self, module_name: str | None) -> bool:
        if module_name not in self._own:
            self._own[module_name] = self._is_own(module_name)
        return self._own[module_name]

    def _is_own(self, module_name: str | None) -> bool:
        module = sys.modules.get(module_name or "builtins")
        if module is None or module_name == "__main__":
            return True
        file = getattr(module, "__file__", None)
        if file is None or is_keepbest_file(file):
            return False
        return not is_library_file(file) or str(module_name).partition(".")[0] == self._package

    def _open(self, parent: str, spot: Spot, depth: int, foreign: int) -> None:
        holder = spot.value
        is_container = isinstance(holder, dict | list | tuple | deque)
        in_metric = spot.in_metric or is_metric(holder)
        in_module = not in_metric and (spot.in_module or isinstance(holder, nn.Module))
        # Modules and code are as many as they are, however much data there is.
        shares = not (in_module or isinstance(holder, torch.Tensor | type | types.FunctionType | types.ModuleType))
        crowded = shares and (spot.crowded or (is_container and len(holder) > _CROWD))
        if crowded and self._room <= 0:
            whole = Spot("object", Rest(holder, 0), None, parent, False, foreign > 0, crowded=True)
            self.spots[f"the content of {parent}"] = whole
            return
        for path, value, put, own in _of_metric(parent, holder) if in_metric else self._parts(parent, holder):
            levels = 0 if own or (not foreign and is_container) else foreign + 1
            self._room -= crowded
            among = spot.crowded if isinstance(value, Rest) else crowded
            self._add(
                path, Spot("object", value, put, parent, in_module, levels > 0, in_metric, among), depth + 1, levels
            )

    def _add(self, path: str, spot: Spot, depth: int, foreign: int) -> None:
        """`foreign` counts the levels since the walk left the user's own objects."""
        value = spot.value
        if type(value) in PLAIN or isinstance(value, enum.Enum) or self.is_data(value):
            if foreign <= 1 or holds_arrays(value) or isinstance(value, np.generic):
                spot.kind, self.spots[path] = "data", spot
            return
        if depth and is_read_as_stream(value):
            return
        if isinstance(value, nn.Module):
            spot.value = value = unwrap(value)
        self.spots[path] = spot
        if self._homes.get(id(value), path) == path:
            self._enter(path, spot, depth, foreign)
        elif id(value) not in self._seen:
            self._moved.append((path, spot, depth, foreign))

    def _enter(self, path: str, spot: Spot, depth: int, foreign: int) -> None:
        value = spot.value
        first = id(value) not in self._seen
        self._seen[id(value)] = value
        searchable = first and not (
            self._skip(value) or is_table(value) or isinstance(value, (logging.Logger, Rest, *VALUES))
        )
        if searchable and _has_state(value) and not isinstance(value, (nn.Module, self._plain)):
            if id(value) not in self._saved and not _is_global_generator(value):
                spot.kind = "stateful"
            ours = not isinstance(value, GENERATORS) and self.is_own(type(value).__module__)
            searchable = ours or isinstance(value, torch.optim.Optimizer)
        if searchable and depth < _MAX_DEPTH and foreign < _MAX_LIBRARY_DEPTH:
            self._waiting.append((path, spot, depth, foreign))

    def _is_data(self, value: Any, budget: list[int], depth: int = 0) -> bool:
        if isinstance(value, torch.Tensor | np.ndarray):
            trained = isinstance(value, nn.Parameter) and depth > 0  # Each has a flag of its own to be found.
            return not trained and storage_of(value) not in self._held
        if type(value) not in CONTAINERS or depth > _MAX_DEPTH:
            return isinstance(value, ATOMS)
        if isinstance(value, dict) and not _are_lasting_keys(list(itertools.islice(value, MOST_ENTRIES))):
            return False
        first = list(itertools.islice(value.values() if isinstance(value, dict) else value, MOST_ENTRIES))
        if are_plain(first):
            budget[0] -= len(first) // 10
            return True
        for inner in first:
            budget[0] -= 1
            if budget[0] < 0:
                break
            if not self._is_data(inner, budget, depth + 1):
                return False
        return True

    def _parts(self, path: str, holder: Any) -> Iterator[tuple[str, Any, Put | None, bool]]:
        """What an object holds: path, value, how to replace it, and whether it is the user's own business."""
        if isinstance(holder, nn.Parameter | nn.Module | torch.optim.Optimizer):
            hooks = enumerate(hooks_of(holder, self.is_own), 1)
            yield from ((f"hook {number} of {path}", hook, None, True) for number, hook in hooks)
        if isinstance(holder, torch.Tensor):
            if isinstance(holder, nn.Parameter):
                yield f"{path}.requires_grad", holder.requires_grad, holder.requires_grad_, True  # type: ignore[misc]
        elif isinstance(holder, dict | list | tuple | deque):
            yield from _entries(path, holder)
        elif isinstance(
            holder, types.MethodType | types.BuiltinMethodType | functools.partial | classmethod | staticmethod
        ):
            for name in ("__self__", "__func__", "func", "args", "keywords") if self._code else ():
                if (inner := getattr(holder, name, None)) is not None:
                    yield f"{path}.{name}", inner, None, True
        elif isinstance(holder, type | types.FunctionType | types.ModuleType):
            name = holder.__name__ if isinstance(holder, types.ModuleType) else holder.__module__
            if self._code and self.is_own(name):
                yield from self._parts_of_code(path, holder)
        elif not isinstance(holder, torch.optim.Optimizer) or self.is_own(type(holder).__module__):
            yield from self._attributes(path, holder)

    def _parts_of_code(self, path: str, holder: Any) -> Iterator[tuple[str, Any, Put | None, bool]]:
        if isinstance(holder, types.FunctionType):
            for name, cell in zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True):
                if cell != types.CellType():
                    yield f"{path}.{name}", cell.cell_contents, functools.partial(setattr, cell, "cell_contents"), True
            yield f"{path}.__defaults__", holder.__defaults__, None, True
        if not isinstance(holder, type):
            names = vars(holder) if isinstance(holder, types.ModuleType) else holder.__globals__
            if id(names) not in self._seen and not is_keepbest_file(file := names.get("__file__") or "script"):
                self._seen[id(names)] = names
                prefix = Path(file).parent.name if Path(file).stem == "__init__" else Path(file).stem
                for name, value in list(names.items()):
                    if not name.startswith("__"):
                        yield f"{prefix}.{name}", value, functools.partial(names.__setitem__, name), True
            return
        yield from ((f"{path}.__bases__[{n}]", base, None, True) for n, base in enumerate(holder.__bases__))
        for name, value in list(vars(holder).items()):
            if inspect.isfunction(value) or not name.startswith(("__", "_abc_")):
                yield f"{holder.__qualname__}.{name}", value, functools.partial(setattr, holder, name), True

    def _attributes(self, path: str, holder: Any) -> Iterator[tuple[str, Any, Put | None, bool]]:
        kind, is_module = type(holder), isinstance(holder, nn.Module)
        own = self.is_own(kind.__module__)
        values = dict(found) if isinstance(found := getattr(holder, "__dict__", None), dict) else {}
        slots = (name for base in kind.__mro__ if own for name in vars(base).get("__slots__", ()))
        values |= {name: getattr(holder, name) for name in slots if not name.startswith("__") and hasattr(holder, name)}
        covered: Container[str] = ()
        if is_module:
            # Hooks make these.
            covered = {name.removesuffix("_orig").removesuffix("_g") for name in parameter_table(holder)}
            values = {k: v for k, v in values.items() if k not in _OF_ANY_MODULE and (own or not k.startswith("_"))}
        elif _has_state(holder) and not isinstance(holder, self._plain):
            state = self.state_of(holder)
            covered = {str(key).lstrip("_") for key in state} if isinstance(state, Mapping) else ()
        plain = own or is_module or isinstance(holder, (types.SimpleNamespace, argparse.Namespace, self._plain))
        mine: Container[str] = values
        if any(str(name).startswith("_") for name in values) and not all(map(self._keeps_nothing, kind.__mro__)):
            mine = self._private_names(kind)
        for name, value in values.items():
            private = str(name).startswith("_") and name not in mine and not _has_state(value)
            if isinstance(name, str) and not private and name.lstrip("_") not in covered:
                yield f"{path}.{name}", value, functools.partial(_set_attribute, holder, name), plain
        for table in (child_table(holder), parameter_table(holder), buffer_table(holder)) if is_module else ():
            for name, value in table.items():
                yield f"{path}.{name}", value, functools.partial(table.__setitem__, name), True
                if isinstance(value, nn.Parameter) and storage_of(value) not in self._held:
                    yield from self._parts(f"{path}.{name}", value)
        if own and self._code:
            yield kind.__qualname__, kind, None, True

    def _keeps_nothing(self, base: type) -> bool:
        """Whether all private attributes that come of this class are the user's."""
        return self.is_own(base.__module__) or (
            base.__qualname__ in ("object", "Generic", "ABC", "Dataset")
            and ("__init__" not in vars(base) or base is object)
        )

    def _private_names(self, kind: type) -> set[str]:
        """Those that the user's own methods mention. Others belong to a library's base class."""
        if kind not in self._names:
            methods = (found for base in kind.__mro__ if self.is_own(base.__module__) for found in vars(base).values())
            self._names[kind] = names_used_by(*(function for method in methods for function in _functions_of(method)))
        return self._names[kind]


def setter(holder: Any, path: str, parent: str) -> Put | None:
    """How to put a value at a path that its parent does not have yet."""
    name = path.removeprefix(f"{parent}.")
    if not name.isidentifier() or not hasattr(holder, "__dict__") or isinstance(holder, types.FunctionType):
        return None
    return functools.partial(setattr if isinstance(holder, type) else _set_attribute, holder, name)


def is_removed(path: str, parent: str, holder: Any) -> bool:
    """Of a path that a walk no longer finds: whether it was taken from its holder, and is not just found elsewhere."""
    if path.startswith("hook ") or isinstance(holder, dict | list | deque):
        return True
    name = path.removeprefix(f"{parent}.")
    return name.isidentifier() and not (isinstance(holder, types.FunctionType) or hasattr(holder, name))


def _functions_of(member: Any) -> list[Any]:
    if isinstance(member, property):
        return [member.fget, member.fset]
    if isinstance(member, functools.cached_property):
        return [member.func]
    return [inspect.unwrap(member)] if isinstance(member, types.FunctionType | staticmethod | classmethod) else []  # type: ignore[arg-type]


def _of_metric(path: str, holder: Any) -> Iterator[tuple[str, Any, Put | None, bool]]:
    """What a torchmetrics object has gathered, which its `state_dict` leaves out. Any network in it stays as it is."""
    if not isinstance(holder, nn.Module):
        return
    for name in gathered_names(holder) if is_metric(holder) else ():
        if name in vars(holder):
            yield f"{path}.{name}", vars(holder)[name], functools.partial(_set_attribute, holder, name), True
    for name, inner in child_table(holder).items():
        if is_metric(inner) or isinstance(inner, nn.ModuleList | nn.ModuleDict):
            yield f"{path}.{name}", inner, None, True


def _set_attribute(holder: Any, name: str, value: Any) -> None:
    object.__setattr__(holder, name, value)  # Past a frozen dataclass, and whatever else guards it.


def _entries(path: str, holder: Any) -> Iterator[tuple[str, Any, Put | None, bool]]:
    pairs = holder.items() if isinstance(holder, dict) else enumerate(holder)
    for position, (key, value) in enumerate(list(itertools.islice(pairs, MOST_ENTRIES))):
        put = None if isinstance(holder, tuple) else functools.partial(holder.__setitem__, key)
        yield f"{path}[{repr(key) if _is_lasting_key(key) else f'#{position}'}]", value, put, False
    if len(holder) > MOST_ENTRIES:
        yield f"the rest of {path}", Rest(holder, MOST_ENTRIES), None, False


def _are_lasting_keys(keys: list[Any]) -> bool:
    kinds = set(map(type, keys))
    return kinds <= {str} or (kinds == {int} and max(keys) <= 2**40) or all(map(_is_lasting_key, keys))


def _is_lasting_key(key: Any) -> bool:
    """Whether another process would have the same key. A parameter, or its `id`, is known only by its position."""
    if isinstance(key, tuple):
        return all(map(_is_lasting_key, key))
    return isinstance(key, ATOMS) and not (type(key) is int and 2**40 < key < 2**48)


def holds_arrays(value: Any) -> bool:
    inner = value.values() if isinstance(value, dict) else value if type(value) in CONTAINERS else [value]
    return any(isinstance(entry, torch.Tensor | np.ndarray) for entry in itertools.islice(inner, 8))


def _has_state(value: object) -> bool:
    """By its class first: asking an object for an attribute can run any code."""
    return (hasattr(type(value), "state_dict") or isinstance(value, GENERATORS)) and is_stateful(value)


def _is_global_generator(value: object) -> bool:
    bound: list[Any] = [random.random, np.random.random]
    return value is torch.default_generator or any(value is method.__self__ for method in bound)
