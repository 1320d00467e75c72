"""Loading items: as plain state, or strictly into live objects."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from keepbest.checkpoint.encoding import decode, memory_of, tensor_key
from keepbest.checkpoint.items import kind_of
from keepbest.checkpoint.layout import DTYPES
from keepbest.checkpoint.merging import EVERYWHERE, Inner, merge
from keepbest.checkpoint.reading import check_part, new_tensor, read_tensors
from keepbest.checkpoint.stateful import get_state, load_optimizer, set_state
from keepbest.distributed.peers import Peers
from keepbest.distributed.shards import is_sharded
from keepbest.distributed.wrappers import parameter_names, without_wrappers
from keepbest.errors import InputError, listing
from keepbest.store.manifest import Part
from keepbest.store.runs import StoredCheckpoint


@dataclass(frozen=True)
class _Plan:
    """How to load one item. Making a plan checks everything and changes nothing."""

    part: Part
    targets: dict[str, torch.Tensor]  # Memory to read into; other tensors get new memory on the CPU.
    apply: Callable[[Any], None]


def read_state(checkpoint: StoredCheckpoint, name: str, rank: int = 0) -> Any:
    """An item's state with its tensors on the CPU. Of an item that differs by rank, that rank's."""
    part = _part(checkpoint, name, rank)
    return decode(part.state, _read(checkpoint, name, part, {}, Peers()))


def read_own_item(checkpoint: StoredCheckpoint, name: str, rank: int) -> dict[str, Any]:
    """One of keepbest's own, which a checkpoint has only if there was anything to put in it."""
    return dict(read_state(checkpoint, name, rank)) if name in checkpoint.manifest.items else {}


def restore(checkpoint: StoredCheckpoint, items: Mapping[str, Any], peers: Peers | None = None) -> None:
    """Load the named items into live objects. A mismatch is found before any of them is changed."""
    peers = peers or Peers()
    order = {"module": 0, "optimizer": 1}
    names = sorted(items, key=lambda name: (order.get(kind_of(name, items[name]), 2), name))
    plans = peers.each(lambda: {name: _plan(checkpoint, name, items, peers.rank) for name in names})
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


def _plan(checkpoint: StoredCheckpoint, name: str, items: Mapping[str, Any], rank: int) -> _Plan:
    item, stored_kind = items[name], checkpoint.item(name).kind
    live_kind = kind_of(name, item)
    if live_kind != stored_kind and {live_kind, stored_kind} & {"module", "optimizer"}:
        raise InputError(f'"{name}" in {checkpoint} is of kind {stored_kind}, but was given a {type(item).__name__}.')
    part = _part(checkpoint, name, rank)
    what = f'"{name}" of {checkpoint}'
    if live_kind == "module":
        return _module_plan(item, part, what)
    if live_kind == "optimizer":
        return _optimizer_plan(item, part, parameter_names(items), _stored_dtypes(checkpoint), what)
    rebound = EVERYWHERE if part.rebound is None else part.rebound
    return _Plan(part, {}, lambda state: set_state(item, merge(get_state(item), state, rebound)))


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


def _module_plan(module: nn.Module, part: Part, what: str) -> _Plan:
    with without_wrappers(module) as plain:
        live = plain.state_dict(keep_vars=True)
    problems = []
    if missing := [name for name in live if name not in part.state]:
        problems.append(f"The checkpoint lacks {listing(missing)}.")
    if unexpected := [name for name in part.state if name not in live]:
        problems.append(f"The module has no place for {listing(unexpected)}.")

    targets: dict[str, torch.Tensor] = {}
    holders: dict[Hashable, tuple[str, str]] = {}
    reshaped = []
    for name, tensor in live.items():
        key = tensor_key(part.state.get(name))
        if key is None or not isinstance(tensor, torch.Tensor) or nn.parameter.is_lazy(tensor):
            continue
        if tensor.is_meta:
            raise InputError(f"Cannot load {what}: {name} is on the meta device. Call to_empty(device=...) first.")
        if tuple(tensor.shape) != part.tensors[key].shape:
            if not name.endswith("_extra_state"):
                reshaped.append(f"{name} (stored {list(part.tensors[key].shape)}, here {list(tensor.shape)})")
            continue
        first_name, first_key = holders.setdefault(memory_of(tensor), (name, key))
        if first_key != key:
            problems.append(f"{first_name} and {name} are tied here, but were saved as separate tensors.")
        targets.setdefault(key, tensor.detach())
    if reshaped:
        problems.append(f"Shapes differ: {listing(reshaped, 5)}.")
    if problems:
        raise InputError(f"{what} does not fit this {type(plain).__name__}. {' '.join(problems)}")

    def apply(state: Mapping[str, Any]) -> None:
        # Most tensors are in place by now. This runs the module's own hooks, and copies the rest.
        ordered: Any = OrderedDict(state)
        ordered._metadata = getattr(live, "_metadata", None)
        with without_wrappers(module) as plain:
            plain.load_state_dict(ordered)

    return _Plan(part, targets, apply)


def _optimizer_plan(
    optimizer: Optimizer, part: Part, names: Mapping[int, str], dtype_of: Callable[[str], torch.dtype | None], what: str
) -> _Plan:
    stored = [group["params"] for group in part.state["param_groups"]]
    live = [group["params"] for group in optimizer.param_groups]
    if (stored_sizes := [*map(len, stored)]) != (live_sizes := [*map(len, live)]):
        raise InputError(f"{what} has parameter groups of sizes {stored_sizes}, and this optimizer has {live_sizes}.")

    order, converted = [], set()
    targets: dict[str, torch.Tensor] = {}
    for stored_names, parameters in zip(stored, live, strict=True):
        live_names = [names.get(id(parameter)) for parameter in parameters]
        # Without the modules, or for state that was saved without them, only the position is known.
        by_name = None not in live_names and not any(name.startswith("#") for name in stored_names)
        if by_name and (unknown := set(live_names) - set(stored_names)):
            raise InputError(f"{what} was not saved with {listing(sorted(map(str, unknown)))} in the same group.")
        order.append(live_names if by_name else stored_names)
        for name, parameter in zip(order[-1], parameters, strict=True):
            slots = part.state["state"].get(name, {})
            entries = {key: part.tensors[key] for key in map(tensor_key, slots.values()) if key}
            fitting = {key: entry for key, entry in entries.items() if entry.shape == tuple(parameter.shape)}
            if not by_name and not fitting and any(entry.shape for entry in entries.values()):
                raise InputError(
                    f"{what}: the state of {name} does not fit the parameter in its place. Pass the model too."
                )
            if any(DTYPES[entry.dtype] != parameter.dtype for entry in fitting.values()):
                # torch's own optimizers keep state of their parameter's dtype, so a difference shows a conversion.
                builtin = type(optimizer).__module__.startswith("torch.optim")
                if builtin or dtype_of(str(name)) not in (None, parameter.dtype):
                    converted.add(name)
            if is_sharded(parameter) or not parameter.is_contiguous():  # Fused optimizers need the same strides.
                targets |= {k: torch.empty_like(parameter.detach(), dtype=DTYPES[e.dtype]) for k, e in fitting.items()}

    def apply(state: dict[str, Any]) -> None:
        for group, group_names in zip(state["param_groups"], order, strict=True):
            group["params"] = group_names
            group.pop("param_names", None)
        load_optimizer(optimizer, state, converted.__contains__)

    return _Plan(part, targets, apply)
