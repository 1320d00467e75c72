"""Where the embedded defaults live, and the settings that come from the environment."""

import functools
import logging
import os
import shutil
import tempfile
from pathlib import Path

from keepbest.errors import InputError
from keepbest.system.variables import expand_variables

log = logging.getLogger(__name__)

_ROOM_BYTES = 32 * 2**20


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


def folder_with_room(name: str) -> Path:
    """`home_folder`, for what a job can do without afterwards. While the home's disk is full, a temporary one."""
    nearest = next(folder for folder in (home(), *home().parents) if folder.exists())
    if shutil.disk_usage(nearest).free >= _ROOM_BYTES:
        return home_folder(name)
    (folder := _spare(home()) / name).mkdir(exist_ok=True)
    return folder


@functools.cache
def _spare(full: Path) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="keepbest-home-"))
    log.warning(
        "The disk of %s is full, so this command's log and its record in Prefect go to %s. Make room, as with "
        '"keepbest gc", or set KEEPBEST_HOME.',
        full,
        folder,
    )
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
