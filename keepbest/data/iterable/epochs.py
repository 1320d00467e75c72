"""Epochs in shared memory, where Hugging Face's streams, among others, keep them for the sake of persistent loaders.

Here each process that reads a stream sets its epoch. Two that shared it would skip an epoch, or undo each other's.
"""

import os
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from keepbest.recipe.base import Recipe
from keepbest.state.authors import OwnCode
from keepbest.state.snapshot import Scope, Snapshot

_owners: Any = WeakIdKeyDictionary()


def own_epochs(recipe: Recipe, dataset: Any) -> None:
    """From now on, this process shares the epochs only with the processes that the stream itself starts."""
    # A generator shows nothing of what it reads, which may be the recipe's or its module's.
    beside = [*vars(recipe).values(), *getattr(type(recipe).dataset, "__globals__", {}).values()]
    streams = [dataset, *(found for found in beside if hasattr(type(found), "set_epoch"))]
    scope = Scope(
        OwnCode(type(recipe)),
        skips=lambda value: isinstance(value, Recipe | torch.nn.Module),
        hashes=lambda value: False,
        opens=lambda value: issubclass(type(value), Iterable),
        code=False,
    )
    for node in Snapshot({"streams": streams}, scope).nodes.values():
        value, holder = node.value, node.parent and node.parent.value
        is_number = isinstance(value, torch.Tensor) and value.is_cpu and value.numel() == 1
        if is_number and hasattr(type(holder), "set_epoch") and value.is_shared() and _owners.get(value) != os.getpid():
            value.data, _owners[value] = value.data.clone().share_memory_(), os.getpid()
