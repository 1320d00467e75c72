"""The attributes of each kind of object that count as its state, and how each is set."""

import abc
import functools
import io
import itertools
import logging
import random
import sys
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import Dataset, IterableDataset

from keepbest.distributed.wrappers import unwrap
from keepbest.internals.torch import (
    buffer_table,
    child_table,
    count_global_hooks,
    module_hooks,
    parameter_table,
    step_hooks,
    tensor_hooks,
)
from keepbest.internals.torchmetrics import gathered_names
from keepbest.state.authors import OwnCode

MISSING: Any = object()  # The value of an attribute that is not there.
HOOK = "hook "  # Hooks are attributes called "hook 1", "hook 2" and so on, which cannot be set.
WRAPPED = ""  # The attribute of a DDP or compile wrapper that holds its module.

_OF_ANY_MODULE = frozenset(vars(nn.Module())) - {"training"}
_OF_ANY_OPTIMIZER = ("state", "defaults", "step", "zero_grad")
_WITHOUT_SECRETS = (object, abc.ABC, typing.Generic, nn.Module, Dataset, IterableDataset, types.SimpleNamespace)
_PYDANTIC = "__pydantic_private__"  # Where a model keeps its private attributes.
_BOUND = (types.MethodType, types.BuiltinMethodType, functools.partial, classmethod, staticmethod)


class Variables:
    """Values that can be looked at and never set, such as the local variables of `fit`. Their names are their paths."""

    def __init__(self, read: Callable[[], Mapping[str, Any]]) -> None:
        self.read = read


def torch_settings() -> dict[str, Any]:
    return {
        "torch's global hooks": count_global_hooks(),
        "torch's default dtype": torch.get_default_dtype(),
        "torch's choice of deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
    }


def is_metric(value: object) -> bool:
    torchmetrics = sys.modules.get("torchmetrics")
    return torchmetrics is not None and issubclass(type(value), torchmetrics.Metric | torchmetrics.MetricCollection)


def is_iterator(value: object) -> bool:
    return hasattr(type(value), "__next__") and not issubclass(type(value), io.IOBase)


def is_global_generator(value: object) -> bool:
    bound: list[Any] = [random.random, np.random.random]
    return value is torch.default_generator or any(value is method.__self__ for method in bound)


