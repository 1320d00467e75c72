"""From a file and overrides to a checked config."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from keepbest.config import dates, extends, parsing
from keepbest.config.limits import MAX_DEPTH, Allowance
from keepbest.config.mappings import plain, plain_overrides
from keepbest.config.origins import Origin, Origins, blaming, origin_of, validate
from keepbest.config.schema import TEXT_KEYS, Config
from keepbest.config.values import Block
from keepbest.errors import InputError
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
    written = extends.merged(_layer(source))
    values, origins = with_overrides(written.values, written.origins, overrides or {})
    # A block whose lines are all commented out reads as null.
    values = {key: value for key, value in values.items() if value is not None or key not in _BLOCKS}
    asked = validate(_Dated, {"as_of": values.get("as_of")}, origins).as_of
    with blaming(origin_of(origins, "as_of")):
        dated = _dated(values, asked)
    config = validate(Config, dated, origins)
    for name, metric in written.directed.items():
        if doubt := stale_direction({"metric": metric}, dict(getattr(config, name) or {}), origins, f"{name}."):
            raise InputError(doubt)

    def settled(key: str, path: str, settle: Callable[[str, Path], str] = absolute_uri) -> str:
        with blaming(origin := origin_of(origins, key)):
            return settle(path, Path(origin.folder))

    storage = settled("storage", config.storage) if config.storage else absolute_uri(default_storage())
    changes: dict[str, Any] = {"storage": storage}
    if config.init_from:
        ref = settled("init_from.ref", config.init_from.ref, _absolute_reference)
        changes["init_from"] = config.init_from.model_copy(update={"ref": ref})
    if config.fork_from:
        changes["fork_from"] = settled("fork_from", config.fork_from, _absolute_reference)
    for key in ("recipe", "function"):
        path, colon, name = (getattr(config, key) or "").rpartition(":")
        if "$" in path:
            changes[key] = settled(key, path, expanded) + colon + name
    for name in ("evaluate", "predict", "promote"):  # They are used later, from anywhere.
        block = getattr(config, name)
        if block and block.recipe and ".py:" in block.recipe:
            changes[name] = block.model_copy(update={"recipe": settled(f"{name}.recipe", block.recipe)})
    if config.cluster:
        runtime_env = _runtime_env(config.cluster.runtime_env, settled)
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


def _layer(source: Source) -> extends.Layer:
    if isinstance(source, str | os.PathLike):
        return extends.of_file(Path(source).expanduser())
    if not isinstance(source, Mapping):
        raise InputError(
            f"A config is the path of a YAML file, a mapping or a DictConfig, not a {type(source).__name__}."
        )
    values = plain(source, "config", Allowance("it has"))
    for key in ("recipe", "function"):
        if callable(code := values.get(key)):
            name = getattr(code, "__name__", "Name")
            raise InputError(f'A run keeps the file of its {key}, so name that: "recipe.py:{name}". {IN_A_NOTEBOOK}')
    return extends.Layer(parsing.Document(values, {}))


def _absolute_reference(ref: str, base: Path) -> str:
    return absolute_uri(ref, base) if isinstance(parse_reference(ref, base), Address) else ref


def _runtime_env(given: Mapping[str, Any], settled: Callable[[str, str], str]) -> dict[str, Any]:
    """With absolute paths, and without what a null has taken away."""

    def absolute(key: str, value: Any) -> Any:
        if key == "env_vars" and isinstance(value, dict):
            return {name: text for name, text in value.items() if text is not None}
        if key == "py_modules" and isinstance(value, list):
            return [absolute(key, path) for path in value]
        is_path = key in ("working_dir", "py_modules", "pip") and isinstance(value, str) and "://" not in value
        return settled(f"cluster.runtime_env.{key}", value) if is_path else value

    return {key: absolute(key, value) for key, value in given.items() if value is not None}


def with_overrides(
    values: Mapping[str, Any], origins: Origins, overrides: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Origin]]:
    """Set dotted keys. A mapping given for a key is merged into what is there."""
    result, result_origins = copy.deepcopy(dict(values)), dict(origins)
    typed = Origin(label="override", folder=str(Path.cwd()), rank=origin_of(origins, "").rank + 1)

    def assign(key: str, value: Any) -> None:
        *parents, name = key.split(".")
        if not all([*parents, name]) or len(parents) > MAX_DEPTH:
            raise InputError(f'"{key[:100]}" is not a key. Write overrides like params.lr=3e-4.')
        if key.partition(".")[0] == "extends":
            raise InputError(
                "extends cannot be an override, since a base lies under a config and an override over it. "
                'Write it in the config, or make a new one that holds "extends: [base.yaml, config.yaml]".'
            )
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

    for key, value in plain_overrides(overrides).items():
        assign(str(key), value)
    return result, result_origins


def stale_direction(before: Mapping[str, Any], after: Mapping[str, Any], origins: Origins, prefix: str) -> str | None:
    """An override or a config that names another metric, and leaves the direction of the old one in place."""
    changed = before.get("metric") and after.get("metric") not in (None, before["metric"])
    metric, mode = (origin_of(origins, prefix + key).label for key in ("metric", "mode"))
    if not changed or mode == "override":
        return None
    place, give = ("", f"{prefix}mode=") if metric == "override" else (f"{metric}: ", "mode: ")
    source = f" in {mode}" if f"{prefix}mode" in origins else ""
    return (
        f"{place}{prefix}metric is now {after['metric']}, but {prefix}mode is still {after.get('mode')}, as it was for "
        f"{before['metric']}{source}. Give {give}min or {give}max too."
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
        is_plain = given in ("null", "~") or (
            key not in TEXT_KEYS and given.strip("+-.")[:1].isalnum() and " " not in given
        )
        value = parsing.parse(given, f"override {key}", key)[0] if structured or is_plain else given
        overrides[key] = given if isinstance(value, dict) and not structured else value
    return overrides
