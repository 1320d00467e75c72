"""A snapshot: every object that a recipe can reach, with its attributes and a hash of its content.

Two snapshots of one process are compared object by object, so no second name for an object and no exchange of two
objects can hide a change. A path such as `self.pool.rows[3]` names an object for people and for other processes.
"""

import functools
import re
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from keepbest.checkpoint.digest import (
    ARRAYS,
    ATOMS,
    MUTABLE,
    PLAIN,
    address_of,
    digest,
    inner_containers,
    is_container,
    is_sealed,
    is_table,
    outline,
)
from keepbest.checkpoint.items import State
from keepbest.checkpoint.merging import entries_of
from keepbest.checkpoint.stateful import has_state
from keepbest.distributed.wrappers import unwrap
from keepbest.state.attributes import HOOK, MISSING, WRAPPED, Reader, Variables, is_global_generator, is_metric
from keepbest.state.authors import OwnCode
from keepbest.state.datasets import is_read_as_stream

Change = tuple[int, str | None]  # An object's id, and the name of its attribute. None stands for its content.
Role = Literal["container", "array", "table", "stateful", "object"]

_CODE = (type, types.ModuleType)


@dataclass(slots=True, eq=False)
class Node:
    """One object. An attribute's value is a node too, unless it is an atom such as a number."""

    value: Any
    parent: "Node | None"
    name: str | None  # The parent's attribute, or the whole path where there is no parent. None inside a container.
    role: Role = "object"
    id: int = 0
    kind: Any = None
    attributes: dict[str, Any] = field(default_factory=dict)
    digest: str | None = None
    portable_digest: str | None = None  # Where it was asked for, and may be another than `digest`.
    size: int = 0  # In bytes.
    address: int = 0  # Where an array's memory begins.
    children: list["Node"] = field(default_factory=list)  # The arrays and objects in a container, at any depth.
    by_value: bool = False  # Only the content counts, as with a tuple, and not which object has it.
    in_module: bool = False
    in_metric: bool = False
    declarer: "Node | None" = None  # The object with a `state_dict` of its own that this one is, or lies in.
    alive: Callable[[], Any] | None = None

    def is_same_object(self, other: "Node") -> bool:
        """Python gives a dead object's id to another. Only a container may pass for its heir, which does no harm."""
        if self.by_value or other.by_value:
            return self.kind == other.kind and self.has_same_content(other)
        is_dead = (self.alive and self.alive() is None) or (other.alive and other.alive() is None)
        return self.id == other.id and self.kind == other.kind and not is_dead

    def differences_from(self, was: "Node") -> list[str | None]:
        """The attributes that differ, after None if the content does."""
        is_changed = self.digest is not None and not (self.has_same_content(was) and self.address == was.address)
        found: list[str | None] = [None] if is_changed else []
        for name in was.attributes | self.attributes if self.attributes or was.attributes else ():
            if not is_same(was.attributes.get(name, MISSING), self.attributes.get(name, MISSING)):
                found.append(name)
        return found

    def has_same_content(self, other: "Node") -> bool:
        alike = self.digest == other.digest and len(self.children) == len(other.children)
        return alike and all(map(Node.is_same_object, self.children, other.children))


def value_of(attribute: Any) -> Any:
    return attribute.value if isinstance(attribute, Node) else attribute


def is_same(first: Any, second: Any) -> bool:
    """Whether an attribute has the same value in two snapshots."""
    if isinstance(first, Node) and isinstance(second, Node):
        return first.is_same_object(second)
    if first is second or type(first) is not type(second):
        return first is second
    return bool(first == second) if isinstance(first, str | bytes | int) else digest(first) == digest(second)


