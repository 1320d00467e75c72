"""Making sense of what a foreign checkpoint holds."""

import argparse
import contextlib
import itertools
import math
import numbers
import re
import sys
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from keepbest.checkpoint.items import Detached, State
from keepbest.errors import InputError, listing
from keepbest.internals.torch import is_extra_state, uncompiled_key

_MODEL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "net", "network", "module", "weights")
_STEP_KEYS = ("global_step", "step", "steps", "iteration", "iter", "iter_num", "num_updates")
_PARAMETER = re.compile(r"(^|\.)(weight|bias)$|[a-z_]\.[a-z_\d]")
_FACT = re.compile(r"loss|acc|score|metric|best|epoch|step|iter|^val|^lr$")
_NOT_SCORES = re.compile(r"(^|_)(epochs?|steps?|iter|iterations?|seed|lr|learning_rate|best|size|version|rank)(_|$)")


@dataclass
class Contents:
    """One checkpoint. Whatever its source does not say is None or empty."""

    items: dict[str, Any] = field(default_factory=dict)
    step: int | None = None
    epoch: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    numbers: dict[str, float] = field(default_factory=dict)  # All that it holds, which are scores only when named.
    params: dict[str, Any] | None = None
    left_out: list[Path] = field(default_factory=list)  # Files that may hold weights, and were not read.

    @property
    def has_weights(self) -> bool:
        return any(
            isinstance(item, torch.nn.Module) or getattr(item, "kind", "") == "module" for item in self.items.values()
        )

    def take_facts(self, values: Mapping[str, Any]) -> None:
        """The step, epoch and scores among plain values."""
        plain = {key: float(value) for key, value in values.items() if isinstance(key, str) and _is_number(value)}
        whole = {key: int(value) for key, value in plain.items() if value.is_integer() and 0 <= value < 10**18}
        self.step = next((whole[key] for key in _STEP_KEYS if key in whole), self.step)
        self.epoch = whole.get("epoch", self.epoch)
        self.metrics |= {key: value for key, value in plain.items() if not _NOT_SCORES.search(key)}
        self.numbers |= numbers_in(values)

    def scores(self, metric: str | None) -> dict[str, float] | None:
        """None if it lacks the metric. A number goes by its dotted path, or by its own name if no other has that."""
        if metric is None or metric in self.metrics:
            return self.metrics
        paths = [metric] if metric in self.numbers else [path for path in self.numbers if path.endswith(f".{metric}")]
        if len(paths) > 1:
            raise InputError(f'Several numbers are called "{metric}": {listing(paths)}. Name one in full.')
        return self.metrics | {metric: self.numbers[paths[0]]} if paths else None


def numbers_in(values: Mapping[Any, Any], prefix: str = "") -> dict[str, float]:
    found: dict[str, float] = {}
    for key, value in values.items():
        inner = vars(value) if isinstance(value, argparse.Namespace) else value
        if isinstance(inner, Mapping) and prefix.count(".") < 4:
            found |= numbers_in(inner, f"{prefix}{key}.")
        elif _is_number(value) or (isinstance(value, torch.Tensor | np.ndarray) and math.prod(value.shape) == 1):
            with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
                found[f"{prefix}{key}"] = float(value.item() if hasattr(value, "item") else value)
    return found


def interpret(value: Any, name: str = "model", file_name: str = "") -> Contents:
    """A bare or nested state dict, or a Lightning checkpoint. `name` is for what has none of its own."""
    found = Contents()
    if _is_optimizer(value):
        found.items[name] = _optimizer(value)
    elif isinstance(value, tuple | list) and any(map(is_weights, value)):
        return interpret({f"part{position}": inner for position, inner in enumerate(value)})
    elif is_weights(value):
        found.items[name] = Detached("module", without_prefixes(value))
    elif isinstance(value, Mapping):
        rest = _take_items(found, value, "")
        if "pytorch-lightning_version" in value:
            _take_lightning_facts(found, rest, file_name)
            found.numbers = numbers_in(rest)
        else:
            found.take_facts({**(rest["metrics"] if isinstance(rest.get("metrics"), Mapping) else {}), **rest})
        modules = [key for key, item in found.items.items() if item.kind == "module"]
        main = next((key for key in _MODEL_KEYS if key in modules), modules[0] if len(modules) == 1 else None)
        if main is not None:
            put(found.items, name, found.items.pop(main))
        if rest:
            found.items[free_name("extra", found.items)] = State(**{key: _plain(v) for key, v in rest.items()})
    elif value is not None:
        found.items["extra"] = State(**{name: _plain(value)})
    return found


def free_name(name: str, taken: Container[str]) -> str:
    return next(free for n in itertools.count(1) if (free := f"{name}_{n}" if n > 1 else name) not in taken)


def put(values: dict[str, Any], name: str, value: Any) -> None:
    """What had this name before moves to another."""
    if name in values:
        values[free_name(name, values)] = values[name]
    values[name] = value


