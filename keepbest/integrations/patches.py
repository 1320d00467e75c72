"""Changes to a trainer where it calls no callback, or loads an optimizer wrongly."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from keepbest.distributed.shards import is_sharded
from keepbest.distributed.wrappers import parameter_names


@contextlib.contextmanager
def replaced(owner: Any, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Give an object or a class another method for a while. Keras's own `__setattr__` would track the method."""
    assign, delete = (setattr, delattr) if isinstance(owner, type) else (object.__setattr__, object.__delattr__)
    own = vars(owner).get(name)
    assign(owner, name, method)
    try:
        yield
    finally:
        if own is None:
            delete(owner, name)
        else:
            assign(owner, name, own)


def followed(owner: Any, name: str, then: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """For a while, each call of an object's method that returns is followed by `then`."""
    usual = getattr(owner, name)

    def method(*args: Any, **kwargs: Any) -> Any:
        result = usual(*args, **kwargs)
        then()
        return result

    return replaced(owner, name, method)


def names_in(optimizer: Any, model: nn.Module) -> list[str | None]:
    """The names of an optimizer's parameters, in its own order."""
    names = parameter_names({"model": model})
    return [names.get(id(parameter)) for group in optimizer.param_groups for parameter in group["params"]]


def mend(optimizer: Any, model: nn.Module, stored: Mapping[str, Any], stored_names: Sequence[Any] | None) -> None:
    """torch's `load_state_dict` deals state out by position, and rounds it to each parameter's dtype."""
    keys = [key for group in stored.get("param_groups", ()) for key in group["params"]]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if len(keys) != len(parameters) or any(map(is_sharded, parameters)):
        return
    names = names_in(optimizer, model)
    by_name = dict(zip(stored_names or (), keys, strict=False))
    own_keys = [by_name[name] for name in names] if None not in names and set(names) == set(by_name) else keys
    loaded = {key: optimizer.state.pop(p) for key, p in zip(keys, parameters, strict=True) if p in optimizer.state}
    for key, parameter in zip(own_keys, parameters, strict=True):
        if key in loaded:
            optimizer.state[parameter] = slots = loaded[key]
            for name, value in stored["state"].get(key, {}).items():
                if isinstance(value, torch.Tensor) and getattr(slots.get(name), "dtype", value.dtype) != value.dtype:
                    slots[name] = value.to(slots[name].device)
