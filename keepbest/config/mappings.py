"""Configs and overrides that come from Python, OmegaConf's and Hydra's among them. Neither library is imported."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from enum import Enum
from pathlib import Path
from typing import Any

from keepbest.config.limits import Allowance, UnfitError
from keepbest.errors import InputError, shortened
from keepbest.system.secrets import redact


def plain(value: Any, source: str, allowance: Allowance, key: str = "", depth: int = 0) -> Any:
    """A copy in the types that a file gives, of such as OmegaConf's containers, paths, enums and NumPy's numbers."""

    def copied(name: Any) -> Any:
        inner = f"{key}.{_spelled(name, key)}" if key else str(name)
        return plain(_entry(value, name, source, inner), source, allowance, inner, depth + 1)

    try:
        allowance.count(depth)
        value = _spelled(value, key)
        if not isinstance(value, Mapping | Sequence) and hasattr(value, "tolist"):
            allowance.spend(math.prod(getattr(value, "shape", ())))  # Before an expanded tensor fills the memory.
            value = value.tolist()
        if isinstance(value, date) and key == "as_of":
            return value.isoformat()
        if isinstance(value, Mapping):
            return {allowance.checked(_spelled(name, key)): copied(name) for name in value}
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            return [copied(index) for index in range(len(value))]
        for member in value if isinstance(value, set | frozenset) else ():
            allowance.checked(member)
        return allowance.checked(os.fspath(value) if isinstance(value, os.PathLike) else value)
    except UnfitError as error:
        raise InputError(f"{source}{': ' * bool(key)}{shortened(key, 100)}: {error}.") from None


def plain_overrides(overrides: object) -> dict[str, Any]:
    if overrides is not None and not isinstance(overrides, Mapping):
        raise InputError(f'Overrides are a mapping, such as {{"params.lr": 3e-4}}, not a {type(overrides).__name__}.')
    return dict(plain(overrides or {}, "override", Allowance("the overrides have")))


def _spelled(value: Any, key: str) -> Any:
    """Pydantic reads a parameter's enum from its value. keepbest's own choices are words, so a numbered one's name."""
    if not isinstance(value, Enum):
        return value
    is_numbered = not isinstance(value, int | float) and not isinstance(value.value, str)
    return value.name if is_numbered and "params" not in key.split(".") else value.value


def _entry(holder: Any, name: Any, source: str, key: str) -> Any:
    """OmegaConf resolves a value when it is read."""
    if (errors := sys.modules.get("omegaconf.errors")) is None:
        return holder[name]
    try:
        return holder[name]
    except errors.MissingMandatoryValue:
        problem = "is ???, which OmegaConf has for a value that must be given. Give it one."
    except errors.OmegaConfBaseException as error:
        cause = shortened(redact(str(error).partition("\n")[0]), 300).rstrip(".")
        problem = (
            f"cannot be resolved: {cause}. Correct the interpolation. If it is keepbest's to expand, as a secret or "
            "a variable in a path is, put a backslash before its $."
        )
    raise InputError(f"{source}: {shortened(key, 100)} {problem}")


@contextlib.contextmanager
def where_hydra_started() -> Iterator[None]:
    """Hydra may move each job into a new folder, which holds no recipe, and where no later job would find a store."""
    module = sys.modules.get("hydra.core.hydra_config")
    runtime = module.HydraConfig.get().runtime if module and module.HydraConfig.initialized() else None
    with contextlib.ExitStack() as stack:
        if runtime is not None and Path(getattr(runtime, "output_dir", runtime.cwd)).resolve() == Path.cwd():
            stack.enter_context(contextlib.chdir(runtime.cwd))
        yield
