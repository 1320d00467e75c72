"""Whether a stored module or optimizer fits a live one, and how it is put there."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from keepbest.checkpoint.digest import digest
from keepbest.checkpoint.encoding import memory_of, tensor_key
from keepbest.checkpoint.layout import DTYPES
from keepbest.checkpoint.quantized import quantized_layers
from keepbest.checkpoint.stateful import load_optimizer
from keepbest.distributed.shards import is_sharded
from keepbest.distributed.wrappers import parameter_names, without_wrappers
from keepbest.errors import InputError, listing
from keepbest.internals.torch import buffer_table, copy_module_versions, is_extra_state, is_persistent, parameter_table
from keepbest.store.manifest import Part


@dataclass(frozen=True)
class ItemLoad:
    """How to load one item. Making a plan checks everything and changes nothing."""

    part: Part
    targets: dict[str, torch.Tensor]  # Memory to read into; other tensors get new memory on the CPU.
    apply: Callable[[Any], None]
    packed: frozenset[str] = frozenset()  # The keys of quantized weights and their scales, which have no mean.


def module_plan(module: nn.Module, part: Part, what: str, grown: bool) -> ItemLoad:
    with without_wrappers(module) as plain:
        live = plain.state_dict(keep_vars=True)
        buffers = {
            f"{path}.{name}".lstrip("."): (inner, name)
            for path, inner in plain.named_modules(remove_duplicate=False)
            for name, _ in buffer_table(inner).items()  # A scripted module's table cannot be iterated otherwise.
        }
        quantized = quantized_layers(plain, live)
    scales = {name for layer in quantized for name in layer.scales}
    packed = scales | {layer.weight for layer in quantized}
    twins = _stored_once(live, part)
    late = {name: place for name, place in buffers.items() if _takes_shape(place, name, part, grown)}
    problems = []
    if missing := [name for name in live if name not in part.state and name not in twins]:
        problems.append(f"The checkpoint lacks {listing(missing)}.")
    if unexpected := [name for name in part.state if name not in live and name not in late]:
        problems.append(f"The module has no place for {listing(unexpected)}.")

    targets: dict[str, torch.Tensor] = {}
    holders: dict[Hashable, tuple[str, str]] = {}
    reshaped, repacked = [], []
    for name, tensor in live.items():
        key = tensor_key(part.state.get(name))
        if key is None or name in late or name in scales:
            continue
        if not isinstance(tensor, torch.Tensor) or nn.parameter.is_lazy(tensor):
            continue
        if tensor.is_meta:
            raise InputError(f"Cannot load {what}: {name} is on the meta device. Call to_empty(device=...) first.")
        if tuple(tensor.shape) != part.tensors[key].shape:
            if not is_extra_state(name):
                reshaped.append(f"{name} (stored {list(part.tensors[key].shape)}, here {list(tensor.shape)})")
            continue
        if name in packed and (dtype := DTYPES[part.tensors[key].dtype]) != tensor.dtype:
            repacked.append(f"{name} (stored as {dtype}, here {tensor.dtype})")
        first_name, first_key = holders.setdefault(memory_of(tensor), (name, key))
        if first_key != key:
            problems.append(f"{first_name} and {name} are tied here, but were saved as separate tensors.")
        targets.setdefault(key, tensor.detach())
    if reshaped:
        problems.append(f"Shapes differ: {listing(reshaped, 5)}.")
    if repacked:
        problems.append(f"Quantized weights cannot be converted: {listing(repacked, 5)}.")
    if problems:
        raise InputError(f"{what} does not fit this {type(plain).__name__}. {' '.join(problems)}")

    def apply(state: Mapping[str, Any]) -> None:
        # Most tensors are in place by now. This runs the module's own hooks, and copies the rest.
        ordered: Any = OrderedDict(state) | {name: state[twin] for name, twin in twins.items()}
        for name, (owner, attribute) in late.items():
            if (buffer := buffer_table(owner)[attribute]) is not None:
                buffer.data = buffer.new_empty(state[name].shape)
            else:
                device = next((tensor.device for tensor in module.parameters()), state[name].device)
                buffer_table(owner)[attribute] = torch.empty_like(state[name], device=device)
        copy_module_versions(live, ordered)
        for layer in quantized:
            layer.load_scales(ordered, what)
        for name in scales:
            del ordered[name]
        with without_wrappers(module) as plain:
            _load_checked(plain, ordered, what)

    return ItemLoad(part, targets, apply, frozenset(filter(None, (tensor_key(part.state.get(n)) for n in packed))))


def _load_checked(module: nn.Module, state: Mapping[str, Any], what: str) -> None:
    """A module may save entries that it does not load. Each of those must by now be what the checkpoint holds."""
    # An override of `load_state_dict` need not take `strict`, nor return anything.
    if getattr(module.load_state_dict, "__func__", None) is not nn.Module.load_state_dict:
        module.load_state_dict(state)
        return
    missing, untaken = module.load_state_dict(state, strict=False)
    if missing:
        raise InputError(f"{what} does not fit this {type(module).__name__}. The checkpoint lacks {listing(missing)}.")
    now = module.state_dict() if untaken else {}
    hash_of = functools.partial(digest, portable=True)
    if other := [name for name in untaken if name not in now or hash_of(now[name]) != hash_of(state.get(name))]:
        raise InputError(
            f"{what} holds other values for {listing(other, 5)} than this {type(module).__name__}, which saves them "
            "and does not load them. Its weights have been loaded, and may not go with its own values. Build it "
            "exactly as it was built for training, or have it load these entries."
        )


def _stored_once(live: Mapping[str, Any], part: Part) -> dict[str, str]:
    """For each tied weight that the checkpoint lacks, the name under which it has it."""
    if all(name in part.state for name in live):
        return {}
    tensors = {
        k: v for k, v in live.items() if isinstance(v, torch.Tensor) and not (nn.parameter.is_lazy(v) or v.is_meta)
    }
    stored = {memory_of(tensor): name for name, tensor in tensors.items() if name in part.state}
    return {k: stored[memory_of(v)] for k, v in tensors.items() if k not in part.state and memory_of(v) in stored}


def _takes_shape(place: tuple[nn.Module, str], name: str, part: Part, grown: bool) -> bool:
    """Whether this buffer gets its shape from the data, as a quantization observer's does."""
    key, buffer = tensor_key(part.state.get(name)), buffer_table(place[0])[place[1]]
    if key is None or buffer is None:
        return key is not None and is_persistent(*place)
    if nn.parameter.is_lazy(buffer) or tuple(buffer.shape) == part.tensors[key].shape:
        return False
    return grown or not buffer.numel() or (buffer.numel() == 1 and not parameter_table(place[0]))


