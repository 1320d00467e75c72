"""A recipe's own parameters."""

import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict
from pydantic_core import to_jsonable_python

from keepbest.config.origins import Origins, origin_of, validate
from keepbest.errors import InputError
from keepbest.store.location import expanded
from keepbest.system import secrets

_ABSENT = object()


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
    try:
        live = params.model_dump(by_alias=True, round_trip=True)
        chosen = checked.model_dump(by_alias=True, round_trip=True, exclude_unset=True)
        plain = json.loads(params.model_dump_json(by_alias=True, round_trip=True))
        return dict(_recorded(plain, live, chosen, given, "params"))
    except ValueError as error:
        raise InputError(f"The recipe's parameters cannot be recorded as JSON ({error}). Use plain values.") from None


def revealed(model: type[Params], recorded: Mapping[str, Any], origins: Origins | None = None) -> Params:
    return validate(model, secrets.reveal(recorded, "params"), origins or {}, "params")


def _recorded(plain: Any, live: Any, chosen: Any, given: Any, path: str) -> Any:
    """`plain` is JSON, where a SecretStr is asterisks, and `live` has the objects. `chosen` lacks the defaults."""
    is_declared = hasattr(live, "get_secret_value")
    plain = to_jsonable_python(live.get_secret_value()) if is_declared else plain
    if secrets.has_mark(given) and secrets.UNNAMED not in given:
        return secrets.Hidden(given, plain)
    if is_declared or not (isinstance(plain, dict | list) and isinstance(live, Collection) and len(live) == len(plain)):
        hidden = secrets.hide(plain, path, is_declared=is_declared)
    else:
        keys = list(plain) if isinstance(plain, dict) else range(len(plain))
        lives = live.items() if isinstance(live, dict) else enumerate(live)
        parts = [
            _recorded(plain[key], one, _part(chosen, name, chosen), _part(given, key, None), f"{path}.{key}")
            for key, (name, one) in zip(keys, lives, strict=True)
        ]
        # The whole is hidden again, since a name such as `credentials` or a flag speaks for the values after it.
        hidden = secrets.hide(dict(zip(keys, parts, strict=True)) if isinstance(plain, dict) else parts, path)
    if chosen is _ABSENT and "${secret" in json.dumps(hidden):  # The recipe's own default will give it again.
        return secrets.Hidden(secrets.UNNAMED, secrets.reveal(hidden, path))
    return hidden


def _part(holder: Any, key: Any, otherwise: Any) -> Any:
    if isinstance(holder, Mapping):
        return holder.get(key, _ABSENT)
    return holder[key] if isinstance(holder, list | tuple) and isinstance(key, int) and key < len(holder) else otherwise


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
        return value.model_copy(update={name: _absolute(inner, f"{key}.{name}", origins) for name, inner in value})
    if type(value) is dict:
        return {name: _absolute(inner, f"{key}.{name}", origins) for name, inner in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(_absolute(inner, f"{key}.{index}", origins) for index, inner in enumerate(value))
    return value
