"""Tensors of which each rank holds a part."""

import math
import sys
from typing import Any

import torch

from keepbest.errors import InputError


def is_sharded(tensor: object) -> bool:
    """Whether this is a DTensor, without the second that importing its module costs."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """What this rank holds of a tensor, and the row-major position at which that starts."""
    if not is_sharded(tensor):
        return tensor.detach(), 0
    sharded: Any = tensor.detach()
    mesh, (placement, *others) = sharded.device_mesh, sharded.placements
    if others or not placement.is_shard(0):
        raise InputError(
            f"keepbest stores tensors that are sharded along their first dimension, not {sharded.placements}."
        )
    first_row = min(math.ceil(len(tensor) / mesh.size()) * mesh.get_local_rank(), len(tensor))
    return sharded.to_local(), first_row * math.prod(tensor.shape[1:])
