"""How much a file asks for. A small one can describe a huge tensor, or hold one list a billion times."""

import argparse
from collections import deque
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from keepbest.checkpoint.encoding import memory_of
from keepbest.errors import InputError
from keepbest.internals.torch import sparse_parts

_ALLOWANCE, _TIMES = 2**30, 20
_VALUE_BYTES = 64  # About what any value takes, once it is encoded.
_MAX_DEPTH = 100


def check_expansion(file: Path, size: int) -> None:
    if is_beyond(size, stored := file.stat().st_size):
        raise InputError(
            f"{file} has {stored:,} bytes, which would expand to {size / 2**30:,.1f} GiB. The limit is "
            f"{_ALLOWANCE >> 30} GiB more than {_TIMES} times a file's size. Save it again without what is only "
            "repeated, or with each expanded tensor made .contiguous()."
        )


def is_beyond(size: int, stored: int) -> bool:
    return size > _ALLOWANCE + _TIMES * stored


def expanded_size(value: Any, file: Path) -> int:
    """The bytes that saving it would take. Tied tensors count once, and any other value wherever it appears."""
    sizes: dict[int, int] = {}
    tensors: dict[Hashable, int] = {}

    def size_of(value: Any, depth: int) -> int:
        if depth > _MAX_DEPTH:
            raise InputError(f"{file} is nested over {_MAX_DEPTH} levels deep, or contains itself.")
        if isinstance(value, torch.Tensor):
            for part in sparse_parts(value) if value.layout == torch.sparse_coo else [value]:
                if part.layout == torch.strided and not part.is_nested:  # A save refuses any other.
                    tensors[memory_of(part)] = part.numel() * part.element_size()
            return _VALUE_BYTES
        if isinstance(value, np.ndarray | str | bytes | bytearray):
            return _VALUE_BYTES + (value.nbytes if isinstance(value, np.ndarray) else len(value))
        inner = vars(value) if isinstance(value, argparse.Namespace) else value
        if not isinstance(inner, Mapping | list | tuple | set | frozenset | deque):
            return _VALUE_BYTES
        if id(value) not in sizes:
            parts = [*inner, *inner.values()] if isinstance(inner, Mapping) else inner
            sizes[id(value)] = _VALUE_BYTES + sum(size_of(part, depth + 1) for part in parts)
        return sizes[id(value)]

    return size_of(value, 0) + sum(tensors.values())
