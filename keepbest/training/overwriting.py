"""A changed number that `setup` has copied somewhere, and that a restore would put back as it was."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from keepbest.checkpoint.stateful import GENERATORS, is_stateful
from keepbest.errors import InputError
from keepbest.recipes.reach import Search
from keepbest.store.records import Difference
from keepbest.training.settings import flat_values

log = logging.getLogger(__name__)


def numbers_of(values: Mapping[str, Any]) -> dict[str, float]:
    """The floats in data and in the states of objects, by path."""
    plain = {path: value for path, value in values.items() if not isinstance(value, (nn.Module, *GENERATORS))}
    states = {path: Search.state_of(value) if is_stateful(value) else value for path, value in plain.items()}
    return {path: value for path, value in flat_values(states).items() if type(value) is float}


def numbers_in_items(items: Mapping[str, Any]) -> dict[str, float]:
    """Without the optimizers and schedulers, whose new settings take effect."""
    return numbers_of({f"self.{k}": item for k, item in items.items() if not isinstance(item, Optimizer | LRScheduler)})


def single_buffers(items: Mapping[str, Any]) -> dict[str, Any]:
    modules = {name: item for name, item in items.items() if isinstance(item, nn.Module)}
    buffers = {f"{name}.{key}": buffer for name, module in modules.items() for key, buffer in module.named_buffers()}
    return {path: buffer for path, buffer in buffers.items() if buffer.numel() == 1 and buffer.is_floating_point()}


def keep_new_buffers(items: Mapping[str, Any], asked: Mapping[str, float], changed: Mapping[str, Difference]) -> None:
    """One that held the old value and was made with the new is a setting, as a loss's `pos_weight` is."""
    for path, buffer in single_buffers(items).items():
        for found in changed.values():
            if _is_same(asked.get(path), found.now) and _is_same(buffer.item(), found.then):
                buffer.fill_(asked[path])
                break


def refuse_overwritten(asked: Mapping[str, float], now: Mapping[str, float], changed: Mapping[str, Difference]) -> None:
    for path, value in asked.items():
        if now.get(path) == value:
            continue
        for key, found in changed.items():
            if found.now not in (0, 1) and _is_same(value, found.now):
                raise InputError(
                    f"The new {key} would be overwritten, since it is copied to {path}, which the checkpoint holds. "
                    "Read self.params where the value is used, make any optimizer or torch scheduler an attribute of "
                    "its own, or start a new run with init_from."
                )
        if path.endswith(".lr") and path in now:
            log.warning("%s is %g, as it was saved, and not the %g that the recipe makes.", path, now[path], value)


def _is_same(first: Any, second: Any) -> bool:
    return type(first) is type(second) is float and math.isclose(first, second, rel_tol=1e-6)
