"""Loading items: as plain state, or strictly into live objects."""

import functools
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch

from keepbest.checkpoint.compatibility import ItemLoad, module_plan, optimizer_plan
from keepbest.checkpoint.encoding import decode, devices_in, tensor_key
from keepbest.checkpoint.estimators import is_estimator
from keepbest.checkpoint.items import kind_of
from keepbest.checkpoint.layout import DTYPES
from keepbest.checkpoint.merging import EVERYWHERE, Inner, merge
from keepbest.checkpoint.reading import check_part, new_tensor, read_tensors
from keepbest.checkpoint.stateful import get_state, set_state
from keepbest.distributed.peers import Peers
from keepbest.errors import InputError
from keepbest.store.manifest import Part
from keepbest.store.runs import StoredCheckpoint

PLACED = "is placed"  # See `merge`.


def read_state(checkpoint: StoredCheckpoint, name: str, rank: int = 0) -> Any:
    """An item's state with its tensors on the CPU. Of an item that differs by rank, that rank's."""
    part = _part(checkpoint, name, rank)
    return decode(part.state, _read(checkpoint, name, part, {}, Peers()))


def read_own_item(
    checkpoint: StoredCheckpoint, name: str, rank: int, device: torch.device | None = None
) -> dict[str, Any]:
    """An item of keepbest's own, which a checkpoint has only if there was anything to put in it."""
    if name not in checkpoint.manifest.items:
        return {}
    part = _part(checkpoint, name, rank)
    state = dict(decode(part.state, on_device(part.state, _read(checkpoint, name, part, {}, Peers()), device)))
    return state | ({PLACED: True} if _is_placed(checkpoint, device) else {})


def restore(
    checkpoint: StoredCheckpoint,
    items: Mapping[str, Any],
    peers: Peers | None = None,
    *,
    grown: bool = False,
    device: torch.device | None = None,
) -> None:
    """Load the named items into live objects. A mismatch is found before any of them is changed.

    `grown` says that training began with these very objects. So their buffers take whatever shape they had reached,
    and their optimizers the parameters that were added. Plain state that was on an accelerator goes to `device`.
    """
    peers = peers or Peers()
    # A release before format 3 did not take estimators for items.
    items = {name: item for name, item in items.items() if name in checkpoint.manifest.items or not is_estimator(item)}
    order = {"module": 0, "optimizer": 1}
    names = sorted(items, key=lambda name: (order.get(kind_of(name, items[name]), 2), name))
    is_placed = functools.cache(lambda: _is_placed(checkpoint, device))
    plans = peers.each(lambda: {name: _plan(checkpoint, name, items, peers.rank, grown, is_placed) for name in names})
    for name, plan in plans.items():
        tensors, state = _read(checkpoint, name, plan.part, plan.targets, peers), plan.part.state
        # An optimizer puts each parameter's state where that parameter is now.
        state = {**state, "state": {}} if isinstance(items[name], torch.optim.Optimizer) else state
        tensors = on_device(state, tensors, device, plan.targets)
        plan.apply(decode(plan.part.state, tensors, Inner))


def on_device(
    state: Any, tensors: dict[str, torch.Tensor], device: torch.device | None, in_place: Container[str] = ()
) -> dict[str, torch.Tensor]:
    """The tensors of an encoded state. Those from an accelerator go to `device`, unless they were read `in_place`."""
    moved = devices_in(state) if device is not None and device.type != "cpu" else ()
    return tensors | {key: tensors[key].to(device) for key in moved if key not in in_place}


def _is_placed(checkpoint: StoredCheckpoint, device: torch.device | None) -> bool:
    """Whether the model was on an accelerator then as now. What was saved from the CPU was then kept there."""
    modules = (name for name, item in checkpoint.manifest.items.items() if item.kind == "module")
    is_accelerated = device is not None and device.type != "cpu"
    return is_accelerated and any(devices_in(checkpoint.index(name).parts[0].state) for name in modules)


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


def _plan(
    checkpoint: StoredCheckpoint,
    name: str,
    items: Mapping[str, Any],
    rank: int,
    grown: bool,
    is_placed: Callable[[], bool],
) -> ItemLoad:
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
    placed = bool(part.tensors) and is_placed()
    return ItemLoad(part, {}, lambda state: set_state(item, merge(get_state(item), state, rebound, is_placed=placed)))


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