class Reader:
    """Of the user's objects every attribute counts, and of a library's objects the public ones."""

    def __init__(self, own: OwnCode) -> None:
        self._own = own
        self._kinds: dict[type, bool] = {}
        self._private: dict[type, Callable[[str], bool]] = {}

    def is_own(self, kind: type) -> bool:
        if kind not in self._kinds:
            self._kinds[kind] = any(map(self._own.has, kind.__mro__))
        return self._kinds[kind]

    def attributes(self, holder: Any, *, private: bool = False) -> dict[str, Any]:
        """With `private`, a library's private attributes count too."""
        kind = type(holder)
        if kind is Variables:
            return dict(holder.read())
        if issubclass(kind, torch.Tensor):
            if not isinstance(holder, nn.Parameter):
                return {}
            # A layer may move values between itself and its weight, as an 8-bit one does with its scales.
            return self._of_object(holder) | {"requires_grad": holder.requires_grad, **self._hooks(holder)}
        if issubclass(kind, _BOUND):
            names = ("func", "args", "keywords") if issubclass(kind, functools.partial) else ("__self__", "__func__")
            return {name: getattr(holder, name) for name in names if hasattr(holder, name)}
        if issubclass(kind, type | types.FunctionType | types.ModuleType):
            return self._of_code(holder)
        if issubclass(kind, nn.Module):
            return self._of_module(holder)
        if issubclass(kind, logging.Logger):  # Through its manager, a logger holds every other.
            return {}
        if issubclass(kind, Optimizer):
            found = self._of_object(holder)
            return {name: value for name, value in found.items() if name not in _OF_ANY_OPTIMIZER} | self._hooks(holder)
        return self._of_object(holder, private)

    def _of_object(self, holder: Any, private: bool = False) -> dict[str, Any]:
        kind = type(holder)
        values = dict(object.__getattribute__(holder, "__dict__")) if kind.__dictoffset__ else {}
        for base in filter(self._own.has, kind.__mro__):
            slots = (name for name, member in vars(base).items() if isinstance(member, types.MemberDescriptorType))
            values |= {name: getattr(holder, name) for name in slots if hasattr(holder, name)}
        counts = self._counts_private(kind)
        is_model = hasattr(kind, _PYDANTIC) and self.is_own(kind)
        return ({_PYDANTIC: getattr(holder, _PYDANTIC, None)} if is_model else {}) | {
            name: value
            for name, value in values.items()
            if type(name) is str and (name[:1] != "_" or (name[:2] != "__" and (private or counts(name))))
        }

    def _of_module(self, module: nn.Module) -> dict[str, Any]:
        if (inner := unwrap(module)) is not module:
            return {WRAPPED: inner}
        if isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():
            return {}  # Its first batch will make another class of it.
        if is_metric(module):  # Its `state_dict` leaves out what it has gathered, and any network in it stays as it is.
            groups = (nn.ModuleList, nn.ModuleDict)
            children = {
                name: one for name, one in child_table(module).items() if is_metric(one) or isinstance(one, groups)
            }
            return {name: vars(module)[name] for name in gathered_names(module) if name in vars(module)} | children
        plain = {name: value for name, value in self._of_object(module).items() if name not in _OF_ANY_MODULE}
        return plain | {name: one for table in _tables(module) for name, one in table.items()} | self._hooks(module)

    def _of_code(self, code: Any) -> dict[str, Any]:
        if not self._own.has(code):
            is_wrapper = isinstance(code, types.FunctionType) and "__wrapped__" in vars(code)
            return {"__wrapped__": code.__wrapped__} if is_wrapper else {}
        found = {
            name: value
            for name, value in list(vars(code).items())
            if not name.startswith(("__", "_abc_"))
            or (isinstance(code, type) and isinstance(value, types.FunctionType))
        }
        if isinstance(code, types.FunctionType):
            cells = {name: cell.cell_contents for name, cell in _cells(code).items() if cell != types.CellType()}
            found |= cells | {"__defaults__": code.__defaults__, "__kwdefaults__": code.__kwdefaults__}
        return found

    def _counts_private(self, kind: type) -> Callable[[str], bool]:
        """Where a library's base class may have private attributes of its own, the user's class must name the rest."""
        if kind not in self._private:
            own = list(filter(self._own.has, kind.__mro__))
            others = [base for base in kind.__mro__ if base not in own and base not in _WITHOUT_SECRETS]
            if own and all(base.__module__.startswith("keepbest.") for base in others):
                self._private[kind] = lambda name: True
            else:
                self._private[kind] = set[str]().union(*map(self._own.names_in, own)).__contains__
        return self._private[kind]

    def _hooks(self, holder: Any) -> dict[str, Any]:
        """Libraries hook modules and optimizers for their own ends, so there only the user's hooks count."""
        hooks: Iterator[Any]
        if isinstance(holder, torch.Tensor):
            hooks = (hook for hook in tensor_hooks(holder) if not _is_keepbests(hook))
        elif isinstance(holder, Optimizer):
            patches = (vars(holder)[name] for name in ("step", "zero_grad") if name in vars(holder))
            hooks = filter(self._own.has, itertools.chain(step_hooks(holder), patches))
        else:
            hooks = filter(self._own.has, module_hooks(holder))
        return {f"{HOOK}{number}": hook for number, hook in enumerate(hooks, 1)}


def can_set(holder: Any, name: str) -> bool:
    return not (name.startswith(HOOK) or name == WRAPPED or isinstance(holder, (Variables, *_BOUND)))


def set_attribute(holder: Any, name: str, value: Any) -> None:
    """No code of the holder's runs, so a frozen dataclass takes the value too. `MISSING` removes the attribute."""
    tables = [table for table in _tables(holder) if name in table] if isinstance(holder, nn.Module) else []
    if isinstance(holder, types.FunctionType) and name in _cells(holder):
        holder, name = _cells(holder)[name], "cell_contents"
    owner: Any = type if isinstance(holder, type) else object
    if value is MISSING and tables:
        del tables[0][name]
    elif value is MISSING:
        if hasattr(holder, name) and (not hasattr(holder, "__dict__") or name in vars(holder)):
            owner.__delattr__(holder, name)
    elif tables:
        tables[0][name] = value
    else:
        owner.__setattr__(holder, name, value)


def _tables(module: nn.Module) -> list[dict[str, Any]]:
    return [child_table(module), parameter_table(module), buffer_table(module)]


def _cells(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _is_keepbests(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("keepbest.distributed.")
