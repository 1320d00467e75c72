"""Copies of a model's weights, for trainers that swap others in and out between two callbacks."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from keepbest.checkpoint.encoding import memory_of
from keepbest.distributed.shards import is_sharded
from keepbest.distributed.wrappers import unwrap, without_wrappers, wrapped_keys
from keepbest.integrations.own_loop import ranks as own_ranks

Tensors = dict[str, torch.Tensor]


def has_shards(module: nn.Module) -> bool:
    """After a forward pass, FSDP may leave whole parameters in the place of its shards."""
    return own_ranks.need_each_other({"": module}) or any(hasattr(inner, "reshard") for inner in module.modules())


def weights_of(module: nn.Module) -> Tensors:
    """The live tensors, and of a sharded one this rank's part. None on a rank that writes no weights."""
    if own_ranks.rank() and not has_shards(module):
        return {}
    with without_wrappers(module) as plain:
        state: dict[str, Any] = plain.state_dict(keep_vars=True)
    tensors = {k: v for k, v in state.items() if isinstance(v, torch.Tensor) and not nn.parameter.is_lazy(v)}
    return {key: state[key].to_local() if is_sharded(tensor) else tensor for key, tensor in tensors.items()}


def copy_of(module: nn.Module, earlier: Tensors | None = None) -> Tensors:
    """The weights as they are now, on the CPU and tied as they are. What equals an `earlier` copy shares its memory."""
    live, earlier = weights_of(module), earlier or {}
    copies: dict[Hashable, torch.Tensor] = {}
    with torch.inference_mode(False):
        for key, tensor in live.items():
            if (memory := memory_of(tensor)) in copies:
                continue
            copy = earlier[key] if _same(earlier.get(key), tensor) else tensor.detach().to("cpu", copy=True)
            needs_kind = isinstance(tensor, nn.Parameter) and not isinstance(copy, nn.Parameter)
            copies[memory] = nn.Parameter(copy, tensor.requires_grad) if needs_kind else copy
    return {key: copies[memory_of(tensor)] for key, tensor in live.items()}


def differing(weights: Mapping[str, Any], others: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `weights` that `others` lacks, or has other values for."""
    return {key: value for key, value in weights.items() if not _same(others.get(key), value)}


@contextlib.contextmanager
def standing_in(module: nn.Module, weights: Tensors) -> Iterator[None]:
    """The module's `state_dict` gives these weights in the place of its own, which are never touched."""
    plain = unwrap(module)
    spellings = wrapped_keys(plain) if weights else {}
    weights = weights | {spellings.get(key, key): tensor for key, tensor in weights.items()}

    def replace(module: nn.Module, state: dict[str, Any], *rest: Any) -> None:
        state.update({key: tensor for key, tensor in weights.items() if key in state})

    with plain.register_state_dict_post_hook(replace):
        yield


def _same(first: Any, second: Any) -> bool:
    if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)):
        return False
    if memory_of(first) == memory_of(second):
        return True
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    first, second = (tensor.detach().cpu().contiguous().view(-1).view(torch.uint8) for tensor in (first, second))
    return torch.equal(first, second)  # As bytes, since NaN equals nothing.
