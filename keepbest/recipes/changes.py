"""Noticing that a value has changed, and copying one so that the change can be undone."""

import copy
import itertools
import marshal
import math
import types
from collections.abc import Collection, Hashable, Iterable, Mapping, Reversible
from typing import Any

import numpy as np
import torch
import xxhash

from keepbest.checkpoint.layout import as_bytes, flattened
from keepbest.checkpoint.merging import identities
from keepbest.checkpoint.stateful import GENERATORS, is_stateful
from keepbest.distributed.shards import local_part
from keepbest.internals.torch import writes_to
from keepbest.recipes.reach import (
    ATOMS,
    CONTAINERS,
    MOST_ENTRIES,
    PLAIN,
    VALUES,
    Rest,
    Search,
    Spot,
    are_plain,
    is_table,
)

_HASHED_ELEMENTS = 2**20  # Of a larger array, about a sixteenth as many, evenly spread.
_HASHED_ENTRIES = 2**17  # Of containers, at each level of nesting.
_WHOLE_ENTRIES, _CROWDED_ENTRIES = 2**23, 2**9
_NUMBERS = PLAIN - {str, bytes}
_ROUTINES = (types.FunctionType, types.MethodType, types.BuiltinFunctionType, type)
_OPAQUE = (*ATOMS, *VALUES, *_ROUTINES, types.ModuleType, torch.Tensor, np.ndarray)
_MAX_DEPTH = 16


def signature_of(spot: Spot, *, whole: bool = False) -> Hashable:
    """An object is known by its class, since its content has spots of its own. It is taken once for each walk."""
    if spot.signed is None:
        value, entries = spot.value, _CROWDED_ENTRIES if spot.crowded else None
        if spot.kind != "object" or isinstance(value, (*VALUES, *_ROUTINES)) or is_table(value):
            spot.signed = (signature(value, whole=whole, entries=entries),)
        elif isinstance(value, Rest):
            spot.signed = (signature(value.holder, entries=entries, objects=True, skip=value.start),)
        else:
            spot.signed = (type(value).__qualname__,)
    return spot.signed


