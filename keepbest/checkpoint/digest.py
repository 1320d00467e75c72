"""Hashes of live values, by which a change is noticed. Every value is read whole.

Containers are hashed by feeding them to a pickler, which is the quickest way through a million of them. The pickler's
output goes straight into the hash, and is never stored or loaded.
"""

import array
import ctypes
import datetime
import decimal
import enum
import fractions
import functools
import gc
import mmap
import pickle
import sys
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from keepbest.checkpoint.layout import flattened
from keepbest.checkpoint.stateful import has_state, state_if_ready
from keepbest.distributed.shards import local_part
from keepbest.internals.torch import inner_tensors, sparse_parts

PLAIN = frozenset({type(None), bool, int, float, str, bytes})
MUTABLE = frozenset({dict, OrderedDict, defaultdict, Counter, list, deque, set})
ARRAYS = (torch.Tensor, np.ndarray, np.void)
ATOMS = (
    *PLAIN,
    *(complex, range, PurePath, enum.Enum, uuid.UUID, decimal.Decimal, fractions.Fraction),
    *(datetime.date, datetime.time, datetime.timedelta),
    *(np.number, np.bool_, np.datetime64, torch.dtype, torch.device),
)
_BLOCK = 2**20  # So many elements are copied or multiplied at a time, which bounds the memory that hashing takes.


class Outline(NamedTuple):
    """A container's hash, in which each array or object counts only by its place."""

    digest: str
    size: int  # The bytes that were hashed.
    objects: list[Any]


def is_container(kind: type) -> bool:
    return kind in MUTABLE or issubclass(kind, tuple | frozenset)


def is_table(kind: type) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and issubclass(kind, pandas.DataFrame | pandas.Series)


def is_sealed(kind: type) -> bool:
    """Whether this is a library's container whose entries no snapshot reaches, and whose text shows them all."""
    omegaconf = sys.modules.get("omegaconf")
    return kind in (bytearray, array.array) or (omegaconf is not None and issubclass(kind, omegaconf.Container))


def are_plain(entries: Iterable[Any]) -> bool:
    return PLAIN.issuperset(map(type, entries))


def outline(value: Any) -> Outline:
    return _Hasher(by_content=False).of(value)


def digest(value: Any, *, portable: bool = False) -> str:
    """Arrays, tables and stateful objects count by their content, and any other object by its class.

    An accelerator hashes its tensors itself, in another way. A `portable` hash brings them to the CPU instead.
    """
    if isinstance(value, ARRAYS):
        return array_digest(value, portable)
    return _Hasher(by_content=True, portable=portable).of(value).digest


def inner_containers(value: Any) -> list[Any]:
    """The containers in this one at any depth, each as often as it is held. The loops are Python's built-in ones."""
    found, opened, level = list[Any](), {id(value)}, [value]
    while kinds := set(filter(is_container, set(map(type, inner := gc.get_referents(*level))))):
        level = [entry for entry in inner if type(entry) in kinds]
        found += level
        if are_plain(gc.get_referents(*level)):
            break
        level = [entry for entry in level if id(entry) not in opened and not opened.add(id(entry))]  # type: ignore[func-returns-value]
    return found


def array_digest(array: Any, portable: bool = False) -> str:
    hasher = xxhash.xxh3_128(f"{array.dtype}".encode())
    if _is_ordinary(array):  # A recipe may hold its data as many small tensors, which makes each call count.
        hasher.update(repr(array.shape).encode())
        hasher.update(_memory_of(array))
        return hasher.hexdigest()
    try:
        for part in _parts_of_tensor(array, portable) if isinstance(array, torch.Tensor) else _parts_of_array(array):
            hasher.update(part)
    except RuntimeError:  # The output of a CUDA graph cannot be read once the graph has run again.
        return "unreadable"
    return hasher.hexdigest()


def address_of(array: torch.Tensor | np.ndarray, *, whole: bool = False) -> int:
    """Where an array begins, or with `whole` the memory that it is a view of. 0 for an array without plain memory."""
    if isinstance(array, np.ndarray):
        is_view = whole and isinstance(array.base, np.ndarray | torch.Tensor)
        return address_of(array.base, whole=True) if is_view else int(array.ctypes.data)  # type: ignore[arg-type]
    try:
        local = array if type(array) is torch.Tensor else local_part(array)[0]
        return local.untyped_storage().data_ptr() if whole else local.data_ptr()
    except (RuntimeError, ValueError):  # A sparse or lazy tensor, or a subclass that only wraps other tensors.
        return 0


def is_mapped(array: np.ndarray) -> bool:
    """Whether the array is a window on a file."""
    return is_mapped(array.base) if isinstance(array.base, np.ndarray) else isinstance(array.base, mmap.mmap)


