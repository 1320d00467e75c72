"""Where each value came from, and validation errors that point there."""

import typing
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from keepbest.errors import InputError, listing
from keepbest.system import secrets

Model = TypeVar("Model", bound=BaseModel)
_MAX_PROBLEMS = 6


class Origin(BaseModel, frozen=True):
    label: str  # "config.yaml:7", or "override".
    folder: str  # What a relative path in the value starts from.


Origins = Mapping[str, Origin]  # By dotted key; "" is the whole document.


def origin_of(origins: Origins, key: str) -> Origin:
    while key not in origins and key:
        key = key.rpartition(".")[0]
    return origins.get(key) or Origin(label="config", folder=str(Path.cwd()))


def validate(model: type[Model], values: Mapping[str, Any], origins: Origins, prefix: str = "") -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        found = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        lines = list(dict.fromkeys(_describe(problem, model, origins, prefix) for problem in found))
        more = [f"... and {len(lines) - _MAX_PROBLEMS} more."] if len(lines) > _MAX_PROBLEMS else []
        raise InputError("\n".join(lines[:_MAX_PROBLEMS] + more)) from None


def _describe(problem: Mapping[str, Any], model: type[BaseModel], origins: Origins, prefix: str) -> str:
    key = ".".join([*filter(None, [prefix]), *map(str, problem["loc"])])
    label = origin_of(origins, key).label
    if problem["type"] == "extra_forbidden":
        return f'{label}: unknown key "{key[:100]}". {_likely_key(key, list(_keys(model, prefix)), prefix)}'
    if problem["type"] == "missing":
        return f'{label}: "{key}" is missing, and has no default.'
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ").rstrip(".")
    if problem["type"] == "value_error" and not message.startswith("should"):
        return f"{label}: {key + ': ' if key else ''}{message}."
    if problem["type"] in ("model_type", "dict_type"):
        message = "should be a mapping of keys to values"
    advice = (
        " Put it in quotes." if problem["type"] == "string_type" and isinstance(problem["input"], int | float) else ""
    )
    found = secrets.hide(problem["input"], key) if isinstance(problem["input"], str) else problem["input"]
    return f"{label}: {key} {message[0].lower()}{message[1:]}, not {secrets.redact(repr(found)):.80}.{advice}"


def _likely_key(key: str, known: list[str], prefix: str) -> str:
    parent, _, name = key.rpartition(".")
    siblings = [other.rpartition(".")[2] for other in known if other.rpartition(".")[0] == parent]
    if key in known:
        return f'In a file, nest it: "{parent}:" and below that, indented, "{name}:".'
    elsewhere = sorted((other for other in known if other.rpartition(".")[2] == name), key=lambda k: k.count("."))
    if elsewhere:
        return f'It belongs at "{elsewhere[0]}".'
    if close := get_close_matches(name.lower(), siblings, n=1, cutoff=0.7):
        return f'Did you mean "{f"{parent}.{close[0]}".lstrip(".")}"?'
    if not parent and not prefix and "params" in siblings:
        return f'A parameter of the recipe belongs at "params.{name[:100]}".'
    return f"Known keys there: {listing(siblings, 20)}."


def _keys(model: type[BaseModel], prefix: str) -> Iterator[str]:
    for name, field in model.model_fields.items():
        key = f"{prefix}.{name}" if prefix else name
        yield key
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel) and key.count(".") < 4:
                yield from _keys(kind, key)