def _as_it_grew(live: list[list[Any]], stored: list[list[str]], items: Mapping[str, Any]) -> list[list[Any]]:
    """The parameters of each group, with those that were added. As they are, if that does not explain the stored."""
    names = parameter_names(items)
    modules = (item for item in items.values() if isinstance(item, nn.Module))
    by_name = {names[id(parameter)]: parameter for module in modules for parameter in module.parameters()}
    known = all(name in by_name for group in stored for name in group)
    kept = all({names.get(id(p)) for p in mine} <= set(theirs) for mine, theirs in zip(live, stored, strict=False))
    return (
        [[by_name[name] for name in group] for group in stored] if known and kept and len(live) <= len(stored) else live
    )


def optimizer_plan(
    optimizer: Optimizer,
    part: Part,
    items: Mapping[str, Any],
    dtype_of: Callable[[str], torch.dtype | None],
    what: str,
    grown: bool,
) -> ItemLoad:
    names, stored = parameter_names(items), [group["params"] for group in part.state["param_groups"]]
    live = at_first = [group["params"] for group in optimizer.param_groups]
    if grown and [*map(len, stored)] != [*map(len, live)]:
        live = _as_it_grew(live, stored, items)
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
        for number, parameters in enumerate(live) if live is not at_first else ():
            if number < len(at_first):
                at_first[number][:] = parameters
            else:
                named = "param_names" in optimizer.param_groups[0]
                optimizer.add_param_group(
                    {"params": [*zip(order[number], parameters, strict=True)] if named else parameters}
                )
        for group, group_names in zip(state["param_groups"], order, strict=True):
            group["params"] = group_names
            group.pop("param_names", None)
        load_optimizer(optimizer, state, converted.__contains__)

    return ItemLoad(part, targets, apply)
