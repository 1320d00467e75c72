"""A recipe's own parameters."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from keepbest.config.origins import Origins, origin_of, validate
from keepbest.errors import InputError
from keepbest.store.location import expanded


class Params(BaseModel):
    """Base of a recipe's `Params`: a pydantic model that refuses unknown keys."""

    model_config = ConfigDict(
        extra="forbid", validate_default=True, ser_json_inf_nan="strings", protected_namespaces=()
    )


def settle_params(model: type[Params], given: Mapping[str, Any], origins: Origins) -> dict[str, Any]:
    """Check parameters, fill in defaults and make paths absolute. Returns what is recorded, as JSON."""
    params = _absolute(validate(model, given, origins, "params"), "params", origins)
    try:
        return dict(json.loads(params.model_dump_json(by_alias=True, round_trip=True)))
    except ValueError as error:
        raise InputError(f"The recipe's parameters cannot be recorded as JSON ({error}). Use plain values.") from None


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
