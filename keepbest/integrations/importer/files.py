"""Single files of other tools: weights, and the index of a sharded model. Reading one never runs anything in it."""

import argparse
import collections
import contextlib
import pickle
import re
import warnings
import zipfile
import zlib
from collections import deque
from collections.abc import Hashable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import safetensors.torch
import torch

from keepbest.checkpoint.encoding import memory_of
from keepbest.errors import InputError, listing
from keepbest.integrations.importer import hydra
from keepbest.integrations.importer.documents import ShardIndex
from keepbest.internals.numpy import pickled_names
from keepbest.internals.torch import sparse_parts

_ZIP_MAGIC = b"PK\x03\x04"  # torch tells its zip format from its older one by these bytes too.

_ALLOWANCE, _TIMES = 2**30, 20
_VALUE_BYTES = 64  # About what any value takes, once it is encoded.
_MAX_DEPTH = 100


class DamagedFileError(InputError):
    """A file fails its own checksum."""


def read_weights(file: Path) -> Any:
    """What a file holds. An index gives all of its shards as one."""
    return _read_shards(file) if file.name.endswith(".index.json") else _read_one(file)


def _read_one(file: Path) -> Any:
    if file.suffix != ".safetensors":
        return load_safely(file)
    try:
        return safetensors.torch.load_file(file)
    except safetensors.SafetensorError as error:
        raise InputError(f"Cannot read {file}: it is empty, cut short, or not safetensors ({error}).") from None


def _read_shards(index: Path) -> dict[str, Any]:
    if missing := [shard.name for shard in shards_of(index) if not shard.is_file()]:
        raise InputError(f"{index} names files that are not there: {listing(missing)}.")
    weights: dict[str, Any] = {}
    for shard in shards_of(index):
        if not isinstance(part := _read_one(shard), Mapping):
            raise InputError(f"{index} names {shard.name}, which is not a dict of tensors by name.")
        if repeated := weights.keys() & part.keys():
            raise InputError(
                f"{shard} repeats {listing(sorted(map(str, repeated)), 5)} of another shard. Save the model again."
            )
        weights |= part
    return weights


def shards_of(index: Path) -> list[Path]:
    return sorted({index.with_name(Path(name).name) for name in _weight_map(index).values()})


def check_listed(file: Path, weights: Any) -> None:
    """Not for a Transformers model, whose index may list a tied weight that its class fills in."""
    if file.name.endswith(".index.json") and (lacking := sorted(_weight_map(file).keys() - weights.keys())):
        raise InputError(f"{file} lists {listing(lacking, 5)}, which none of its shards holds. Save the model again.")


def _weight_map(index: Path) -> dict[str, str]:
    return found.weight_map if (found := ShardIndex.read(index)) else {}


def load_safely(file: Path) -> Any:
    """Uses torch's restricted unpickler, which is allowed NumPy's arrays and a few plain containers too."""
    if file.stat().st_size == 0:
        raise InputError(f"{file} is empty. Whatever wrote it did not finish.")
    try:
        check_archive(file)
        stand_ins = hydra.stand_ins(_unknown_names(file))
        with torch.serialization.safe_globals([*_harmless(), *stand_ins]), warnings.catch_warnings(action="ignore"):
            value = torch.load(file, map_location="cpu", weights_only=True)
        value = hydra.as_plain_values(value) if stand_ins else value
        check_expansion(file, expanded_size(value, file))
        return value
    except (InputError, PermissionError):
        raise
    except pickle.UnpicklingError as error:
        unknown = [name for name in _unknown_names(file) if not hydra.is_part_of_a_config(name)]
        if objects := unknown or re.findall(r"GLOBAL ([\w.]+)", str(error))[:1]:
            raise InputError(
                f"{file} holds pickled objects ({listing(objects, 5)}), and loading those could run any code. "
                "If you trust it, load it yourself and save only its state_dict."
            ) from None
        problem = "it is not a file that torch.save wrote"
    except Exception as error:  # A truncated or foreign file can make an unpickler raise anything.
        problem = f"it is cut short, or not a file that torch.save wrote ({str(error).partition('. ')[0][:150]})"
    raise InputError(f"Cannot read {file}: {problem}.")


def _unknown_names(file: Path) -> list[str]:
    """Only torch's zip format can be asked. Loading any other says what is wrong with it."""
    with contextlib.suppress(Exception), torch.serialization.safe_globals(_harmless()):
        return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file))
    return []


def _harmless() -> list[Any]:
    makers: list[Any] = [np.ndarray(0).__reduce__()[0], np.float64().__reduce__()[0]]
    renamed = [(maker, name) for maker in makers for name in pickled_names(maker)]
    dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}
    return [np.ndarray, np.dtype, *renamed, *dtypes, argparse.Namespace, collections.defaultdict, type(Path())]


def check_archive(file: Path) -> None:
    """Checks a zip archive against its CRCs. Any other kind of file has no checksum, and passes."""
    with file.open("rb") as opened:
        if opened.read(len(_ZIP_MAGIC)) != _ZIP_MAGIC:
            return
        with zipfile.ZipFile(opened) as archive:
            members = archive.infolist()
            check_expansion(file, sum(member.file_size for member in members))
            # After `set_crc32_options(False)`, torch writes zero for every checksum.
            for member in members if any(member.CRC for member in members) else ():
                try:
                    with archive.open(member) as data:
                        while data.read(2**22):
                            pass
                except (zipfile.BadZipFile, zlib.error, EOFError) as error:
                    raise DamagedFileError(
                        f"{file} is damaged, as its own checksums show ({error}). Get another copy of it."
                    ) from None


def write_files(files: Mapping[str, bytes], folder: Path) -> None:
    """Names come from a store, and never lead out of the folder."""
    for name, data in files.items():
        file = folder.joinpath(*(part for part in PurePosixPath(name).parts if part.strip("./")))
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)


def check_expansion(file: Path, size: int) -> None:
    """A small file can describe a huge tensor, or hold one list a billion times."""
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