@dataclass(frozen=True)
class Scope:
    """What a snapshot takes in."""

    own: OwnCode
    skips: Callable[[Any], bool] = lambda value: False  # Such an object is known only as the object that it is.
    hashes: Callable[[Any], bool] = lambda value: True  # Other objects' content is left to whoever saves them.
    opens: Callable[[Any], bool] = lambda value: False  # All of such an object's attributes count, whoever wrote it.
    caches: Container[Change] = ()  # These attributes and contents are passed over.
    code: bool = True  # Whether closures, class attributes and the globals of the user's modules count.
    only: Callable[[Any], Container[str] | None] = lambda holder: None  # The attributes that count, if not all.


def scope_of(recipe: Any, skips: Callable[[Any], bool] = lambda value: False, **options: Any) -> Scope:
    """All that a recipe can reach, but for its `run`, its streams and its data sets' caches."""
    run = vars(recipe).get("run")
    return Scope(
        OwnCode(type(recipe)),
        lambda value: value is run or is_read_as_stream(value) or skips(value),
        caches=getattr(run, "_caches", {}),
        **options,
    )


class Snapshot:
    def __init__(self, roots: Mapping[str, Any], scope: Scope) -> None:
        """Each root is walked to its end before the next, and the globals before any `Variables`."""
        self.nodes: dict[int, Node] = {}  # By id, with a holder before what it holds.
        self._scope, self._reader = scope, Reader(scope.own)
        self._waiting, self._code = deque[Node](), deque[Node]()
        self._named: dict[str, Node] = {}
        self._parts: dict[int, tuple[Any, dict[str, Any]]] = {}
        for name, root in roots.items():
            if isinstance(root, Variables):
                self._walk(self._code)
            if isinstance(node := self._add(root, None, name), Node):
                self._named[name] = node
            self._walk(self._waiting)
        self._walk(self._code)

    def node_for(self, other: Node) -> Node | None:
        """This snapshot's node for an object of another snapshot."""
        node = self.nodes.get(other.id)
        return node if node is not None and node.is_same_object(other) else None

    def changes_since(self, earlier: "Snapshot") -> list[Change]:
        """What differs in the objects that both snapshots have. A new object shows as a change in its holder."""
        pairs = ((node, was) for node in self.nodes.values() if (was := earlier.node_for(node)))
        return [(node.id, name) for node, was in pairs for name in node.differences_from(was)]

    def release(self, *, with_paths: bool = False) -> "Snapshot":
        """Lets go of the objects, since the recipe may want their memory back. Comparing still works.

        `paths` can be asked for afterwards only if it was before, or `with_paths`.
        """
        if with_paths:
            _ = self.paths
        for node in self.nodes.values():
            if node.role == "container" and type(node.value) in (*MUTABLE, tuple):
                node.value = None
            elif type(node.value).__weakrefoffset__:
                node.alive, node.value = weakref.ref(node.value), None
            for inner in node.attributes.values():
                if isinstance(inner, Node) and inner.by_value:
                    inner.value = None
        self._parts = {}
        return self

    @functools.cached_property
    def paths(self) -> dict[int, str]:
        """Each object's first path, by id. Ask before `release`. A member of a set has no path."""
        paths: dict[int, str] = {}
        inside: dict[int, dict[int, str]] = {}
        for node in self.nodes.values():
            if (parent := node.parent) is None:
                paths[node.id] = str(node.name)
            elif parent.id in paths and node.name is not None:
                paths[node.id] = join(paths[parent.id], node.name)
            elif parent.id in paths:
                if parent.id not in inside:
                    places = list(subscripts({child.id for child in parent.children}, parent.value))
                    inside[parent.id] = dict(reversed(places))
                if node.id in inside[parent.id]:
                    paths[node.id] = paths[parent.id] + inside[parent.id][node.id]
        return paths

    def path_of(self, change: Change) -> str:
        """The path that a message shows. A member of a set is shown by the set's path."""
        node = self.nodes[change[0]]
        while node.id not in self.paths and node.parent is not None:
            change, node = (node.parent.id, None), node.parent
        return self.paths[node.id] if change[1] is None else join(self.paths[node.id], change[1])

    def find(self, path: str) -> Any:
        """The value at any path that leads to it, or `MISSING`. Ask before anything is changed."""
        for end in _ends(path):
            if (start := self._start(path[:end])) is not MISSING:
                return self._follow(start, path[end:])
        return MISSING

    def _start(self, name: str) -> Any:
        if name in self._named:
            return self._named[name].value
        hook, _, holder = name.partition(" of ")
        if name.startswith(HOOK) and (found := self.find(holder)) is not MISSING:
            return self._reader.attributes(unwrap(found) if isinstance(found, nn.Module) else found).get(hook, MISSING)
        return MISSING

    def _follow(self, value: Any, rest: str) -> Any:
        if not rest:
            return value
        if id(value) not in self._parts:
            holder = unwrap(value) if isinstance(value, nn.Module) else value
            parts = {f".{name}": inner for name, inner in self._reader.attributes(holder).items()}
            entries = entries_of(holder) if isinstance(holder, dict | list | tuple | deque) else ()
            for position, (key, inner) in enumerate(entries):
                parts |= {f"[#{position}]": inner, f"[key #{position}]": key, _subscript(position, key, True): inner}
            self._parts[id(value)] = (value, parts)
        parts = self._parts[id(value)][1]
        return next(
            (self._follow(parts[rest[:end]], rest[end:]) for end in _ends(rest) if rest[:end] in parts), MISSING
        )

    def _walk(self, queue: deque[Node]) -> None:
        while self._waiting or queue:
            self._open((self._waiting or queue).popleft())

    def _add(self, value: Any, parent: Node | None, name: str | None) -> Any:
        kind = type(value)
        if kind in PLAIN or issubclass(kind, ATOMS):
            return value
        if (node := self.nodes.get(id(value))) is not None:
            return node
        self.nodes[id(value)] = node = Node(value, parent, name, id=id(value), kind=kind)
        if issubclass(kind, _CODE):
            if self._scope.code and self._scope.own.has(value):
                self._name_code(node)
                self._code.append(node)
            return node
        node.in_metric = is_metric(value) or (parent is not None and parent.in_metric)
        node.in_module = not node.in_metric and (
            issubclass(kind, nn.Module | nn.Parameter) or (parent is not None and parent.in_module)
        )
        node.declarer = parent and parent.declarer
        if not (self._scope.skips(value) or is_global_generator(value)):
            self._waiting.append(node)
        return node

    def _name_code(self, node: Node) -> None:
        """A class or a module is known by its own name, however it was reached."""
        code = node.value
        if isinstance(code, type):
            names = [code.__qualname__, f"{code.__module__}:{code.__qualname__}"]
        else:
            file = Path(vars(code).get("__file__") or "script")
            names = [file.parent.name if file.stem == "__init__" else file.stem, f"{code.__name__}:"]
        free = next((name for name in names if name not in self._named), None)
        if free is not None or node.parent is None:
            node.parent, node.name = None, free or names[-1]
            self._named.setdefault(node.name, node)

    def _open(self, node: Node) -> None:
        value, kind, scope = node.value, node.kind, self._scope
        is_own, is_opened = self._reader.is_own(kind), kind is not torch.Tensor and scope.opens(value)
        if is_container(kind) or issubclass(kind, dict | list | set | deque):
            self._open_container(node)
            if is_container(kind):
                return
        elif issubclass(kind, ARRAYS) or is_table(kind) or is_sealed(kind):
            node.role = "array" if issubclass(kind, torch.Tensor | np.ndarray) else "table"
            if scope.hashes(value) and (node.id, None) not in scope.caches:
                node.digest = digest(value)
            if node.role == "array" and (address := address_of(value)):
                node.address, node.size = address, value.nbytes
            if not issubclass(kind, nn.Parameter):
                return
        elif has_state(value) and not (issubclass(kind, nn.Module) or is_opened):
            node.role, node.declarer = "stateful", node.declarer or node
            node.digest = digest(value) if scope.hashes(value) else None
            if issubclass(kind, State) or not (is_own or issubclass(kind, Optimizer)):
                return
        elif issubclass(kind, types.FunctionType | types.MethodType | functools.partial) and not scope.code:
            return
        self._open_attributes(node, private=is_opened)
        if not scope.code:
            return
        related: list[Any] = [kind] if is_own else []
        if kind is types.FunctionType:
            related = [sys.modules.get(value.__globals__.get("__name__"))]
        elif issubclass(kind, type):
            related = [*value.__bases__, sys.modules.get(value.__module__)]
        for code in related:
            if code is not None and scope.own.has(code):
                self._add(code, None, None)

    def _open_container(self, node: Node) -> None:
        value, node.role = node.value, "container"
        if (node.id, None) in self._scope.caches:
            return
        plain = value if is_container(node.kind) else [*value.items()] if isinstance(value, dict) else [*value]
        node.digest, node.size, objects = outline(plain)
        node.by_value = isinstance(value, tuple | frozenset)
        node.kind = (node.kind, getattr(value, "maxlen", None) if type(value) is deque else None)
        # A tuple cannot be filled again, so the containers in it stand for themselves, unless all of it is immutable.
        if node.by_value and any(type(inner) in MUTABLE for inner in inner_containers(value)):
            objects = [inner for inner in value if not issubclass(type(inner), ATOMS)]
            node.digest = digest([inner if issubclass(type(inner), ATOMS) else ... for inner in value])
        node.children = [self._add(inner, node, None) for inner in objects]

    def _open_attributes(self, node: Node, *, private: bool) -> None:
        only = self._scope.only(node.value)
        for name, value in self._reader.attributes(node.value, private=private).items():
            if (only is not None and name not in only) or (node.id, name) in self._scope.caches:
                continue
            if node.role == "stateful" and name == "param_groups" and isinstance(node.value, Optimizer):
                continue  # They are in its state, and hashing them here would read every weight.
            is_data = is_container(type(value)) or issubclass(type(value), ARRAYS)
            if node.role == "stateful" and is_data and id(value) not in self.nodes:
                # `load_state_dict` may put other objects here, so no path into them would hold in another process.
                node.attributes[name] = Node(value, node, name, digest=digest(value), by_value=True, kind=type(value))
            elif node.kind is Variables:
                node.attributes[name] = inner = self._add(value, None, name)
                if isinstance(inner, Node):
                    self._named[name] = inner
            else:
                node.attributes[name] = self._add(value, node, name)


