"""Loading items: as plain state, or strictly into live objects."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from keepbest.checkpoint.encoding import decode, tensor_key
from keepbest.checkpoint.fitting import Plan, module_plan, optimizer_plan
from keepbest.checkpoint.items import kind_of
from keepbest.checkpoint.layout import DTYPES
from keepbest.checkpoint.merging import EVERYWHERE, Inner, merge
from keepbest.checkpoint.reading import check_part, new_tensor, read_tensors
from keepbest.checkpoint.stateful import get_state, set_state
from keepbest.distributed.peers import Peers
from keepbest.errors import InputError
from keepbest.store.manifest import Part
from keepbest.store.runs import StoredCheckpoint


def read_state(checkpoint: StoredCheckpoint, name: str, rank: int = 0) -> Any:
    """An item's state with its tensors on the CPU. Of an item that differs by rank, that rank's."""
    part = _part(checkpoint, name, rank)
    return decode(part.state, _read(checkpoint, name, part, {}, Peers()))


def read_own_item(checkpoint: StoredCheckpoint, name: str, rank: int) -> dict[str, Any]:
    """One of keepbest's own, which a checkpoint has only if there was anything to put in it."""
    return dict(read_state(checkpoint, name, rank)) if name in checkpoint.manifest.items else {}


def restore(
    checkpoint: StoredCheckpoint, items: Mapping[str, Any], peers: Peers | None = None, *, grown: bool = False
) -> None:
    """Load the named items into live objects. A mismatch is found before any of them is changed.

    `grown` says that training began with these very objects. So their buffers take whatever shape they had reached,
    and their optimizers the parameters that were added.
    """
    peers = peers or Peers()
    order = {"module": 0, "optimizer": 1}
    names = sorted(items, key=lambda name: (order.get(kind_of(name, items[name]), 2), name))
    plans = peers.each(lambda: {name: _plan(checkpoint, name, items, peers.rank, grown) for name in names})
    for name, plan in plans.items():
        plan.apply(decode(plan.part.state, _read(checkpoint, name, plan.part, plan.targets, peers), Inner))


def _part(checkpoint: StoredCheckpoint, name: str, rank: int) -> Part:
    parts = checkpoint.index(name).parts
    part = parts[rank % len(parts)]
    check_part(checkpoint, part)
    return part


def _read(
    checkpoint: StoredCheckpoint, name: str, part: Part, given: Mapping[str, torch.Tensor], peers: Peers
) -> dict[str, torch.Tensor]:
    tensors = {key: given[key] if key in given else new_tensor(entry) for key, entry in part.tensors.items()}
    read_tensors(checkpoint, part, tensors, peers, same_on_all=not checkpoint.item(name).per_rank)
    return tensors


def _plan(checkpoint: StoredCheckpoint, name: str, items: Mapping[str, Any], rank: int, grown: bool) -> Plan:
    item, stored_kind = items[name], checkpoint.item(name).kind
    live_kind = kind_of(name, item)
    if live_kind != stored_kind and {live_kind, stored_kind} & {"module", "optimizer"}:
        raise InputError(f'"{name}" in {checkpoint} is of kind {stored_kind}, but was given a {type(item).__name__}.')
    part = _part(checkpoint, name, rank)
    what = f'"{name}" of {checkpoint}'
    if live_kind == "module":
        return module_plan(item, part, what, grown)
    if live_kind == "optimizer":
        return optimizer_plan(item, part, items, _stored_dtypes(checkpoint), what, grown)
    rebound = EVERYWHERE if part.rebound is None else part.rebound
    return Plan(part, {}, lambda state: set_state(item, merge(get_state(item), state, rebound)))


def _stored_dtypes(checkpoint: StoredCheckpoint) -> Callable[[str], torch.dtype | None]:
    """Looks up a parameter's, by `item.parameter`."""
    part_of = functools.cache(lambda item: checkpoint.index(item).parts[0])

    def look_up(name: str) -> torch.dtype | None:
        item, _, parameter = name.partition(".")
        if item not in checkpoint.item_names:
            return None
        key = tensor_key(part_of(item).state.get(parameter))
        return DTYPES[part_of(item).tensors[key].dtype] if key else None

    return look_up
