"""A recipe's own parameters."""

import contextlib
import copy
import functools
import json
import operator
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, create_model
from pydantic_core import to_jsonable_python

from keepbest.config.origins import Origins, origin_of, validate
from keepbest.errors import InputError
from keepbest.store.location import expanded
from keepbest.system import secrets

_ABSENT = object()

Place = tuple[Any, ...]


class Params(BaseModel):
    """Base of a recipe's `Params`: a pydantic model that refuses unknown keys."""

    model_config = ConfigDict(
        extra="forbid", validate_default=True, ser_json_inf_nan="strings", protected_namespaces=()
    )


def settle_params(model: type[Params], given: Mapping[str, Any], origins: Origins) -> dict[str, Any]:
    """Check parameters, fill in defaults and make paths absolute. Returns what is recorded, as JSON.

    Its secrets are hidden, and `revealed` gives them to the recipe.
    """
    for name, field in model.model_fields.items():  # They are made known first, so that no refusal repeats one.
        if "Secret" in repr(field.annotation) and isinstance(text := given.get(key := field.alias or name), str):
            secrets.hide(text, f"params.{key}", is_declared=True)
    params = _absolute(checked := revealed(model, given, origins), "params", origins)
    chosen = json.loads(_as_json(checked, exclude_unset=True))
    return dict(_with_defaults_marked(_hidden(params, given), chosen, 0))


def revealed(model: type[Params], recorded: Mapping[str, Any], origins: Origins | None = None) -> Params:
    """With each secret from its environment variable, or from the default that gave it."""
    values = secrets.reveal(recorded, "params")
    if places := list(_from_defaults(values, ())):
        bare = copy.deepcopy(values)
        for *holder, key in {default for _, default in places}:
            del _at(bare, holder)[key]
        defaults = secrets.reveal(_hidden(validate(model, bare, origins or {}, "params"), {}), "params")
        for path, _ in places:
            if not (found := _at(defaults, path)) or not secrets.alike(_at(values, path), found):
                name = ".".join(map(str, ("params", *path)))
                raise InputError(
                    f"{name} holds a secret that came from the recipe's default, which now gives "
                    f"{'something else' if found else 'nothing'}. Set what that default reads, or give {name} itself."
                )
            _at(values, path[:-1])[path[-1]] = found
    return validate(model, values, origins or {}, "params")


def available(model: type[Params], recorded: Mapping[str, Any]) -> Params:
    """For a served model, far from its data. A secret or a path that cannot be had there fails only once it is used."""
    with contextlib.suppress(InputError):
        return revealed(model, recorded)
    keys = {name: field.alias or name for name, field in model.model_fields.items()}
    doubtful = {name for name, key in keys.items() if re.search(r'\$\{secret|"/', json.dumps(recorded.get(key)))}
    refusals: dict[str, InputError] = {}

    class Partial(model):  # type: ignore[valid-type, misc]
        def __getattr__(self, name: str) -> Any:
            if name in refusals:
                raise refusals[name]
            return super().__getattr__(name)

    def without(names: Collection[str]) -> Params:
        fields: Any = dict.fromkeys(names, (Any, Field(None, validate_default=False)))
        rest = {key: value for key, value in recorded.items() if key not in map(keys.get, names)}
        return revealed(create_model(model.__name__, __base__=Partial, **fields), rest)

    for name in sorted(doubtful):
        try:
            without(doubtful - {name})
        except InputError as error:
            refusals[name] = error
    params = without(refusals)
    for name in refusals:
        del vars(params)[name]
    return params


def _as_json(params: Params, *, exclude_unset: bool = False) -> str:
    try:
        return params.model_dump_json(by_alias=True, round_trip=True, exclude_unset=exclude_unset)
    except ValueError as error:
        raise InputError(f"The recipe's parameters cannot be recorded as JSON ({error}). Use plain values.") from None


def _hidden(params: Params, given: Mapping[str, Any]) -> Any:
    def declared(plain: Any, live: Any, given: Any, path: str) -> Any:
        """`plain` is JSON, where a SecretStr is asterisks, and `live` has the objects."""
        is_declared = hasattr(live, "get_secret_value")
        plain = to_jsonable_python(live.get_secret_value()) if is_declared else plain
        if secrets.has_mark(given):
            return secrets.Hidden(given, plain)
        if is_declared:
            return secrets.hide(plain, path, is_declared=True)
        if not (isinstance(plain, dict | list) and isinstance(live, Collection) and len(live) == len(plain)):
            return plain
        pairs = zip(_entries(plain), live.values() if isinstance(live, dict) else live, strict=True)
        parts = {key: declared(one, held, _at(given, [key]), f"{path}.{key}") for (key, one), held in pairs}
        return parts if isinstance(plain, dict) else list(parts.values())

    plain, live = json.loads(_as_json(params)), params.model_dump(by_alias=True, round_trip=True)
    return secrets.hide(declared(plain, live, given, "params"), "params")


def _with_defaults_marked(value: Any, chosen: Any, levels: int) -> Any:
    """`chosen` lacks what was left to a default. `levels` is how deep the value lies in such a default."""
    if isinstance(value, secrets.Hidden):
        return secrets.from_default(value, levels - 1) if levels else value
    if not isinstance(value, dict | list):
        return value
    parts = {
        key: _with_defaults_marked(one, _at(chosen, [key]), levels + 1 if _at(chosen, [key], _ABSENT) is _ABSENT else 0)
        for key, one in _entries(value)
    }
    return parts if isinstance(value, dict) else list(parts.values())


def _from_defaults(value: Any, path: Place) -> Iterator[tuple[Place, Place]]:
    """The place of each secret that a default gave, and that of the parameter with the default."""
    if (levels := secrets.levels_to_default(value)) is not None:
        yield path, path[: max(len(path) - levels, 1)]
    for key, one in _entries(value):
        yield from _from_defaults(one, (*path, key))


def _entries(value: Any) -> Iterable[tuple[Any, Any]]:
    return value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()


def _at(value: Any, path: Iterable[Any], otherwise: Any = None) -> Any:
    try:
        return functools.reduce(operator.getitem, path, value)
    except (LookupError, TypeError):
        return otherwise


def _absolute(value: Any, key: str, origins: Origins) -> Any:
    if isinstance(value, Path):
        origin = origin_of(origins, key)
        try:
            value = Path(expanded(str(value), Path(origin.folder)))
        except InputError as error:
            raise InputError(f"{origin.label}: {key}: {error}") from None
        if len(value.parts) > 1 and value.parts[0].endswith(":"):
            raise InputError(f"{origin.label}: {key} is a Path, which cannot hold a URL. Declare it as str.")
        return Path(os.path.abspath(origin.folder / value.expanduser()))
    if isinstance(value, BaseModel):
        aliases = {name: f"{key}.{field.validation_alias}" for name, field in type(value).model_fields.items()}
        keys = {name: alias for name, alias in aliases.items() if alias in origins}
        return value.model_copy(
            update={name: _absolute(inner, keys.get(name, f"{key}.{name}"), origins) for name, inner in value}
        )
    if type(value) is dict:
        return {name: _absolute(inner, f"{key}.{name}", origins) for name, inner in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(_absolute(inner, f"{key}.{index}", origins) for index, inner in enumerate(value))
    return value
