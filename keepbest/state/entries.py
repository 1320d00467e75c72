"""Putting one stored entry of loose state back, whichever format wrote it."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from keepbest.checkpoint.digest import MUTABLE
from keepbest.checkpoint.merging import EVERYWHERE, entries_of, merge, refill
from keepbest.checkpoint.stateful import get_state, has_state, set_state
from keepbest.distributed.wrappers import unwrap
from keepbest.state.attributes import MISSING, can_set, set_attribute
from keepbest.state.description import Builder, NowhereError
from keepbest.state.snapshot import Change, Snapshot

Entry = dict[str, Any]
Step = Callable[[], object]


def putting_back(
    path: str, entry: Entry, first: Snapshot, builder: Builder, device: torch.device, *, is_placed: bool
) -> tuple[Change, Step]:
    """Which attribute or content an entry is for, and a function that puts the entry there. Nothing is changed yet.

    `is_placed` is as for `merge`.
    """
    live = first.find(path)
    entry = _on_device(entry, device) if entry.get("gpu") and "state" not in entry else entry
    if "state" in entry:
        if not has_state(live):
            raise NowhereError(path)
        return (id(live), None), lambda: set_state(
            live, merge(get_state(live), entry["state"], EVERYWHERE, is_placed=is_placed)
        )
    if "content" in entry:
        if not _fits(live, content := builder.build(entry["content"])):
            raise NowhereError(path)
        return (id(live), None), functools.partial(_fill, live, content, is_moved="moved" in entry, is_placed=is_placed)
    if "data" not in entry:
        return _setting(path, entry, first, MISSING if "removed" in entry else builder.build(entry["made"]), is_placed)
    # Format 2 stored a changed container or array by value, with the places that were rebound.
    data = entry["data"]
    if "" not in entry["rebound"] and _fits(live, data) and getattr(live, "shape", 0) == getattr(data, "shape", 0):
        return (id(live), None), functools.partial(merge, live, data, entry["rebound"])
    return _setting(path, entry, first, data, is_placed)


def _setting(path: str, entry: Entry, first: Snapshot, value: Any, is_placed: bool) -> tuple[Change, Step]:
    # Format 2 has no name, and gives as a global's parent whatever led to its module.
    parent = entry["parent"] if "name" in entry or path.startswith(entry["parent"]) else path.rpartition(".")[0]
    name = entry.get("name", path.removeprefix(parent).removeprefix("."))
    holder: Any = first.find(parent)
    holder = unwrap(holder) if issubclass(type(holder), nn.Module) else holder
    if name.startswith("["):
        for position, (key, _) in enumerate(entries_of(holder)):
            if name in (f"[{key!r}]", f"[#{position}]"):
                return (id(holder), None), functools.partial(holder.__setitem__, key, value)
    is_object = id(holder) in first.nodes and type(holder) not in (*MUTABLE, tuple)
    if name.startswith("[") or not (is_object and can_set(holder, name)):
        raise NowhereError(path)
    is_new_tensor = isinstance(value, torch.Tensor) and entry.get("made", ["data"])[0] == "data"
    if is_new_tensor and not is_placed and value.is_cpu and isinstance(live := first.find(path), torch.Tensor):
        value = value.to(live.device)  # A run on the CPU may go on with a GPU.
    return (id(holder), name), functools.partial(set_attribute, holder, name, value)


def _fits(live: Any, content: Any) -> bool:
    if isinstance(content, torch.Tensor):
        return isinstance(live, torch.Tensor)
    if isinstance(content, np.ndarray):
        return isinstance(live, np.ndarray) and live.shape == content.shape
    are_containers = isinstance(live, tuple(MUTABLE)) and isinstance(content, tuple(MUTABLE))
    return are_containers and isinstance(live, dict) == isinstance(content, dict)


def _fill(live: Any, content: Any, *, is_moved: bool, is_placed: bool) -> None:
    if isinstance(content, np.ndarray):
        live[...] = content
    elif not isinstance(content, torch.Tensor):
        refill(live, content)
    elif is_moved or merge(live, content) is not live:  # The memory that the tensor began with may be another's.
        live.data = content.to(live.device) if content.is_cpu and not is_placed else content


def _on_device(value: Any, device: torch.device) -> Any:
    """Format 2 noted only whether an entry had any tensor on a GPU."""
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if isinstance(value, tuple) and not isinstance(value, torch.Size):
        return tuple(_on_device(inner, device) for inner in value)
    for key, inner in list(entries_of(value)):
        value[key] = _on_device(inner, device)
    return value
