"""Noticing that a value has changed, and copying one so that the change can be undone."""

import copy
import itertools
import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from keepbest.checkpoint.layout import as_bytes, flattened
from keepbest.checkpoint.stateful import is_stateful
from keepbest.distributed.shards import local_part
from keepbest.recipes.reach import ATOMS, CONTAINERS, MOST_ENTRIES, Search, Spot

_HASHED_ELEMENTS = 2**20  # Of a larger array, about a sixteenth as many, evenly spread.
_HASHED_ENTRIES = 2**20


def signature_of(spot: Spot) -> Hashable:
    return type(spot.value).__qualname__ if spot.kind == "object" else signature(spot.value)


def signature(value: Any) -> Hashable:
    """Differs after a change. A value of over a million elements is sampled."""
    budget = MOST_ENTRIES * 20

    def of(value: Any, depth: int) -> Hashable:
        nonlocal budget
        budget -= 1
        if isinstance(value, ATOMS):
            return value if value == value else "nan"
        if isinstance(value, torch.Tensor | np.ndarray):
            return _of_array(value)
        if is_stateful(value) and depth < 8:
            return of(Search.state_of(value), depth + 1)
        if not isinstance(value, (*CONTAINERS, Mapping)) or depth > 16:
            return id(value)
        entries = value.items() if isinstance(value, Mapping) else value
        if len(value) > MOST_ENTRIES and isinstance(next(iter(_values(value))), ATOMS):
            try:
                return len(value), hash(tuple(itertools.islice(entries, _HASHED_ENTRIES)))
            except TypeError:
                pass
        first = itertools.islice(entries, MOST_ENTRIES)
        return len(value), hash(tuple(of(entry, depth + 1) for entry in first if budget > 0))

    return of(value, 0)


def size_of(value: Any) -> int:
    """Roughly, in bytes. A long container is judged by its start."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return (
            0
            if isinstance(value, torch.Tensor) and torch.nn.parameter.is_lazy(value)
            else math.prod(value.shape) * int(value.itemsize)
        )
    if isinstance(value, (*CONTAINERS, Mapping)):
        sizes = [size_of(entry) for entry in itertools.islice(_values(value), 100)]
        return sum(sizes) * len(value) // max(len(sizes), 1)
    return len(value) if isinstance(value, str | bytes) else 8


def copied(value: Any) -> Any:
    """Of data. Any object in it is kept as it is."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, tuple) and type(value) is not torch.Size:
        return tuple(map(copied, value))
    if not isinstance(value, CONTAINERS):
        return value
    result: Any = copy.copy(value)
    if not isinstance(value, set | frozenset | tuple):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            if not isinstance(inner, str | int | float):
                result[key] = copied(inner)
    return result


def _values(container: Any) -> Any:
    return container.values() if isinstance(container, Mapping) else container


def _of_array(array: Any) -> Hashable:
    if isinstance(array, torch.Tensor):
        if array.is_meta or array.is_quantized or array.layout != torch.strided or torch.nn.parameter.is_lazy(array):
            return id(array)
        writes = 0 if array.is_inference() else array._version
        array = local_part(array)[0]
        whole = array.numel() <= _HASHED_ELEMENTS
        if not whole and not array.is_contiguous():
            return array.data_ptr(), writes
        sample = array if whole else array.view(-1)[:: array.numel() * 16 // _HASHED_ELEMENTS | 1]
        # Of a copy: a tensor whose memory NumPy has seen can never again be resized, as an observer's must be.
        content = xxhash.xxh3_64_intdigest(as_bytes(flattened(sample.to("cpu", copy=True)))) if array.numel() else 0
        return array.shape, array.dtype, content, whole or writes
    if not array.flags.writeable or isinstance(array, np.memmap) or array.dtype.hasobject:
        return array.ctypes.data, array.shape
    stride = 1 if array.size <= _HASHED_ELEMENTS else array.size * 16 // _HASHED_ELEMENTS | 1
    return array.shape, xxhash.xxh3_64_intdigest((array if stride == 1 else array.flat[::stride]).tobytes())
