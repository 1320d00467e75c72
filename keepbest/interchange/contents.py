"""Making sense of what a foreign checkpoint holds."""

import argparse
import numbers
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from keepbest.tensors.items import Detached, State

_MODEL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "net", "network", "module", "weights")
_STEP_KEYS = ("global_step", "step", "steps", "iteration", "iter", "iter_num", "num_updates")
_NOT_SCORES = re.compile(r"(^|_)(epochs?|steps?|iter|iterations?|seed|lr|learning_rate|best|size|version|rank)(_|$)")


@dataclass
class Contents:
    """One checkpoint. Whatever its source does not say is None or empty."""

    items: dict[str, Any] = field(default_factory=dict)
    step: int | None = None
    epoch: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    params: dict[str, Any] | None = None

    @property
    def has_weights(self) -> bool:
        return any(
            isinstance(item, torch.nn.Module) or getattr(item, "kind", "") == "module" for item in self.items.values()
        )

    def take_facts(self, values: Mapping[str, Any]) -> None:
        """The step, epoch and scores among plain values."""
        plain = {key: float(value) for key, value in values.items() if isinstance(key, str) and _is_number(value)}
        whole = {key: int(value) for key, value in plain.items() if value.is_integer() and value >= 0}
        self.step = next((whole[key] for key in _STEP_KEYS if key in whole), self.step)
        self.epoch = whole.get("epoch", self.epoch)
        self.metrics |= {key: value for key, value in plain.items() if not _NOT_SCORES.search(key)}


def interpret(value: Any, name: str = "model", file_name: str = "") -> Contents:
    """A bare or nested state dict, or a Lightning checkpoint. `name` is for what has none of its own."""
    found = Contents()
    if _is_optimizer(value):
        found.items[name] = _optimizer(value)
    elif isinstance(value, tuple | list) and any(map(_is_weights, value)):
        return interpret({f"part{position}": inner for position, inner in enumerate(value)})
    elif _is_weights(value):
        found.items[name] = Detached("module", without_prefixes(value))
    elif isinstance(value, Mapping):
        rest = _take_items(found, value, "")
        if "pytorch-lightning_version" in value:
            _take_lightning_facts(found, rest, file_name)
        else:
            found.take_facts({**(rest["metrics"] if isinstance(rest.get("metrics"), Mapping) else {}), **rest})
        modules = [key for key, item in found.items.items() if item.kind == "module"]
        main = next((key for key in _MODEL_KEYS if key in modules), modules[0] if len(modules) == 1 else None)
        if main is not None:
            found.items = {name if key == main else key: item for key, item in found.items.items()}
        if rest:
            found.items["extra"] = State(**{str(key): _plain(inner) for key, inner in rest.items()})
    return found


def without_prefixes(weights: Mapping[str, Any]) -> dict[str, Any]:
    """Only the keys are left to go by. DDP's "module." goes if every key has it; compile's "_orig_mod." anywhere."""
    plain = {re.sub(r"(^|(?<=\.))_orig_mod\.", "", key): value for key, value in weights.items()}
    while all(key.startswith("module.") for key in plain):
        plain = {key.removeprefix("module."): value for key, value in plain.items()}
    return plain


def _take_items(found: Contents, values: Mapping[Any, Any], prefix: str) -> dict[Any, Any]:
    """Returns what is left."""
    rest: dict[Any, Any] = {}
    for key, inner in values.items():
        name = prefix + (str(key) if key in _MODEL_KEYS else re.sub(r"_(state_dict|state|sd)$", "", str(key)))
        if _is_weights(inner):
            found.items[name] = Detached("module", without_prefixes(inner))
        elif _is_optimizer(inner):
            found.items[name] = _optimizer(inner)
        elif key == "optimizer_states" and isinstance(inner, list) and all(map(_is_optimizer, inner)):
            found.items |= {f"optimizer{position or ''}": _optimizer(one) for position, one in enumerate(inner)}
        elif isinstance(inner, Mapping) and any(map(_is_weights, inner.values())):
            rest |= _take_items(found, inner, f"{name}_" if found.items else "")
        else:
            rest[key] = inner
    return rest


def _take_lightning_facts(found: Contents, rest: Mapping[str, Any], file_name: str) -> None:
    found.step, found.epoch = rest.get("global_step"), rest.get("epoch", -1) + 1 or None
    found.params = _plain(rest.get("hyper_parameters"))
    for state in (rest.get("callbacks") or {}).values():
        # Not `current_score`, which is that of the last checkpoint to make the top k, and maybe not of this one.
        kept = state.get("best_k_models", {}) if isinstance(state, Mapping) and state.get("monitor") else {}
        for path, score in kept.items():
            if Path(path).name == file_name or re.search(rf"step={found.step}\b", Path(path).name):
                found.metrics[state["monitor"]] = float(score)


def _is_weights(value: Any) -> bool:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        return False
    tensors = [inner for key, inner in value.items() if not key.endswith("_extra_state")]
    return all(isinstance(inner, torch.Tensor) for inner in tensors) and any(inner.ndim for inner in tensors)


def _is_optimizer(value: Any) -> bool:
    return isinstance(value, Mapping) and {"state", "param_groups"} <= set(value)


def _optimizer(state: Mapping[str, Any]) -> Detached:
    """Its parameters have positions and no names."""
    groups = [{**group, "params": [f"#{index}" for index in group["params"]]} for group in state["param_groups"]]
    return Detached(
        "optimizer", {"state": {f"#{k}": dict(v) for k, v in state["state"].items()}, "param_groups": groups}
    )


def _is_number(value: Any) -> bool:
    return (isinstance(value, numbers.Real) and not isinstance(value, bool)) or (
        isinstance(value, torch.Tensor) and value.ndim == 0
    )


def _plain(value: Any) -> Any:
    if isinstance(value, argparse.Namespace):
        value = vars(value)
    return {key: _plain(inner) for key, inner in value.items()} if isinstance(value, Mapping) else value