def join(path: str, name: str) -> str:
    if name.startswith(HOOK):
        return f"{name} of {path}"
    return f"{path}.{name}" if path and name != WRAPPED else path or name


def subscripts(wanted: Container[int], container: Any, above: tuple[int, ...] = ()) -> Iterator[tuple[int, str]]:
    """The id of each wanted object in a container, and the text that leads there, such as `['rows'][3]`."""
    is_mapping = isinstance(container, Mapping)
    for position, (key, inner) in enumerate(entries_of(container)):
        if is_mapping and type(key) not in PLAIN and id(key) in wanted:
            yield id(key), f"[key #{position}]"
        if type(inner) in PLAIN:
            continue
        if id(inner) in wanted:
            yield id(inner), _subscript(position, key, not is_mapping)
        if is_container(type(inner)) and id(inner) not in above:
            for found, rest in subscripts(wanted, inner, (*above, id(inner))):
                yield found, _subscript(position, key, not is_mapping) + rest


def _subscript(position: int, key: Any, numbers_last: bool) -> str:
    """A key goes by its position unless another process would have the same key. A number may be an object's id."""
    parts: Iterable[Any] = key if type(key) is tuple else [key]
    lasts = all(issubclass(type(part), ATOMS) for part in parts) and (numbers_last or type(key) is not int)
    return f"[{key!r}]" if lasts else f"[#{position}]"


def _ends(path: str) -> list[int]:
    """Where a first part of this path may end, the longest first."""
    return [len(path), *reversed([found.start() for found in re.finditer(r"[.\[]", path) if found.start()])]
