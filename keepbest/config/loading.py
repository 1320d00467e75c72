"""From a file and overrides to a checked config."""

import copy
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from keepbest.config import dates, parsing
from keepbest.config.limits import MAX_DEPTH, Allowance, UnfitError
from keepbest.config.origins import Origin, Origins, origin_of, validate
from keepbest.config.schema import TEXT_KEYS, Config
from keepbest.config.values import Block
from keepbest.errors import InputError, shortened
from keepbest.store.location import absolute_uri, expanded
from keepbest.store.references import Address, parse_reference
from keepbest.system.home import default_storage

Source = str | os.PathLike[str] | Mapping[str, Any]
IN_A_NOTEBOOK = "In a notebook, begin the cell that defines it with %%writefile recipe.py."


@dataclass(frozen=True)
class Loaded:
    """A config whose storage is a complete URI, and where its values came from."""

    config: Config
    origins: Origins
    is_now: bool  # Its date is only the present, so a run that exists keeps its own.
    has_dated_sweep: bool  # The sweep's name had the placeholder.


class _Dated(Block):
    as_of: dates.AsOf | None = None


def load_config(source: Source, overrides: Mapping[str, Any] | None = None) -> Loaded:
    values, origins = _of_mapping(source) if isinstance(source, Mapping) else _of_file(Path(source).expanduser())
    written, (values, origins) = values.get("checkpoint"), with_overrides(values, origins, overrides or {})
    # A block whose lines are all commented out reads as null.
    values = {key: value for key, value in values.items() if value is not None or key not in _BLOCKS}
    asked = validate(_Dated, {"as_of": values.get("as_of")}, origins).as_of
    config = validate(Config, dated := _dated(values, asked), origins)
    if isinstance(written, dict) and (
        doubt := stale_direction(written, dict(config.checkpoint), origins, "checkpoint.")
    ):
        raise InputError(doubt)

    storage = (
        absolute_uri(config.storage, _base(origins, "storage")) if config.storage else absolute_uri(default_storage())
    )
    changes: dict[str, Any] = {"storage": storage}
    if config.init_from and isinstance(parse_reference(config.init_from.ref, _base(origins, "init_from.ref")), Address):
        ref = absolute_uri(config.init_from.ref, _base(origins, "init_from.ref"))
        changes["init_from"] = config.init_from.model_copy(update={"ref": ref})
    if config.fork_from and isinstance(parse_reference(config.fork_from, _base(origins, "fork_from")), Address):
        changes["fork_from"] = absolute_uri(config.fork_from, _base(origins, "fork_from"))
    for key in ("recipe", "function"):
        path, colon, name = (getattr(config, key) or "").rpartition(":")
        if "$" in path:
            changes[key] = expanded(path, _base(origins, key)) + colon + name
    for name in ("evaluate", "predict", "promote"):  # They are used later, from anywhere.
        block = getattr(config, name)
        if block and block.recipe and ".py:" in block.recipe:
            recipe = absolute_uri(block.recipe, _base(origins, f"{name}.recipe"))
            changes[name] = block.model_copy(update={"recipe": recipe})
    if config.cluster:
        runtime_env = _with_absolute_paths(config.cluster.runtime_env, origins)
        changes["cluster"] = config.cluster.model_copy(update={"runtime_env": runtime_env})
    has_dated_sweep = dated.get("sweep") != values.get("sweep")
    return Loaded(config.model_copy(update=changes), origins, not isinstance(asked, date), has_dated_sweep)


def _dated(values: dict[str, Any], asked: Any) -> dict[str, Any]:
    """With `as_of` as a time, and its date in the names that ask for it. Such a name is reason enough to have one."""
    sweep = values["sweep"] if isinstance(values.get("sweep"), dict) else {}
    # To YAML, the bare placeholder is a mapping.
    run, name = (dates.PLACEHOLDER if one == {"as_of": None} else one for one in (values.get("run"), sweep.get("name")))
    in_run, in_name = (isinstance(one, str) and dates.PLACEHOLDER in one for one in (run, name))
    if (as_of := dates.resolved(asked or ("now" if in_run else None))) and in_run:
        values = values | {"run": dates.filled_in(str(run), as_of)}
    if in_name:  # That dates the sweep alone, and no single run of the same config.
        values = values | {"sweep": sweep | {"name": dates.filled_in(str(name), as_of or dates.now())}}
    return values | {"as_of": as_of}


_BLOCKS = ("params", "checkpoint", "timeouts", "resources_per_worker")


def _of_file(file: Path) -> tuple[dict[str, Any], dict[str, Origin]]:
    values, lines = parsing.parse(parsing.read(file), str(file))
    if not isinstance(values, dict):
        raise InputError(f'{file} is not a config: it should hold keys such as "experiment: digits", one per line.')
    folder = str(file.absolute().parent)
    origins = {key: Origin(label=f"{file}:{line}", folder=folder) for key, line in lines.items()}
    return values, origins | {"": Origin(label=str(file), folder=folder)}


