"""Noticing a module that is trained in evaluation mode, as one from `from_pretrained` is unless told otherwise."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from keepbest.distributed.wrappers import unwrap
from keepbest.errors import listing
from keepbest.internals.torch import is_batch_norm

log = logging.getLogger(__name__)


def warn_of_evaluation_mode(items: Mapping[str, Any]) -> None:
    """The mode is never changed, since it may be meant. A single layer in it, such as a frozen BatchNorm, is."""
    groups = (group for item in items.values() if isinstance(item, Optimizer) for group in item.param_groups)
    trained = {id(parameter) for group in groups for parameter in group["params"] if parameter.requires_grad}

    def asleep(path: str, module: nn.Module) -> Iterator[str]:
        module = unwrap(module)
        if module.training:
            for name, child in module.named_children():
                yield from asleep(f"{path}.{name}", child)
        elif any(id(parameter) in trained for parameter in module.parameters()):
            inside = [inner for inner in module.modules() if not inner.training and _minds_the_mode(inner)]
            if any(inner is not module or _drops(inner) for inner in inside):
                yield path

    modules = {name: item for name, item in items.items() if isinstance(item, nn.Module)}
    if found := [path for name, module in modules.items() for path in asleep(f"self.{name}", module)]:
        log.warning(
            "%s is being trained in evaluation mode, as from_pretrained leaves a model, so its dropout is off and any "
            "batch statistics stand still. Unless that is meant, call .train() on it in setup, under a new run name.",
            listing(found, 3),
        )


def _minds_the_mode(module: nn.Module) -> bool:
    return _drops(module) or is_batch_norm(module)


def _drops(module: nn.Module) -> bool:
    by_class = "drop" in type(module).__name__.lower()
    rates = (rate for name, rate in vars(module).items() if by_class or "drop" in name)
    return any(isinstance(rate, float) and rate > 0 for rate in rates)
