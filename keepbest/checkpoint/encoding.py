"""State as strict JSON, with tags for what JSON lacks. Nothing is ever pickled."""

import base64
import functools
import inspect
import logging
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from keepbest.checkpoint.layout import DTYPE_NAMES
from keepbest.checkpoint.stateful import get_state, is_stateful
from keepbest.distributed.shards import is_sharded
from keepbest.errors import DamagedCheckpointError, InputError
from keepbest.internals.torch import inner_tensors, sparse_parts
from keepbest.system import secrets

log = logging.getLogger(__name__)

TAG = "$"
_MAX_DEPTH = 40
_SHORTEST_SECRET = 12
_COLLECTIONS: dict[str, type] = {"size": torch.Size, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, type] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set, str)}


class Encoder:
    """Encodes one item, and collects its tensors. Tensors that share memory are collected once."""

    def __init__(self, item: str, others: Mapping[str, Any] | None = None, *, functions: bool = False) -> None:
        """Given the checkpoint's `others`, the state may hold stateful objects, which a restore fills where they are.

        With `functions`, the state may hold those too. They are code, so nothing of them is saved.
        """
        self.tensors: dict[str, torch.Tensor] = {}
        self.inner_objects: list[str] = []  # Their places.
        self._others, self._functions = others, functions
        self._within: list[Any] = []
        self._item = item
        self._keys: dict[Hashable, str] = {}

    def encode(self, value: Any, path: tuple[object, ...] = ()) -> Any:
        device = {"device": value.device.type} if isinstance(value, torch.Tensor) and not value.is_cpu else {}
        if isinstance(value, torch.Tensor) and value.layout == torch.sparse_coo:
            # As it stands: summing its repeated entries would change the bits of what follows.
            parts = dict(zip(("indices", "values"), sparse_parts(value), strict=True))
            facts = {TAG: "sparse", "shape": [*value.shape], "coalesced": value.is_coalesced(), **device}
            return facts | {name: self._collect(part, (*path, name)) for name, part in parts.items()}
        if isinstance(value, torch.Tensor):
            return {TAG: "tensor", "key": self._collect(value, path), **device}
        if isinstance(value, np.ndarray | np.generic):
            return self._numpy(value, path)
        if type(value) is str and len(value) >= _SHORTEST_SECRET:
            return secrets.without(self._secrets, value)
        if value is None or type(value) in (bool, int, str):
            return value
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else {TAG: "float", "value": repr(value)}
        if len(path) + len(self._within) > _MAX_DEPTH:
            raise self._refusal(path[:3], f"is nested over {_MAX_DEPTH} levels deep, or contains itself")
        if isinstance(value, Mapping):
            return self._mapping(value, path)
        if self._others is not None and (is_stateful(value) or (self._functions and inspect.isroutine(value))):
            return self._object(value, path, self._others)
        if isinstance(value, list | tuple | set | frozenset | deque):
            return self._collection(value, path)
        return self._leaf(value, path)

    @functools.cached_property
    def _secrets(self) -> dict[str, str]:
        """Only those that a variable can bring back, and that are too long to be in a state by chance."""
        known = secrets.known().items()
        return {value: mark for value, mark in known if len(value) >= _SHORTEST_SECRET and mark != secrets.UNNAMED}

    def _object(self, value: Any, path: tuple[object, ...], others: Mapping[str, Any]) -> Any:
        if not self._within:
            self.inner_objects.append("".join(f"/{part}" for part in path))
        if not is_stateful(value) or any(value is other for other in (*others.values(), *self._within)):
            return {TAG: "object", "state": None}
        self._within.append(value)
        state = self.encode(get_state(value), path)
        self._within.pop()
        return {TAG: "object", "state": state}

    def _mapping(self, value: Mapping[Any, Any], path: tuple[object, ...]) -> Any:
        tag: dict[str, Any] = {TAG: next((name for name, kind in _MAPPINGS.items() if isinstance(value, kind)), "dict")}
        if isinstance(value, defaultdict) and value.default_factory is not None:
            if value.default_factory not in _FACTORIES.values():
                raise self._refusal(path, "is a defaultdict with a custom factory")
            tag = {TAG: "defaultdict", "factory": value.default_factory.__name__}
        if tag[TAG] == "dict" and TAG not in value and all(type(key) is str for key in value):
            return {key: self.encode(inner, (*path, key)) for key, inner in value.items()}
        return tag | {"items": [[self.encode(k, path), self.encode(v, (*path, k))] for k, v in value.items()]}

    def _collection(self, value: Any, path: tuple[object, ...]) -> Any:
        ordered = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        items = [self.encode(inner, (*path, index)) for index, inner in enumerate(ordered)]
        if isinstance(value, list):
            return items
        if isinstance(value, deque):
            return {TAG: "deque", "items": items, "maxlen": value.maxlen}
        return {TAG: next(name for name, kind in _COLLECTIONS.items() if isinstance(value, kind)), "items": items}

    def _numpy(self, value: Any, path: tuple[object, ...]) -> Any:
        if value.dtype.hasobject or value.dtype.names:
            raise self._refusal(path, "is a NumPy array of objects or records")
        tag = {
            TAG: "numpy",
            "dtype": value.dtype.str,
            "shape": None if isinstance(value, np.generic) else [*value.shape],
        }
        data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        if data.nbytes <= 256:
            return tag | {"bytes": base64.b64encode(data.tobytes()).decode()}
        return tag | {"key": self._collect(torch.from_numpy(data if data.flags.writeable else data.copy()), path)}

    def _leaf(self, value: Any, path: tuple[object, ...]) -> Any:
        match value:
            case bytes() | bytearray():
                return {TAG: "bytes", "value": base64.b64encode(value).decode()}
            case complex():
                return {TAG: "complex", "value": repr(value)}
            case range():
                return {TAG: "range", "value": [value.start, value.stop, value.step]}
            case torch.dtype():
                return {TAG: "dtype", "value": str(value).removeprefix("torch.")}
            case torch.device():
                return {TAG: "device", "value": str(value)}
            case PurePath():
                return {TAG: "path", "value": str(value)}
            case str():  # An enum that is also a string equals its value.
                return str.__str__(value)
            case int():
                return int(value)
        raise self._refusal(path, f"is a {type(value).__qualname__}, which only pickle could store")

    def _collect(self, tensor: torch.Tensor, path: tuple[object, ...]) -> str:
        if tensor.dtype not in DTYPE_NAMES or tensor.layout != torch.strided:
            raise self._refusal(path, f"is a {tensor.layout} tensor of {tensor.dtype}, which safetensors cannot hold")
        if inner_tensors(tensor) and not is_sharded(tensor):
            raise self._refusal(
                path,
                f"is a {type(tensor).__name__}, which has no plain elements to store. Train with plain tensors or with "
                "bitsandbytes' layers and optimizers, and convert the model afterwards",
            )
        if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            raise self._refusal(path, "has no values yet")
        try:
            identity = memory_of(tensor)
        except RuntimeError:
            raise self._refusal(
                path,
                "can no longer be read, as happens to a CUDA graph's output when the graph runs again. Keep a clone",
            ) from None
        if identity not in self._keys:
            key = "/".join(map(str, path)) or "value"
            while key in self.tensors:
                key += "'"
            self._keys[identity], self.tensors[key] = key, tensor
        return self._keys[identity]

    def _refusal(self, path: tuple[object, ...], why: str) -> InputError:
        where = self._item + "".join(f"[{part!r}]" for part in path)
        return InputError(
            f"Cannot save {where}: it {why}. State may hold dense and COO tensors, NumPy arrays, numbers, text, bytes, "
            "and lists, tuples, sets and dicts of these."
        )


