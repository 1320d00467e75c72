"""Where each value came from, and validation errors that point there."""

import contextlib
import copy
import typing
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from keepbest.config.values import BlockError
from keepbest.errors import InputError, listing
from keepbest.system import secrets

Model = TypeVar("Model", bound=BaseModel)
_MAX_PROBLEMS = 6


class Origin(BaseModel, frozen=True):
    label: str  # "config.yaml:7", or "override".
    folder: str  # What a relative path in the value starts from.
    rank: int = 0  # A config's is higher than its bases', and an override's is the highest.
    removes: bool = False  # The value is a null in place of a base's value.


Origins = Mapping[str, Origin]  # By dotted key; "" is the whole document.


def origin_of(origins: Origins, key: str) -> Origin:
    while key not in origins and key:
        key = key.rpartition(".")[0]
    return origins.get(key) or Origin(label="config", folder=str(Path.cwd()))


@contextlib.contextmanager
def blaming(origin: Origin) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{origin.label}: {error}") from None


def validate(model: type[Model], values: Mapping[str, Any], origins: Origins, prefix: str = "") -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        if (rest := _without_removed(values, error, origins, prefix)) is not None:
            return validate(model, rest, origins, prefix)
        found = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        lines = list(dict.fromkeys(_describe(problem, model, origins, prefix) for problem in found))
        more = [f"... and {len(lines) - _MAX_PROBLEMS} more."] if len(lines) > _MAX_PROBLEMS else []
        raise InputError("\n".join(lines[:_MAX_PROBLEMS] + more)) from None


def _without_removed(
    values: Mapping[str, Any], error: ValidationError, origins: Origins, prefix: str
) -> dict[str, Any] | None:
    """Where null is no value of a key, a null over a base's value takes the key away. None if there is no such key."""
    if not any(origin.removes for origin in origins.values()):
        return None
    rest, is_changed = copy.deepcopy(dict(values)), False
    for problem in error.errors():
        block, key = rest, prefix
        for name in problem["loc"]:
            key = f"{key}.{name}" if key else str(name)
            if not isinstance(block, dict) or name not in block:
                break
            if block[name] is None and origin_of(origins, key).removes:
                del block[str(name)]
                is_changed = True
                break
            block = block[name]
    return rest if is_changed else None


def _places(error: object, key: str, origins: Origins) -> tuple[str, str]:
    """For a mistake in a whole block: the place that was laid last, and a sentence that names the others."""
    start, block = f"{key}." * bool(key), origin_of(origins, key)
    if isinstance(error, BlockError):
        keys = [start + name for name in error.keys]
    else:
        keys = [one for one in origins if one.startswith(start) and "." not in one.removeprefix(start)]
    given = {one: origins[one] for one in keys if one in origins}
    # An override of a nested key gives its block no origin.
    given |= {one: at for one, at in origins.items() if at.label == "override" and one.rpartition(".")[0] in keys}
    # The line of a block serves for all of it, where the config is one file and nothing in the block is overridden.
    if not given or (key and not any(at.rank for at in (origin_of(origins, ""), *given.values()))):
        return block.label, ""
    last = max(given.values(), key=lambda at: at.rank)
    others = [f"{one} is from {at.label}" for one, at in given.items() if at.label != last.label]
    return last.label, f" {listing(others, 8)}." if others else ""


def _describe(problem: Mapping[str, Any], model: type[BaseModel], origins: Origins, prefix: str) -> str:
    key = ".".join([*filter(None, [prefix]), *map(str, problem["loc"])])
    label = origin_of(origins, key).label
    if problem["type"] == "extra_forbidden":
        known = [*_keys(model, prefix), *(["extends"] if not prefix and "experiment" in model.model_fields else [])]
        return f'{label}: unknown key "{key[:100]}". {_likely_key(key, known, prefix)}'
    if problem["type"] == "missing":
        return f'{label}: "{key}" is missing, and has no default.'
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ").rstrip(".")
    if problem["type"] == "value_error" and not message.startswith("should"):
        label, others = _places(problem.get("ctx", {}).get("error"), key, origins)
        return f"{label}: {key + ': ' if key else ''}{message}.{others}"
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