def _of_mapping(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Origin]]:
    """Relative paths start at the current folder."""
    for key in ("recipe", "function"):
        if callable(code := given.get(key)):
            name = getattr(code, "__name__", "Name")
            raise InputError(f'A run keeps the file of its {key}, so name that: "recipe.py:{name}". {IN_A_NOTEBOOK}')
    return _plain(given, "config", "", Allowance("it has")), {"": Origin(label="config", folder=str(Path.cwd()))}


def _plain(value: Any, source: str, key: str, allowance: Allowance, depth: int = 0) -> Any:
    """A copy in the types that a file gives, of such as OmegaConf's containers, paths and NumPy's numbers."""

    def copied(name: object, inner: Any) -> Any:
        return _plain(inner, source, f"{key}.{name}" if key else str(name), allowance, depth + 1)

    try:
        allowance.count(depth)
        if not isinstance(value, Mapping | Sequence) and hasattr(value, "tolist"):
            allowance.spend(math.prod(getattr(value, "shape", ())))  # Before an expanded tensor fills the memory.
            value = value.tolist()
        if isinstance(value, date) and key == "as_of":
            return value.isoformat()
        if isinstance(value, Mapping):
            return {allowance.checked(name): copied(name, inner) for name, inner in value.items()}
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            return [copied(index, inner) for index, inner in enumerate(value)]
        for member in value if isinstance(value, set | frozenset) else ():
            allowance.checked(member)
        return allowance.checked(os.fspath(value) if isinstance(value, os.PathLike) else value)
    except UnfitError as error:
        raise InputError(f"{source}{': ' * bool(key)}{shortened(key, 100)}: {error}.") from None


def _base(origins: Origins, key: str) -> Path:
    return Path(origin_of(origins, key).folder)


def _with_absolute_paths(runtime_env: Mapping[str, Any], origins: Origins) -> dict[str, Any]:
    def absolute(key: str, value: Any) -> Any:
        if key == "py_modules" and isinstance(value, list):
            return [absolute(key, path) for path in value]
        is_path = key in ("working_dir", "py_modules", "pip") and isinstance(value, str) and "://" not in value
        return absolute_uri(value, _base(origins, f"cluster.runtime_env.{key}")) if is_path else value

    return {key: absolute(key, value) for key, value in runtime_env.items()}


def with_overrides(
    values: Mapping[str, Any], origins: Origins, overrides: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Origin]]:
    """Set dotted keys. A mapping given for a key is merged into what is there."""
    result, result_origins = copy.deepcopy(dict(values)), dict(origins)
    typed, allowance = Origin(label="override", folder=str(Path.cwd())), Allowance("the overrides have")

    def assign(key: str, value: Any) -> None:
        *parents, name = key.split(".")
        if not all([*parents, name]) or len(parents) > MAX_DEPTH:
            raise InputError(f'"{key[:100]}" is not a key. Write overrides like params.lr=3e-4.')
        block = result
        for depth, parent in enumerate(parents):
            if parent == "init_from" and isinstance(block.get(parent), str):
                block[parent] = {"ref": block[parent]}
            if parent == "workers" and "params" not in parents and isinstance(block.get(parent), int):
                block[parent] = dict.fromkeys(("min", "max"), block[parent])
            if block.get(parent) is None:
                block[parent] = {}
            block = block[parent]
            if not isinstance(block, dict):
                raise InputError(f'Cannot set "{key}": "{".".join(parents[: depth + 1])}" is not a mapping.')
        if isinstance(value, Mapping) and value and isinstance(block.get(name), dict):
            for inner, inner_value in value.items():
                assign(f"{key}.{inner}", inner_value)
            return
        block[name] = value
        for stale in [other for other in result_origins if other.startswith(f"{key}.")]:
            del result_origins[stale]
        result_origins[key] = typed

    for key, value in _plain(overrides, "override", "", allowance).items():
        assign(str(key), value)
    return result, result_origins


def stale_direction(before: Mapping[str, Any], after: Mapping[str, Any], origins: Origins, prefix: str) -> str | None:
    """An override that names another metric, and leaves the direction of the old one in place."""
    changed = before.get("metric") and after.get("metric") not in (None, before["metric"])
    if not changed or origin_of(origins, f"{prefix}mode").label == "override":
        return None
    return (
        f"{prefix}metric is now {after['metric']}, but {prefix}mode is still {after.get('mode')}, as it was for "
        f"{before['metric']}. Give {prefix}mode=min or {prefix}mode=max too."
    )


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    """`KEY=VALUE` words. A value is read as it would be in a file."""
    overrides: dict[str, Any] = {}
    for argument in arguments:
        key, equals, given = argument.partition("=")
        if not equals or not key:
            raise InputError(f'"{argument[:100]}" is not an override. Write KEY=VALUE, as in params.lr=3e-4.')
        if key in overrides:
            raise InputError(f'The override "{key}" is repeated. Keep one.')
        structured = given.startswith(("[", "{", '"', "'"))
        # Free text stays as typed, though YAML would see a comment in "a #b" and a mapping in "a: b".
        plain = given in ("null", "~") or (
            key not in TEXT_KEYS and given.strip("+-.")[:1].isalnum() and " " not in given
        )
        value = parsing.parse(given, f"override {key}", key)[0] if structured or plain else given
        overrides[key] = given if isinstance(value, dict) and not structured else value
    return overrides
