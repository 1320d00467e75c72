"""Where the embedded defaults live, and the settings that come from the environment."""

import os
from pathlib import Path

from keepbest.errors import InputError
from keepbest.system.variables import expand_variables


def home() -> Path:
    """The folder of the default store, the embedded databases and the logs."""
    text = os.environ.get("KEEPBEST_HOME") or "~/.keepbest"
    filled = expand_variables(text, lambda start: os.path.lexists(os.path.expanduser(start)))
    return Path(filled).expanduser().absolute()


def home_folder(name: str) -> Path:
    """A folder inside the home, created if need be."""
    folder = home() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot create {folder}: {error.strerror}. Set KEEPBEST_HOME to a folder that you can write."
        ) from error
    return folder


def default_storage() -> str:
    return os.environ.get("KEEPBEST_STORAGE") or str(home() / "store")


def seconds_setting(variable: str, default: float) -> float:
    """A duration that an environment variable may change."""
    text = os.environ.get(variable)
    try:
        return float(text) if text else default
    except ValueError:
        raise InputError(f'{variable} must be a number of seconds, not "{text}".') from None
