"""The parameters of somebody's own loop as JSON, whatever kind of object holds them."""

import argparse
import contextlib
import dataclasses
import inspect
import json
import math
import os
import re
import sys
from collections.abc import Mapping, Sequence, Set
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel

from keepbest.config.limits import MAX_DEPTH
from keepbest.errors import InputError
from keepbest.store.documents import checksum, storable
from keepbest.system.secrets import is_secret

_MAX_ELEMENTS = 10_000  # A larger array is data, and is recorded as its own abridged text.
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_OF_THE_MOMENT = re.compile(r"\$\{(now|hydra):")  # These are new at every start.
_NUMBER = re.compile(r"[-+]?\d{0,9}(\.\d*)?([eE][-+]?\d+)?")
_VARIABLE = re.compile(r"\$\{(?:oc\.)?env:\s*['\"]?(\w+)")


def as_recorded(params: object) -> dict[str, Any]:
    """The same for equal settings in any process, so that a resume can compare them."""
    fields = _fields(params)
    if fields is None and isinstance(params, list | tuple) and all(_is_pair(entry) for entry in params):
        fields = dict(params)
    if fields is None and not isinstance(params, str):
        fields = _attributes(params) or None
    if fields is None:
        raise InputError(
            f"params is a {type(params).__name__}. Give values by name: a dict, a dataclass or a config object."
        )
    return {_key(name): _plain(value, (id(params),)) for name, value in fields.items()}


def _plain(value: Any, holders: tuple[int, ...]) -> Any:
    if isinstance(value, str):
        return storable(str.__str__(value))
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else json.dumps(value)
    if id(value) in holders or (len(holders) > 2 * MAX_DEPTH and not isinstance(value, dict | list | tuple)):
        return f"<{type(value).__name__}>"
    holders = (*holders, id(value))
    if inspect.isroutine(value) or (isinstance(value, type) and not _only_holds_values(value)):
        return f"{value.__module__}.{value.__qualname__}" if hasattr(value, "__module__") else value.__qualname__
    if isinstance(getattr(type(value), "shape", None), property) or hasattr(type(value), "tolist"):
        small = hasattr(value, "tolist") and math.prod(getattr(value, "shape", ())) <= _MAX_ELEMENTS
        listed = value.tolist() if small else value
        return _text(value) if type(listed) is type(value) else _plain(listed, holders)
    if _is_omegaconf(value) and isinstance(value, Sequence):
        return [_plain(inner, holders) for inner in _resolved(value).values()]
    if (fields := _fields(value)) is not None:
        return {_key(name): _plain(inner, holders) for name, inner in fields.items()}
    if isinstance(value, Set):
        members = [_plain(inner, holders) for inner in value]
        numeric = all(isinstance(member, int | float) for member in members)
        return sorted(members) if numeric else sorted(members, key=json.dumps)
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray | range):
        return [_plain(inner, holders) for inner in value]
    if (isinstance(value, type) or str(value) == object.__repr__(value)) and (fields := _attributes(value)):
        return {name: _plain(inner, holders) for name, inner in fields.items()}
    return _text(value)


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """Of an object that is made to hold values by name. A field that its `repr` hides may be a secret."""
    if isinstance(value, type):
        return None
    if isinstance(value, Mapping):
        return _resolved(value) if _is_omegaconf(value) else value
    if isinstance(value, BaseModel):
        hidden = {name for name, field in type(value).model_fields.items() if not field.repr or field.exclude}
        return {name: inner for name, inner in value if name not in hidden}
    if callable(getattr(type(value), "to_dict", None)):  # As in transformers, where it masks tokens.
        return dict(value.to_dict())
    declared = (
        dataclasses.fields(value) if dataclasses.is_dataclass(value) else getattr(type(value), "__attrs_attrs__", None)
    )
    if declared is not None:
        return {field.name: getattr(value, field.name, None) for field in declared if field.repr}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    return vars(value) if isinstance(value, argparse.Namespace | SimpleNamespace) else None


def _attributes(value: Any) -> dict[str, Any]:
    """The public ones, with those of its class, as in `class Config: lr = 0.1`."""
    found: dict[str, Any] = {}
    for owner in reversed(value.__mro__ if isinstance(value, type) else type(value).__mro__):
        found |= {name: getattr(value, name, None) for name, inner in vars(owner).items() if _is_value(inner)}
    if not isinstance(value, type):
        found |= getattr(value, "__dict__", {})
    return {name: inner for name, inner in found.items() if not name.startswith("_")}


def _is_value(attribute: object) -> bool:
    return inspect.ismemberdescriptor(attribute) or not hasattr(type(attribute), "__get__")


def _only_holds_values(kind: type) -> bool:
    methods = (inner for inner in vars(kind).values() if inspect.isroutine(inner))
    return kind.__bases__ == (object,) and not any(methods) and bool(_attributes(kind))


def _is_omegaconf(value: object) -> bool:
    module = sys.modules.get("omegaconf")
    return module is not None and bool(module.OmegaConf.is_config(value))


def _resolved(config: Any, outer: Mapping[str, str] | None = None) -> dict[Any, Any]:
    """An OmegaConf container's entries. A missing one stays as written, and so does a nested one of the moment.

    Text from the environment may be a secret, so the variable's name stands for it. `outer` holds those variables.
    At the top level four check digits go with it, which show a resume that it has changed, and little else.
    """
    omegaconf = sys.modules["omegaconf"]
    written = omegaconf.OmegaConf.to_container(config, resolve=False)
    texts = {name: text for name in _VARIABLE.findall(str(written)) if (text := os.environ.get(name))}
    variables = {name: text for name, text in texts.items() if not _NUMBER.fullmatch(text)} if outer is None else outer
    entries = dict(written if isinstance(written, dict) else enumerate(written))
    for key, text in entries.items():
        if outer is not None and isinstance(text, str) and _OF_THE_MOMENT.search(text):
            continue
        with contextlib.suppress(omegaconf.errors.OmegaConfBaseException):
            entries[key] = value = config[key]
            if _is_omegaconf(value):
                inner = _resolved(value, variables)
                entries[key] = inner if isinstance(value, Mapping) else list(inner.values())
            elif isinstance(text, str) and "${" in text:
                for name in sorted(variables, key=lambda name: -len(variables[name])):
                    if variables[name] in str(entries[key]):
                        is_compared = outer is None and not any(
                            is_secret(str(one), variables[name]) for one in (key, name)
                        )
                        digits = f" {checksum([storable(variables[name]).encode()])[:4]}" if is_compared else ""
                        entries[key] = str(entries[key]).replace(variables[name], f"${{oc.env:{name}{digits}}}")
    return entries


def _key(name: object) -> str:
    plain = _plain(name, ())
    return plain if isinstance(plain, str) else json.dumps(plain)


def _is_pair(entry: object) -> bool:
    return isinstance(entry, list | tuple) and len(entry) == 2


def _text(value: object) -> str:
    return storable(_ADDRESS.sub("", str(value)))
