"""Single files of other tools: weights, the index of a sharded model, and JSON."""

import json
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import safetensors.torch

from keepbest.errors import InputError, listing
from keepbest.interchange.pickles import load_safely


def read_weights(file: Path) -> Any:
    """What a file holds. An index gives all of its shards as one."""
    if file.name.endswith(".index.json"):
        return _read_shards(file)
    if file.suffix != ".safetensors":
        return load_safely(file)
    try:
        return safetensors.torch.load_file(file)
    except safetensors.SafetensorError as error:
        raise InputError(f"Cannot read {file}: it is empty, cut short, or not safetensors ({error}).") from None


def shards_of(index: Path) -> list[Path]:
    return sorted({index.with_name(Path(name).name) for name in read_json(index, {}).get("weight_map", {}).values()})


def read_json(file: Path, default: Any) -> Any:
    try:
        return json.loads(file.read_bytes()) if file.is_file() else default
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON: {error}.") from None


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
        if repeated := weights.keys() & (part := read_weights(shard)).keys():
            raise InputError(f"{shard} repeats {listing(sorted(repeated), 5)} of another shard. Save the model again.")
        weights |= part
    return weights
