"""The scales of bitsandbytes' layers, which are in a state dict and which `load_state_dict` does not put back.

A 4-bit layer never takes them, and an 8-bit layer only until its first batch.
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from keepbest.errors import InputError


@dataclass(frozen=True)
class Quantized:
    """A layer whose weight means nothing without its scales."""

    layer: Any
    weight: str  # The weight's name in the state dict.
    scales: tuple[str, ...]  # The names of the entries that describe the weight.

    def load_scales(self, state: Mapping[str, Any], what: str) -> None:
        weight = self.layer.weight
        if (live := getattr(weight, "quant_state", None)) is None:
            (self.layer.state.SCB if weight.SCB is None else weight.SCB).copy_(state[self.scales[0]])
            return
        stored = live.from_dict({name.removeprefix(self.weight): state[name] for name in self.scales}, weight.device)
        if stored.shape != live.shape:
            raise InputError(
                f"{what} does not fit this model. {self.weight} is packed from a matrix of {list(stored.shape)}, and "
                f"here from one of {list(live.shape)}."
            )
        # The layer holds this object too. Like any other weight, this one keeps the dtype that it has here.
        vars(live).update(vars(stored), dtype=live.dtype)


def quantized_layers(module: nn.Module, state: Mapping[str, Any]) -> list[Quantized]:
    """`state` is the module's own state dict."""
    if (library := sys.modules.get("bitsandbytes")) is None:
        return []
    found = []
    for path, layer in module.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        if isinstance(layer, library.nn.Linear8bitLt):
            scales = [f"{prefix}SCB"]
        elif isinstance(layer, library.nn.Linear4bit) and getattr(layer.weight, "quant_state", None) is not None:
            scales = [f"{prefix}weight.{name}" for name in layer.weight.quant_state.as_dict(packed=True)]
        else:
            continue
        if all(name in state for name in scales):
            found.append(Quantized(layer, f"{prefix}weight", tuple(scales)))
    return found
