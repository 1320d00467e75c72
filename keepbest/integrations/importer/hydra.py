"""OmegaConf's configs inside a checkpoint, read into classes that do nothing, and from there into plain values."""

import collections
import pickle
from collections.abc import Sequence
from typing import Any, Self

from keepbest.internals.omegaconf import content_of

_TYPES = {f"builtins.{name}" for name in ("dict", "list", "tuple", "int", "float", "str", "bool", "bytes", "object")}


class _Inert:
    """It takes a pickled object's attributes, and has no code that they could reach."""

    def __new__(cls, *arguments: Any) -> Self:
        return super().__new__(cls)

    def __init__(self, *arguments: Any) -> None:
        pass


class _Node(_Inert):
    """Of OmegaConf's own classes."""


def is_part_of_a_config(name: str) -> bool:
    return name.startswith(("omegaconf.", "typing.")) or name in _TYPES


def stand_ins(names: Sequence[str]) -> list[Any]:
    """For a file's unknown classes, if OmegaConf's are among them. A structured config names the user's as types."""
    if not any(name.startswith("omegaconf.") for name in names):
        return []
    return [(type(name, (_Node if name.startswith("omegaconf.") else _Inert,), {}), name) for name in names]


def as_plain_values(value: Any, done: dict[int, Any] | None = None) -> Any:
    """Interpolations stay text. Any other object that was stood in for refuses the file, as it would have alone."""
    done = {} if done is None else done
    if isinstance(value, _Node):
        return as_plain_values(content_of(vars(value)), done)
    if isinstance(value, type) and issubclass(value, _Node):  # Lightning notes the class of the hyperparameters.
        return value.__name__
    if isinstance(value, _Inert) or (isinstance(value, type) and issubclass(value, _Inert)):
        raise pickle.UnpicklingError
    if id(value) not in done and type(value) in (dict, collections.OrderedDict, list, tuple):
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        plain = {key: as_plain_values(inner, done) for key, inner in pairs}
        done[id(value)] = type(value)(plain if isinstance(value, dict) else plain.values())
    return done.get(id(value), value)
