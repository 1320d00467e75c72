"""Content hashes of examples, from which fingerprints of data are made."""

import dataclasses
import enum
import numbers
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
import xxhash

from keepbest.errors import InputError


def example_hash(example: Any) -> int:
    digest = xxhash.xxh3_64()
    _feed(digest, example)
    return digest.intdigest()


def row_hashes(columns: Sequence[torch.Tensor]) -> list[int]:
    """`example_hash` of each row of these tensors, in a fraction of the time."""
    cells = []
    for array in map(_array_of, columns):
        if array.ndim == 1:
            cells.append([f"{value!r},".encode() for value in array.tolist()])
        else:
            head = _head_of(array[0])
            cells.append([head + row.tobytes() for row in array])
    return [xxhash.xxh3_64_intdigest(b"[%b]" % b"".join(row)) for row in zip(*cells, strict=True)]


def rough_hash(example: Any, depth: int = 6) -> int:
    """Of any example. An object counts by its attributes, or else by how it prints."""
    try:
        return example_hash(example)
    except InputError:
        parts = _parts_of(example) if depth else []
        name = "" if parts else repr(example).partition(" at 0x")[0]
        return example_hash([type(example).__name__, name, *(rough_hash(part, depth - 1) for part in parts)])


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, Mapping | list | tuple | set):
        return [
            *(
                value.values()
                if isinstance(value, Mapping)
                else sorted(value, key=repr)
                if isinstance(value, set)
                else value
            )
        ]
    slots = [name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()) if name[:2] != "__"]
    return [*getattr(value, "__dict__", {}).values(), *(getattr(value, name, None) for name in slots)]


def fingerprint_of(hashes: np.ndarray) -> str:
    """A sum, so that neither order nor the split over workers matters."""
    return f"{len(hashes)}-{int(hashes.sum(dtype=np.uint64)):016x}"


def _array_of(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).to_dense().numpy(force=True)


def _head_of(array: np.ndarray) -> bytes:
    return f"array{array.dtype.str}{array.shape}".encode()


def _feed(digest: Any, value: Any) -> None:
    if isinstance(value, torch.Tensor):
        value = _array_of(value)
    if isinstance(value, np.ndarray | np.generic) and (value.ndim == 0 or value.dtype.kind in "OUT"):
        value = value.tolist()
    if isinstance(value, np.ndarray):
        digest.update(_head_of(value))
        digest.update(value.tobytes())
    elif value is None or isinstance(value, str | bytes | numbers.Number | enum.Enum | PurePath):
        digest.update(f"{value!r},".encode())
    elif isinstance(value, Mapping):
        _feed(digest, [(str(key), value[key]) for key in sorted(value, key=str)])
    elif isinstance(value, list | tuple):
        digest.update(b"[")
        for inner in value:
            _feed(digest, inner)
        digest.update(b"]")
    elif dataclasses.is_dataclass(value):
        _feed(digest, [getattr(value, field.name) for field in dataclasses.fields(value)])
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        _feed(digest, np.asarray(value))
    elif hasattr(value, "isoformat"):
        _feed(digest, value.isoformat())
    else:
        raise InputError(
            f"An example holds a {type(value).__qualname__}, whose content keepbest cannot hash. "
            "Give the recipe a fingerprint(split) method that returns text identifying the data."
        )
