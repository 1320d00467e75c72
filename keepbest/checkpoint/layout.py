"""Where a tensor's elements are: in memory, and in a safetensors file."""

import json
import math
import struct
from collections.abc import Sequence
from typing import Any

import torch

FILE_BYTES = 64 * 2**20

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def as_bytes(tensor: torch.Tensor) -> memoryview:
    """The memory of a flat, contiguous CPU tensor. Nothing is copied."""
    return tensor.view(torch.uint8).numpy().data


def flattened(tensor: torch.Tensor) -> torch.Tensor:
    """Row-major and contiguous; a view where the tensor already is."""
    flat = tensor.resolve_conj().reshape(-1)
    return flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)


def safetensors_header(entries: Sequence[tuple[str, torch.dtype, Sequence[int]]]) -> tuple[bytes, list[int]]:
    """The header for these tensors in this order, and each one's offset in the file.

    The safetensors library builds whole files in memory. With the header alone,
    the tensors can follow straight from where they are.
    """
    table: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    starts, end = [], 0
    for name, dtype, shape in entries:
        starts.append(end)
        end += math.prod(shape) * dtype.itemsize
        while name in table:
            name += "'"
        table[name] = {"dtype": DTYPE_NAMES[dtype], "shape": list(shape), "data_offsets": [starts[-1], end]}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = struct.pack("<Q", len(text)) + text
    return header, [len(header) + start for start in starts]
