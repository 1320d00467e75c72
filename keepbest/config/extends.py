"""A config and the files that it `extends`, merged into one, with the origin of each value."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from keepbest.config import parsing
from keepbest.config.limits import MAX_BASES, Allowance
from keepbest.config.mappings import plain
from keepbest.config.origins import Origin, blaming
from keepbest.config.sweep import dimensions
from keepbest.errors import InputError, shortened
from keepbest.store.location import expanded

DIRECTED = ("checkpoint", "promote")  # The blocks whose metric has a mode.


@dataclass(frozen=True)
class Layer:
    """One file or mapping, as it was written."""

    document: parsing.Document
    file: Path | None = None

    @property
    def name(self) -> str:
        return str(self.file or "config")

    @property
    def folder(self) -> Path:
        return self.file.absolute().parent if self.file else Path.cwd()

    def label(self, key: str) -> str:
        return f"{self.name}:{self.document.lines[key]}" if key in self.document.lines else self.name


@dataclass
class Merged:
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, Origin] = field(default_factory=dict)
    directed: dict[str, Any] = field(default_factory=dict)  # By block: the metric that its mode was written for.


def of_file(file: Path) -> Layer:
    return _parsed(file, parsing.read(file))


def _parsed(file: Path, data: bytes) -> Layer:
    if not isinstance((document := parsing.document(data, str(file))).value, dict):
        raise InputError(f'{file} is not a config: it should hold keys such as "experiment: digits", one per line.')
    return Layer(document, file)


def merged(top: Layer) -> Merged:
    result, allowance = Merged(), Allowance("with its bases, the config has")
    for rank, layer in enumerate(_layers(top)):
        values = plain(layer.document.value, layer.name, allowance)
        values.pop("extends", None)
        whole = result.origins[""] = Origin(label=layer.name, folder=str(layer.folder), rank=rank)
        _lay(values, result.values, "", layer, whole, result.origins)
        for name in DIRECTED:
            if isinstance(block := values.get(name), dict) and ("mode" in block or not result.directed.get(name)):
                result.directed[name] = result.values[name].get("metric")
    _start_defaults_at_the_recipe(result)
    return result


def _layers(top: Layer) -> list[Layer]:
    """Each file once, after its bases. A base that two files share must not undo what the first of them set."""
    layers: list[Layer] = []
    seen: set[str] = set()

    def visit(*chain: Layer) -> None:
        layer = chain[-1]
        given = layer.document.value.get("extends")
        for one in given if isinstance(given, list) else [] if given is None else [given]:
            with blaming(Origin(label=layer.label("extends"), folder=str(layer.folder))):
                file = _base_file(one, layer)
                if any(other.file and other.file.samefile(file) for other in chain):
                    circle = " -> ".join([*(other.name for other in chain), str(file)])
                    raise InputError(f"extends leads in a circle: {circle}. Remove one of these links.")
                if (real := os.path.realpath(file)) in seen:
                    continue
                seen.add(real)
                if len(seen) > MAX_BASES:
                    raise InputError(
                        f"with this extends, {top.name} has over {MAX_BASES} bases, the limit for a config. "
                        "Extend fewer files."
                    )
                data = parsing.read(file)
            visit(*chain, _parsed(file, data))  # A mistake inside the base has a line of its own.
        layers.append(layer)

    visit(top)
    return layers


def _base_file(given: Any, layer: Layer) -> Path:
    if not isinstance(given, str) or not given.strip() or "://" in given:
        raise InputError(
            "extends should be the path of a local file or a list of them, as in extends: base.yaml or "
            "extends: [base.yaml, gpu.yaml]."
        )
    path = os.path.expanduser(expanded(given, layer.folder))
    file = Path(os.path.normpath((layer.file.parent if layer.file else Path()) / path))
    if not os.path.isfile(file):
        start = "the folder of the file that names it" if layer.file else "the current folder"
        raise InputError(
            f'extends names "{shortened(given, 200)}", but there is no file {shortened(os.path.abspath(file), 300)}. '
            f"Correct the path. A relative one starts at {start}."
        )
    return file


def _lay(
    values: dict[str, Any], below: dict[str, Any], prefix: str, layer: Layer, whole: Origin, origins: dict[str, Origin]
) -> None:
    """Mappings merge key by key, and anything else replaces what is `below`."""
    for name, value in values.items():
        key, old = f"{prefix}{name}", below.get(name)
        if isinstance(old, dict) and old and key in layer.document.blank:
            raise InputError(
                f"{layer.label(key)}: {key} has nothing under it. Remove the line to keep the block of "
                f'{origins[key].label}, or write "{name}: null" to take that away.'
            )
        if isinstance(value, dict) and old is not None and not isinstance(old, dict):
            old = _in_full(key, old)
            origins.update({f"{key}.{part}": origins[key] for part in old})
        if key in ("sweep.space", "sweep.repeat") and isinstance(value, dict) and isinstance(old, dict):
            # An entry may be spelled with dots in one file, and nested in another.
            value = dict(dimensions(value))
            gone = tuple(f"{entry}." for entry, given in value.items() if given is None)
            old = {entry: given for entry, given in dimensions(old) if not entry.startswith(gone)}
        if not (isinstance(value, dict) and isinstance(old, dict)):
            for inner, _ in _entries(below.get(name), key):
                origins.pop(inner, None)
        removes = value is None and name in below
        origins[key] = whole.model_copy(update={"label": layer.label(key), "removes": removes})
        if isinstance(value, dict):
            below[name] = old if isinstance(old, dict) else {}
            _lay(value, below[name], f"{key}.", layer, whole, origins)
        else:
            below[name] = value
            for inner, _ in _entries(value, key):
                if inner in layer.document.lines:
                    origins[inner] = whole.model_copy(update={"label": layer.label(inner)})


def _in_full(key: str, short: Any) -> dict[str, Any]:
    """The mapping that a single value stands for, or an empty one."""
    if key == "init_from":
        return {"ref": short}
    if key == "workers":
        return {"min": short, "max": short}
    return {"at_least": short} if key.startswith("promote.floors.") else {}


def _entries(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """All that lies inside a value, by dotted key."""
    for name, inner in value.items() if isinstance(value, Mapping) else enumerate(value) if type(value) is list else ():
        yield f"{key}.{name}", inner
        yield from _entries(inner, f"{key}.{name}")


def _start_defaults_at_the_recipe(config: Merged) -> None:
    """A default's path has its block's origin, and must not move to whichever file last set another parameter."""
    values, origins = config.values, config.origins
    folder = origins.get("recipe" if values.get("recipe") else "function", origins[""]).folder
    inner = [key for key, value in _entries(values.get("params"), "params") if isinstance(value, dict)]
    for key in ("params", *(key for key in inner if key in origins)):
        origins[key] = origins.get(key, origins[""]).model_copy(update={"folder": folder})