class _Hasher:
    def __init__(self, *, by_content: bool, portable: bool = False) -> None:
        self._portable = portable
        self._by_content, self._hash, self._size = by_content, xxhash.xxh3_128(), 0
        self._objects: dict[int, tuple[int, Any]] = {}

    def of(self, value: Any) -> Outline:
        try:
            # A set of text has another order in each process.
            _Pickler(self, remembers=False).dump(sorted(value) if _is_set_of_text(value) else value)
        except (RecursionError, ValueError):  # The value contains itself.
            _Pickler(self, remembers=True).dump(value)
        return Outline(self._hash.hexdigest(), self._size, [found for _, found in self._objects.values()])

    def write(self, data: bytes) -> None:
        self._size += len(data)
        self._hash.update(data)

    def stand_in(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, ATOMS):
            return kind.__name__, value.tobytes() if isinstance(value, np.generic) else repr(value)
        if is_container(kind):
            return kind.__name__, list(value.items() if isinstance(value, dict) else value)
        is_new = id(value) not in self._objects
        number, _ = self._objects.setdefault(id(value), (len(self._objects), value))
        if not (self._by_content and is_new):
            return number
        if issubclass(kind, ARRAYS):
            return array_digest(value, self._portable)
        if is_sealed(kind):
            return value.tobytes() if kind is array.array else repr(value)
        if is_table(kind):
            columns = value.items() if value.ndim == 2 else [(value.name, value)]
            return value.index.to_numpy(), [(str(name), column.to_numpy()) for name, column in columns]
        return state_if_ready(value) if has_state(value) else kind.__qualname__


class _Pickler(pickle.Pickler):
    def __init__(self, hasher: _Hasher, *, remembers: bool) -> None:
        super().__init__(hasher, 5)
        self._hasher = hasher
        self.fast = not remembers  # With its memo, the output would depend on which equal values are one object.

    def reducer_override(self, value: Any) -> Any:
        """The pickler asks this about every value that is not of a built-in type."""
        return NotImplemented if value is _Pickler else (_Pickler, (self._hasher.stand_in(value),))


def _is_set_of_text(value: Any) -> bool:
    return type(value) in (set, frozenset) and {str}.issuperset(map(type, value))


def _parts_of_array(array: Any) -> Iterator[Any]:
    yield repr(array.shape).encode()
    if isinstance(array, np.void):
        yield array.tobytes()
    elif is_mapped(array) or _is_fixed(array):
        return  # A file is no state.
    elif array.dtype.hasobject:
        yield digest(array.tolist()).encode()
    elif array.flags.forc:
        yield array.ravel("K").view(np.uint8)
    else:
        rows = _BLOCK * len(array) // array.size + 1
        yield from (array[start : start + rows].tobytes() for start in range(0, len(array), rows))


def _is_fixed(array: Any) -> bool:
    """Whether neither this array nor any that it is a view of can be written to."""
    is_view = isinstance(array.base, np.ndarray)
    return not array.flags.writeable and (
        _is_fixed(array.base) if is_view else not isinstance(array.base, torch.Tensor)
    )


def _parts_of_tensor(tensor: torch.Tensor, portable: bool) -> Iterator[Any]:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return
    tensor = local_part(tensor)[0]
    if tensor.is_sparse or tensor.is_quantized or tensor.is_nested:
        inner = (
            sparse_parts(tensor) if tensor.is_sparse else tensor.unbind() if tensor.is_nested else [tensor.int_repr()]
        )
    else:
        inner = inner_tensors(tensor) if tensor.layout == torch.strided else [tensor.values()]
    if inner:
        yield from (array_digest(part, portable).encode() for part in inner)
        return
    yield repr(tensor.shape).encode()
    if not tensor.is_contiguous():  # In the order of its memory, a channels-last weight needs no copy.
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    blocks = [tensor] if tensor.is_contiguous() else tensor.split(_BLOCK * len(tensor) // tensor.numel() + 1)
    for block in blocks if tensor.numel() else ():
        if block.is_cpu and (block := block.contiguous()).data_ptr():
            yield _memory_of(block)
        elif not block.is_cpu and portable:
            for part in flattened(block).split(_BLOCK):
                yield _memory_of(part := part.cpu())
        elif not block.is_cpu:
            yield _sum_on_device(flattened(block).view(torch.uint8))


def _is_ordinary(array: Any) -> bool:
    is_dense = type(array) is torch.Tensor and array.is_cpu and array.layout == torch.strided
    return is_dense and not (array.is_nested or array.is_quantized) and array.is_contiguous() and bool(array.data_ptr())


def _memory_of(tensor: torch.Tensor) -> Any:
    """Not through NumPy, after which a tensor can never again be resized, as an observer's must be."""
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())


def _sum_on_device(data: torch.Tensor) -> bytes:
    """A weighted sum of the words modulo 2**64, so that only the sum leaves the device."""
    is_aligned = data.numel() % 4 == data.storage_offset() % 4 == 0
    words, weights = data.view(torch.int32) if is_aligned else data, _weights(data.device)
    sums = [(block * weights[: len(block)]).sum() for block in words.split(_BLOCK)]
    return repr(torch.stack(sums).tolist()).encode()


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    odd = np.random.PCG64(0).random_raw(_BLOCK) | np.uint64(1)
    return torch.from_numpy(odd.view(np.int64)).to(device)
