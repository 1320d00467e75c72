"""The items of an averaged checkpoint: the mean of several checkpoints' weights, and copies of the other items."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from keepbest.checkpoint.compatibility import module_plan
from keepbest.checkpoint.digest import digest
from keepbest.checkpoint.encoding import decode
from keepbest.checkpoint.loading import on_device
from keepbest.checkpoint.merging import Inner
from keepbest.checkpoint.reading import check_part, new_tensor, read_tensors
from keepbest.distributed.peers import Peers
from keepbest.errors import InputError
from keepbest.store.documents import checksum
from keepbest.store.location import Location
from keepbest.store.manifest import File, Index, Item, Part
from keepbest.store.runs import StoredCheckpoint


def restore_mean(
    checkpoints: Sequence[StoredCheckpoint], modules: Mapping[str, Any], device: torch.device
) -> list[float]:
    """Loads the checkpoints' mean into the modules. Whole numbers and other state come from the first checkpoint.

    Returns the cosine between each checkpoint's matrices and the first's, over the matrices that differ.
    """
    products = torch.zeros(len(checkpoints), 3, dtype=torch.float64)
    for name, module in modules.items():
        parts = [checkpoint.index(name).parts[0] for checkpoint in checkpoints]
        for checkpoint, part in zip(checkpoints, parts, strict=True):
            check_part(checkpoint, part)
        plan = module_plan(module, parts[0], f'"{name}" of {checkpoints[0]}', grown=True)
        tensors = {
            key: plan.targets[key] if key in plan.targets else new_tensor(entry)
            for key, entry in parts[0].tensors.items()
        }
        for keys in _by_file(parts[0]):
            with torch.no_grad():
                for key, mean in _means(checkpoints, parts, keys, plan.packed, products).items():
                    tensors[key].copy_(mean)
        tensors = on_device(parts[0].state, tensors, device, plan.targets)
        plan.apply(decode(parts[0].state, tensors, Inner))
    return [dot / math.sqrt(ours * theirs) if ours * theirs else 1.0 for dot, ours, theirs in products.tolist()]


def _by_file(part: Part) -> list[list[str]]:
    """The tensors are averaged a file at a time, which bounds the memory that the sums take."""
    groups = defaultdict(list)
    for key, entry in part.tensors.items():
        groups[entry.slices[0].file if entry.slices else ""].append(key)
    return list(groups.values())


def _means(
    checkpoints: Sequence[StoredCheckpoint],
    parts: Sequence[Part],
    keys: list[str],
    packed: frozenset[str],
    products: torch.Tensor,
) -> dict[str, torch.Tensor]:
    """Sums have 64 bits, so that the checkpoints' order does not matter and a weight that all share is unchanged."""

    def read(number: int, wanted: list[str]) -> dict[str, torch.Tensor]:
        tensors = {key: new_tensor(parts[number].tensors[key]) for key in wanted}
        read_tensors(checkpoints[number], parts[number], tensors, Peers(), same_on_all=False)
        return tensors

    first = read(0, keys)
    wide = {key: torch.complex128 if first[key].is_complex() else torch.float64 for key in keys}
    sums = {
        key: first[key].to(wide[key], copy=True)
        for key in keys
        if key not in packed and (first[key].is_complex() or first[key].is_floating_point())
    }
    for number in range(1, len(checkpoints)):
        for key, tensor in read(number, [key for key in keys if key in packed]).items():
            if digest(tensor) != digest(first[key]):
                raise InputError(
                    f"{key} is quantized, and differs between {checkpoints[0]} and {checkpoints[number]}, so it has no "
                    "mean. Average runs that have the same quantized base."
                )
        for key, tensor in read(number, list(sums)).items():
            sums[key] += tensor.to(wide[key])
            if tensor.dim() > 1 and not torch.equal(a := _real(first[key]), b := _real(tensor)):
                products[number] += torch.stack([a @ b, a @ a, b @ b]).nan_to_num(0, 0, 0)
    return first | {key: total.div_(len(checkpoints)) for key, total in sums.items()}


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten().float()


def copy_item(source: StoredCheckpoint, name: str, run: Location, stem: str) -> Item:
    """`stem` begins the paths of the copies, and ends with the tag of the attempt that writes them."""
    item, index, files = source.item(name), source.index(name), {}
    moved = {
        path: f"{stem}.r0-{number:03d}.safetensors" for number, path in enumerate(item.files) if path != item.index
    }
    for path, new in moved.items():
        source.read_into(path, [data := memoryview(bytearray(item.files[path].size))])
        (run / new).write([data])
        files[new] = item.files[path].but(pooled=False)
    parts = (
        part.but(
            tensors={
                key: entry.but(slices=tuple(one.but(file=moved[one.file]) for one in entry.slices))
                for key, entry in part.tensors.items()
            }
        )
        for part in index.parts
    )
    text, path = Index(parts=tuple(parts)).to_bytes(), f"{stem}.index.json"
    (run / path).write([text])
    return item.but(index=path, files={path: File(size=len(text), checksum=checksum([text]))} | files)
