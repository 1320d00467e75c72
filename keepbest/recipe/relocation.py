"""A project that is now in another folder, as after a Prefect pull step, which clones it anew for each flow run."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from keepbest.errors import InputError
from keepbest.store.location import Location
from keepbest.store.records import Code, Start

T = TypeVar("T")

_clone: ContextVar[Path | None] = ContextVar("clone", default=None)


@contextlib.contextmanager
def in_a_clone() -> Iterator[None]:
    """The current folder is one that Prefect has made for this flow run."""
    token = _clone.set(Path.cwd().resolve())
    try:
        yield
    finally:
        _clone.reset(token)


def refuse_if_in_clone(place: Location, key: str) -> None:
    if (clone := _clone.get()) and place.is_local and Path(place.uri).resolve().is_relative_to(clone):
        raise InputError(
            f"{key} is {place}, inside the copy of the project that a pull step has made, which Prefect removes after "
            "the flow run. Give an absolute path outside the project, or a bucket."
        )


def project_folder(config_folder: str) -> str:
    """The current folder if it holds the config, and otherwise the config's own."""
    return str(Path.cwd()) if Path(config_folder).is_relative_to(Path.cwd()) else config_folder


def relocated(value: T, start: Start, here: str | None) -> T:
    """Any JSON, with the paths into a run's project leading into `here`.

    That is only where the recorded folder is gone, and `here` has the recipe's file in the same place.
    """
    code = start.code
    if not (code and here and (then := start.project or code.root)) or os.path.exists(then):
        return value

    def moved(inner: Any) -> Any:
        if isinstance(inner, Mapping):
            return {key: moved(one) for key, one in inner.items()}
        if isinstance(inner, list):
            return [moved(one) for one in inner]
        is_inside = isinstance(inner, str) and f"{inner}/".startswith(f"{then}/")
        return f"{here}{inner[len(then) :]}" if is_inside else inner

    is_a_checkout = code.root is None or os.path.isfile(moved(f"{code.root}/{code.file}"))
    return moved(value) if is_a_checkout else value


def relocated_code(code: Code | None, start: Start, here: str | None) -> Code | None:
    return code and code.but(root=relocated(code.root, start, here))
