"""Single files of other tools: weights, and the index of a sharded model."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import safetensors.torch

from keepbest.errors import InputError, listing
from keepbest.interchange.documents import ShardIndex
from keepbest.interchange.pickles import load_safely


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


def shards_of(index: Path) -> list[Path]:
    return sorted({index.with_name(Path(name).name) for name in _weight_map(index).values()})


def check_listed(file: Path, weights: Any) -> None:
    """Not for a Transformers model, whose index may list a tied weight that its class fills in."""
    if file.name.endswith(".index.json") and (lacking := sorted(_weight_map(file).keys() - weights.keys())):
        raise InputError(f"{file} lists {listing(lacking, 5)}, which none of its shards holds. Save the model again.")


def _weight_map(index: Path) -> dict[str, str]:
    return found.weight_map if (found := ShardIndex.read(index)) else {}


def write_files(files: Mapping[str, bytes], folder: Path) -> None:
    """Names come from a store, and never lead out of the folder."""
    for name, data in files.items():
        file = folder.joinpath(*(part for part in PurePosixPath(name).parts if part.strip("./")))
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)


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