def signature(
    value: Any, *, whole: bool = False, entries: int | None = None, objects: bool = False, skip: int = 0
) -> Hashable:
    """Differs after a change. Large arrays and long containers are sampled, unless they are wanted `whole`.

    With `objects`, the attributes of those that the value holds count too. `skip` passes over its first entries.
    """
    if isinstance(value, ATOMS):
        return _of_one(value, whole)
    most = entries or (_WHOLE_ENTRIES if whole else _HASHED_ENTRIES)
    parts: list[Hashable] = [len(value)] if skip else []
    level = _spread(values_of(value), most)[skip // (len(value) // most + 1) :] if skip else [value]
    # A level at a time, and a type at a time, so that the loops over millions of entries are Python's built-in ones.
    for depth in range(_MAX_DEPTH):
        kinds, following = dict.fromkeys(map(type, level)), list[Any]()
        if kinds.keys() <= PLAIN:
            return hash((*parts, _of_plain(level, kinds.keys() <= _NUMBERS)))
        if len(kinds) > 1:
            parts.append(hash(tuple(map(type, level))))
        for kind in kinds:
            some: list[Any] = level if len(kinds) == 1 else [entry for entry in level if type(entry) is kind]
            if kind in PLAIN:
                parts.append(_of_plain(some, kind in _NUMBERS))
            elif issubclass(kind, (*CONTAINERS, Mapping)):
                parts.append(hash(lengths := tuple(map(len, some))))
                some = some[:: sum(lengths) // most + 1]
                if issubclass(kind, Mapping):
                    following += _joined(some, most, max(lengths))
                following += _joined(map(kind.values, some) if issubclass(kind, Mapping) else some, most, max(lengths))
            elif (issubclass(kind, GENERATORS) or hasattr(kind, "state_dict")) and is_stateful(some[0]):
                following += map(Search.state_of, _spread(some, MOST_ENTRIES)) if depth < 8 and not objects else ()
            elif objects and depth < 3 and not issubclass(kind, _OPAQUE) and not is_table(some[0]):
                following += _attributes(_spread(some, most // 4))
            else:
                few = issubclass(kind, torch.Tensor | np.ndarray) and not whole
                parts += [_of_one(one, whole) for one in _spread(some, most // 128 + 1 if few else most // 16 + 1)]
        level = following
    return hash(tuple(parts))


def size_of(value: Any, looks: int = 1000) -> int:
    """Roughly, in bytes. A long container is judged by its start."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return (
            0
            if isinstance(value, torch.Tensor) and torch.nn.parameter.is_lazy(value)
            else math.prod(value.shape) * int(value.itemsize)
        )
    if isinstance(value, (*CONTAINERS, Mapping)):
        first = list(itertools.islice(values_of(value), min(100, max(looks, 8))))
        return sum(size_of(entry, looks // len(first)) for entry in first) * len(value) // max(len(first), 1)
    return len(value) if isinstance(value, str | bytes) else 8


def is_bulky(value: Any) -> bool:
    """Whether it holds too many Python objects to visit each."""
    level, count = [value], 0
    while inner := [values_of(entry) for entry in level if isinstance(entry, CONTAINERS)]:
        if (count := count + sum(map(len, inner))) > 20 * MOST_ENTRIES:
            return True
        level = [entry for some in inner if not are_plain(some) for entry in some]
    return False


def anchors_of(value: Any) -> dict[str, int]:
    """`identities`, but of bulky data only its own."""
    if isinstance(value, CONTAINERS) and (is_bulky(value) or are_plain(values_of(value))):
        return {} if isinstance(value, tuple) else {"": id(value)}
    return identities(value)


def copied(value: Any) -> Any:
    """Of data. Any object in it is kept as it is."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray | np.void):
        return value.copy()
    if not isinstance(value, CONTAINERS):
        return value
    if isinstance(value, set | frozenset) or are_plain(values_of(value)):
        return copy.copy(value)
    if isinstance(value, tuple):
        return tuple(map(copied, value))
    result: Any = copy.copy(value)
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        if type(inner) not in PLAIN:
            result[key] = copied(inner)
    return result


def values_of(container: Any) -> Any:
    return container.values() if isinstance(container, Mapping) else container


def _spread(entries: Collection[Any], most: int) -> list[Any]:
    """All, or about `most`: evenly spread where entries can be skipped, and else from both ends."""
    if len(entries) <= most:
        return entries if type(entries) is list else list(entries)
    if isinstance(entries, list | tuple):
        return list(entries[:: len(entries) // most + 1])
    ends = [entries, reversed(entries)] if isinstance(entries, Reversible) else [entries]
    return [entry for end in ends for entry in itertools.islice(end, most // len(ends))]


def _joined(containers: Iterable[Any], most: int, longest: int) -> list[Any]:
    short = containers if longest <= most else [_spread(container, most) for container in containers]
    return list(itertools.islice(itertools.chain.from_iterable(short), 2 * most))


def _attributes(objects: list[Any]) -> list[Any]:
    if hasattr(objects[0], "__dict__"):
        return [tuple(vars(one).values()) for one in objects]
    slots = [name for base in type(objects[0]).__mro__ for name in vars(base).get("__slots__", ())]
    return [tuple(getattr(one, name, None) for name in slots) or id(one) for one in objects]


def _of_plain(entries: list[Any], numbers: bool) -> int:
    """Text remembers its hash. Numbers' hashes will not do: -1 has that of -2, and each NaN has another."""
    return xxhash.xxh3_64_intdigest(marshal.dumps(entries, 2)) if numbers else hash(tuple(entries))


def _of_one(value: Any, whole: bool) -> Hashable:
    if isinstance(value, np.generic):
        return value.dtype.str, value.tobytes()
    if isinstance(value, (*ATOMS, *VALUES)):
        return repr(value) if isinstance(value, int | float) else value if value == value else "nan"
    if isinstance(value, torch.Tensor):
        return _of_tensor(value, whole)
    if isinstance(value, np.ndarray):
        return _of_array(value, whole)
    if isinstance(value, types.FunctionType | types.MethodType):  # One that is made anew at each step is the same.
        return id(getattr(value, "__code__", None))
    if isinstance(value, types.BuiltinFunctionType):
        return value.__module__, value.__qualname__
    return _of_table(value, whole) if is_table(value) else id(value)


def _of_table(table: Any, whole: bool) -> Hashable:
    frame = table.to_frame() if table.ndim == 1 else table
    numeric = np.array([isinstance(kind, np.dtype) and kind.kind in "biufmM" for kind in frame.dtypes], bool)
    parts: list[Hashable] = [frame.shape, hash(tuple(map(str, frame.columns)))]
    for kind in dict.fromkeys(frame.dtypes[numeric]):
        columns = frame.iloc[:: 1 if whole else frame.size // _HASHED_ELEMENTS + 1, (frame.dtypes == kind).to_numpy()]
        parts.append(xxhash.xxh3_64_intdigest(columns.to_numpy().tobytes("A")))
    if not numeric.all():
        others = frame.iloc[:: len(frame) * int((~numeric).sum()) // (_HASHED_ENTRIES * (8 if whole else 1)) + 1]
        cells = others.iloc[:, ~numeric].to_numpy(object, na_value=None).ravel().tolist()
        parts.append(signature(cells, whole=True))
    return tuple(parts)


def _of_tensor(array: torch.Tensor, whole: bool) -> Hashable:
    if array.is_meta or array.is_quantized or array.layout != torch.strided or torch.nn.parameter.is_lazy(array):
        return id(array)
    writes = 0 if array.is_inference() else writes_to(array)
    array = local_part(array)[0]
    if array.numel() <= _HASHED_ELEMENTS:
        return array.shape, array.dtype, _content(array)
    if not array.is_contiguous():
        return array.data_ptr(), writes
    if whole:
        return array.shape, array.dtype, *map(_content, array.view(-1).split(_HASHED_ELEMENTS))
    return array.shape, array.dtype, _content(array.view(-1)[:: array.numel() * 16 // _HASHED_ELEMENTS | 1]), writes


def _content(tensor: torch.Tensor) -> int:
    """Of a copy: a tensor whose memory NumPy has seen can never again be resized, as an observer's must be."""
    return xxhash.xxh3_64_intdigest(as_bytes(flattened(tensor.to("cpu", copy=True)))) if tensor.numel() else 0


def _of_array(array: np.ndarray, whole: bool) -> Hashable:
    if not array.flags.writeable or isinstance(array, np.memmap):
        return array.ctypes.data, array.shape
    if array.size <= _HASHED_ELEMENTS:
        return array.shape, xxhash.xxh3_64_intdigest(array.tobytes())
    if whole:
        rows = _HASHED_ELEMENTS * len(array) // array.size + 1
        return array.shape, *(
            xxhash.xxh3_64_intdigest(array[n : n + rows].tobytes()) for n in range(0, len(array), rows)
        )
    return array.shape, xxhash.xxh3_64_intdigest(array.flat[:: array.size * 16 // _HASHED_ELEMENTS | 1].tobytes())
