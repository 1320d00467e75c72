"""Objects that can give their state and take it back: anything with a `state_dict`, generators and estimators."""

import logging
import random
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from keepbest.checkpoint.estimators import estimator_state, is_estimator, load_estimator

log = logging.getLogger(__name__)

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def is_stateful(value: object) -> bool:
    if isinstance(value, type):
        return False
    if isinstance(value, GENERATORS):
        return not isinstance(value, random.SystemRandom)
    if is_estimator(value):
        return True
    try:
        return all(callable(getattr(value, method, None)) for method in ("state_dict", "load_state_dict"))
    except KeyError:  # A dict that serves its keys as attributes.
        return False


def has_state(value: object) -> bool:
    """`is_stateful` for any object at all. The class is asked first, since asking the object can run any code."""
    kind = type(value)
    return (hasattr(kind, "state_dict") or issubclass(kind, GENERATORS) or is_estimator(value)) and is_stateful(value)


def state_if_ready(item: Any) -> Any:
    """None for an object that cannot tell its state before the first step."""
    try:
        return get_state(item)
    except (AttributeError, TypeError, KeyError, NotImplementedError):
        return None


def get_state(item: Any) -> Any:
    match item:
        case torch.Generator():
            return item.get_state()
        case np.random.Generator():
            return item.bit_generator.state
        case np.random.RandomState():
            return item.get_state()
        case random.Random():
            return item.getstate()
    return estimator_state(item) if is_estimator(item) else item.state_dict()


def set_state(item: Any, state: Any) -> None:
    match item:
        case torch.Generator() if state.shape != item.get_state().shape:
            log.warning(
                "A torch.Generator was saved on another kind of device, so it is seeded anew and draws other numbers."
            )
            item.manual_seed(zlib.crc32(state.numpy().tobytes()))
        case torch.Generator() | np.random.RandomState():
            item.set_state(state)
        case np.random.Generator():
            item.bit_generator.state = state
        case random.Random():
            item.setstate(state)
        case Optimizer():
            load_optimizer(item, state)
        case _ if is_estimator(item):
            load_estimator(item, state)
        case _:
            item.load_state_dict(state)


def load_optimizer(
    optimizer: Optimizer, state: Mapping[str, Any], converted: Callable[[Any], bool] = lambda key: False
) -> None:
    """Like `load_state_dict`, which gives all state its parameter's dtype, and replaces what others may refer to.

    Here state keeps its dtype, unless `converted` says of its key that the parameter's own has changed.
    """
    groups, slots = optimizer.param_groups, optimizer.state
    optimizer.load_state_dict(dict(state))
    for stored, group in zip(state["param_groups"], optimizer.param_groups, strict=True):
        for key, parameter in zip(stored["params"], group["params"], strict=True):
            if key in state["state"] and parameter in optimizer.state and not converted(key):
                optimizer.state[parameter] = _unrounded(optimizer.state[parameter], state["state"][key])
    # A wrapper such as Lookahead shares these with the optimizer inside it.
    if optimizer.param_groups is not groups and "param_groups" in vars(optimizer):
        for old, new in zip(groups, optimizer.param_groups, strict=True):
            _refill(old, new)
        optimizer.param_groups = groups
    if optimizer.state is not slots and "state" in vars(optimizer):
        _refill(slots, optimizer.state)
        optimizer.state = slots


def _refill(old: Any, new: Any) -> None:
    if old is not new:
        old.clear()
        old.update(new)


def _unrounded(loaded: Any, stored: Any) -> Any:
    if isinstance(loaded, torch.Tensor) and isinstance(stored, torch.Tensor):
        return loaded if loaded.dtype == stored.dtype else stored.to(loaded.device)
    if isinstance(loaded, dict) and isinstance(stored, dict):
        return {key: _unrounded(value, stored[key]) if key in stored else value for key, value in loaded.items()}
    if type(loaded) in (list, tuple) and type(stored) is type(loaded) and len(loaded) == len(stored):
        return type(loaded)(map(_unrounded, loaded, stored))
    return stored if isinstance(stored, str) else loaded  # torch takes text for a sequence, and garbles it.
