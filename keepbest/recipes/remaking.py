"""Describing a value that is not data, so that a resume can make it again. No description names code to import."""

import datetime
import decimal
import enum
import fractions
import types
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from keepbest.checkpoint.stateful import is_stateful
from keepbest.recipes.reach import ATOMS, CONTAINERS, Spot

_FROM_TEXT: dict[type, Callable[[str], Any]] = {
    datetime.datetime: datetime.datetime.fromisoformat,
    datetime.date: datetime.date.fromisoformat,
    datetime.time: datetime.time.fromisoformat,
    decimal.Decimal: decimal.Decimal,
    fractions.Fraction: fractions.Fraction,
    uuid.UUID: uuid.UUID,
}


class UnstorableError(Exception):
    pass


def described(value: Any, homes: Mapping[int, str], is_own: Callable[[str], bool]) -> list[Any]:
    """From data, the user's own classes, and the objects that were at `homes` from the start."""

    def of(value: Any) -> list[Any]:
        if type(value) in _FROM_TEXT:
            return ["text", type(value).__name__, str(value)]
        if type(value) is datetime.timedelta:
            return ["duration", value.days, value.seconds, value.microseconds]
        if id(value) in homes:
            return ["at", homes[id(value)]]
        if isinstance(value, enum.Enum):
            return ["member", of(type(value)), value.name]
        if isinstance(value, types.MethodType):
            return ["method", of(value.__func__), of(value.__self__)]
        if isinstance(value, (*ATOMS, torch.Tensor, np.ndarray)) and not isinstance(value, nn.Parameter):
            return ["data", value]
        if type(value) in (list, tuple):
            return [type(value).__name__, [of(inner) for inner in value]]
        if type(value) is dict:
            return ["dict", [[of(key), of(inner)] for key, inner in value.items()]]
        if type(value) in CONTAINERS:
            return ["data", value]
        plain = all(base is object or is_own(base.__module__) for base in type(value).__mro__)
        if not plain or not hasattr(value, "__dict__") or is_stateful(value):
            raise UnstorableError
        return ["object", of(type(value)), of(dict(vars(value)))]

    return of(value)


def rebuilt(description: list[Any], spots: Mapping[str, Spot]) -> Any:
    """A KeyError says that something which it refers to is not there."""
    match description:
        case ["at", path]:
            return spots[path].value
        case ["text", kind, text]:
            return {found.__name__: read for found, read in _FROM_TEXT.items()}[kind](text)
        case ["duration", *parts]:
            return datetime.timedelta(*parts)
        case ["member", kind, name]:
            return rebuilt(kind, spots)[name]
        case ["method", function, owner]:
            return types.MethodType(rebuilt(function, spots), rebuilt(owner, spots))
        case ["list" | "tuple" as kind, parts]:
            return (list if kind == "list" else tuple)(rebuilt(part, spots) for part in parts)
        case ["dict", pairs]:
            return {rebuilt(key, spots): rebuilt(value, spots) for key, value in pairs}
        case ["object", kind, attributes]:
            made = object.__new__(rebuilt(kind, spots))
            vars(made).update(rebuilt(attributes, spots))
            return made
    return description[1]
