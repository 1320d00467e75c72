"""BatchNorm's statistics for weights that no training has produced. The mean of the ingredients' does not fit them."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from keepbest.data.batches import to_device
from keepbest.data.feeds import open_feed
from keepbest.distributed.parallel import scoring_mode
from keepbest.internals.torch import is_batch_norm
from keepbest.recipe.base import Recipe
from keepbest.recipe.context import WorkerContext
from keepbest.recipe.inspection import find_items, modules_of
from keepbest.state import rng
from keepbest.state.traces import Traces

BATCHES = 100


def batch_norms(recipe: Recipe) -> list[Any]:
    inner = dict.fromkeys(one for module in modules_of(find_items(recipe)) for one in module.modules())
    return [one for one in inner if is_batch_norm(one) and one.running_mean is not None]


def recompute(layers: Sequence[Any], recipe: Recipe, context: WorkerContext, batch_size: int) -> None:
    """Over the same shuffled training batches each time, through `eval_step`. A layer that they miss is left."""
    before = [(layer.momentum, *(buffer.clone() for buffer in layer.buffers(recurse=False))) for layer in layers]
    found: list[Sequence[torch.Tensor]] = [kept[1:] for kept in before]
    hooks = [layer.register_forward_pre_hook(_gather) for layer in layers]  # The step may call `eval` itself.
    try:
        with Traces(recipe).none_left(), rng.preserved(context.device):
            rng.seed_all(0, context.device)
            feed = open_feed(recipe, context, batch_size, 0)
            with (
                scoring_mode(modules_of(find_items(recipe)), context.peers),
                contextlib.closing(feed.batches()) as batches,
            ):
                for layer in layers:
                    layer.reset_running_stats()
                    layer.momentum = None
                for batch in itertools.islice(batches, BATCHES):
                    recipe.eval_step(to_device(batch, context.device))
                found = [
                    [layer.running_mean.clone(), layer.running_var.clone(), kept[-1]]
                    if layer.num_batches_tracked
                    else kept
                    for layer, kept in zip(layers, found, strict=True)
                ]
    finally:
        for hook in hooks:
            hook.remove()
        for layer, (momentum, *_), values in zip(layers, before, found, strict=True):
            layer.momentum = momentum
            for buffer, value in zip(layer.buffers(recurse=False), values, strict=False):
                buffer.copy_(value)


def _gather(layer: Any, inputs: Any) -> None:
    layer.training = True