def without_prefixes(weights: Mapping[str, Any]) -> dict[str, Any]:
    """Only the keys are left to go by. DDP's "module." goes if every key has it; compile's "_orig_mod." anywhere."""
    plain: dict[str, Any] = {}
    for key, value in weights.items():
        short = uncompiled_key(key)
        rival = weights.get(short, plain.get(short, value))
        if rival is value or (isinstance(rival, torch.Tensor) and same_tensor(rival, value)):
            plain[short] = value
        else:
            plain[key] = value  # Another tensor has the short name.
    while plain and all(key.startswith("module.") for key in plain):
        plain = {key.removeprefix("module."): value for key, value in plain.items()}
    return plain


def same_tensor(first: torch.Tensor, second: Any) -> bool:
    return isinstance(second, torch.Tensor) and first.dtype == second.dtype and torch.equal(first, second)


def _take_items(found: Contents, values: Mapping[Any, Any], prefix: str, own_name: str = "model") -> dict[str, Any]:
    """Returns what is left."""
    rest: dict[str, Any] = {}
    if loose := _loose_weights(values, own_name in _MODEL_KEYS):
        put(found.items, own_name, Detached("module", without_prefixes(loose)))
    for key, inner in values.items():
        if key in loose:
            continue
        name = prefix + (str(key) if key in _MODEL_KEYS else re.sub(r"_(state_dict|state|sd)$", "", str(key)))
        if is_weights(inner):
            put(found.items, name, Detached("module", without_prefixes(inner)))
        elif _is_optimizer(inner):
            put(found.items, name, _optimizer(inner))
        elif key == "optimizer_states" and isinstance(inner, list) and all(map(_is_optimizer, inner)):
            for position, one in enumerate(inner):
                put(found.items, f"optimizer{position or ''}", _optimizer(one))
        elif isinstance(inner, Mapping) and (
            any(map(is_weights, inner.values())) or _loose_weights(inner, name in _MODEL_KEYS)
        ):
            for left, value in _take_items(found, inner, f"{name}_" if found.items else "", name).items():
                rest[free_name(left, {*rest, *values})] = value
        else:
            put(rest, str(key), inner)
    return rest


def _loose_weights(values: Mapping[Any, Any], expected: bool) -> dict[str, Any]:
    """Weights that lie among other values, as after `state_dict["epoch"] = 3`. Their names may give them away."""
    tensors = {k: v for k, v in values.items() if isinstance(k, str) and isinstance(v, torch.Tensor)}
    named = any(_PARAMETER.search(key) and tensor.ndim for key, tensor in tensors.items())
    alone = expected and not any(isinstance(inner, Mapping) for inner in values.values())
    if not (named or (alone and any(tensor.ndim and tensor.is_floating_point() for tensor in tensors.values()))):
        return {}
    return {
        key: value
        for key, value in values.items()
        if (key in tensors and (value.ndim or not _FACT.search(key) or "." in key)) or is_extra_state(str(key))
    }


def _take_lightning_facts(found: Contents, rest: Mapping[str, Any], file_name: str) -> None:
    found.step, found.epoch = rest.get("global_step"), rest.get("epoch", -1) + 1 or None
    if not all(
        count is None or (isinstance(count, int) and 0 <= count < 10**18) for count in (found.step, found.epoch)
    ):
        raise ValueError("global_step and epoch must be counts")
    found.params = _plain(rest.get("hyper_parameters"))
    for state in (rest.get("callbacks") or {}).values():
        # Not `current_score`, which is that of the last checkpoint to make the top k, and maybe not of this one.
        kept = state.get("best_k_models", {}) if isinstance(state, Mapping) and state.get("monitor") else {}
        for path, score in kept.items():
            if Path(path).name == file_name or re.search(rf"step={found.step}\b", Path(path).name):
                found.metrics[state["monitor"]] = float(score)


def is_weights(value: Any) -> bool:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        return False
    tensors = [inner for key, inner in value.items() if not is_extra_state(key)]
    return all(isinstance(inner, torch.Tensor) for inner in tensors) and any(inner.ndim for inner in tensors)


def _is_optimizer(value: Any) -> bool:
    return isinstance(value, Mapping) and {"state", "param_groups"} <= set(value)


def _optimizer(state: Mapping[str, Any]) -> Detached:
    """Its parameters have positions and no names."""
    groups = [{**group, "params": [f"#{index}" for index in group["params"]]} for group in state["param_groups"]]
    slots = {f"#{index}": dict(values) for index, values in state["state"].items()}
    return Detached("optimizer", {**state, "state": slots, "param_groups": groups})


def _is_number(value: Any) -> bool:
    return (isinstance(value, numbers.Real) and not isinstance(value, bool) and fits_a_float(value)) or (
        isinstance(value, torch.Tensor) and value.ndim == 0
    )


def fits_a_float(number: object) -> bool:
    return not isinstance(number, int) or abs(number) <= sys.float_info.max


def _plain(value: Any) -> Any:
    if isinstance(value, argparse.Namespace):
        value = vars(value)
    return {key: _plain(inner) for key, inner in value.items()} if isinstance(value, Mapping) else value