def memory_of(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are the same view of the same memory, as tied weights are."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not tensor.numel():
        return id(tensor)
    return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride()


def tensor_key(node: Any) -> str | None:
    """The key of the tensor that an encoded value stands for, if it is one."""
    return node["key"] if isinstance(node, dict) and node.get(TAG) == "tensor" else None


def devices_in(node: Any) -> dict[str, str]:
    """The kind of device that each tensor of an encoded value was on, by the tensor's key. The CPU is left out."""
    if isinstance(node, dict) and node.get(TAG) in ("tensor", "sparse"):
        return {
            node[name]: node["device"] for name in ("key", "indices", "values") if name in node and "device" in node
        }
    inner = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return {key: device for entry in inner for key, device in devices_in(entry).items()}


def decode(node: Any, tensors: Mapping[str, torch.Tensor], inner: Callable[[Any], Any] = lambda state: state) -> Any:
    """`inner` is applied to the state of each object that the item held."""
    if isinstance(node, list):
        return [decode(entry, tensors, inner) for entry in node]
    if not isinstance(node, dict):
        return _with_secrets(node) if secrets.has_mark(node) else node
    if TAG not in node:
        return {key: decode(entry, tensors, inner) for key, entry in node.items()}
    tag = node[TAG]
    if tag == "object":
        return inner(decode(node["state"], tensors, inner))
    if tag == "tensor":
        return tensors[node["key"]]
    if tag == "sparse":
        parts = (tensors[node["indices"]], tensors[node["values"]], node["shape"])
        return torch.sparse_coo_tensor(*parts, is_coalesced=node["coalesced"], check_invariants=True)
    if tag == "numpy":
        data = tensors[node["key"]].numpy() if "key" in node else bytearray(base64.b64decode(node["bytes"]))
        array = np.frombuffer(data, np.dtype(node["dtype"]))
        return array[0] if node["shape"] is None else array.reshape(node["shape"])
    if tag in _LEAVES:
        return _LEAVES[tag](node["value"])
    items = decode(node.get("items"), tensors, inner)
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](items)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(items))
    if tag == "defaultdict":
        return defaultdict(_FACTORIES[node["factory"]], items)
    if tag == "deque":
        return deque(items, node["maxlen"])
    raise DamagedCheckpointError(f"A checkpoint holds the unknown tag {tag!r:.60}.")


def _with_secrets(text: str) -> Any:
    """The rest of a checkpoint must open for someone who lacks them."""
    try:
        return secrets.reveal(text, "A checkpoint's state", derived=True)
    except InputError as error:
        log.warning("%s", error)
        return text


_LEAVES: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "complex": complex,
    "bytes": base64.b64decode,
    "range": lambda bounds: range(*bounds),
    "dtype": lambda name: vars(torch)[name],
    "device": torch.device,
    "path": Path,
}
