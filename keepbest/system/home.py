"""Where the embedded defaults live, and the settings that come from the environment."""

import contextlib
import functools
import logging
import os
import shutil
import stat
import tempfile
from pathlib import Path

from keepbest.errors import InputError
from keepbest.system.variables import expand_variables

log = logging.getLogger(__name__)

_ROOM_BYTES = 32 * 2**20
_DEFAULT = "~/.keepbest"
_FOLDERS = {"evaluations", "logs", "mlflow", "prefect", "store", "unsynced", "up"}  # All that keepbest puts in a home.


def home() -> Path:
    """The folder of the default store, the embedded databases and the logs."""
    text = os.environ.get("KEEPBEST_HOME") or _DEFAULT
    filled = expand_variables(text, lambda start: os.path.lexists(os.path.expanduser(start)))
    return Path(filled).expanduser().absolute()


def home_folder(name: str) -> Path:
    """A folder inside the home, created if need be, and closed to other accounts."""
    folder = home() / name
    try:
        _close(name)
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot create {folder}: {error.strerror}. Set KEEPBEST_HOME to a folder that you can write."
        ) from error
    return folder


def home_path(name: str) -> Path:
    """`home_folder`, for a store. That may only be read, so an absent home is left for its first write to make."""
    with contextlib.suppress(OSError):  # A write would fail too, and say why.
        if home().exists():
            _close(name)
    return home() / name


def _close(name: str) -> None:
    """Closes the home. One that also serves other purposes, such as /tmp, stays as it is, and `name` is closed."""
    root = home()
    root.mkdir(0o700, parents=True, exist_ok=True)
    found = root.stat()
    if found.st_uid == os.geteuid() and (not found.st_mode & 0o077 or _is_only_a_home(root)):
        _keep_to_owner(root, found)
    elif parts := Path(name).parts:
        (folder := root / parts[0]).mkdir(0o700, exist_ok=True)
        inner = folder.lstat()
        if inner.st_uid not in (os.geteuid(), found.st_uid):
            raise InputError(f"{folder} belongs to another account. Set KEEPBEST_HOME to a folder of your own.")
        if inner.st_uid == os.geteuid() and not folder.is_symlink():
            _keep_to_owner(folder, inner)


def _is_only_a_home(root: Path) -> bool:
    if root == Path(os.path.expanduser(_DEFAULT)):
        return True
    is_shared = root.stat().st_mode & stat.S_ISVTX or root.resolve() == Path(os.path.expanduser("~")).resolve()
    return not is_shared and set(os.listdir(root)) <= _FOLDERS


def _keep_to_owner(folder: Path, found: os.stat_result) -> None:
    if found.st_mode & 0o077:
        with contextlib.suppress(PermissionError):  # Some file systems have no modes.
            folder.chmod(stat.S_IMODE(found.st_mode) & ~0o077)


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
    return os.environ.get("KEEPBEST_STORAGE") or str(home_path("store"))


def seconds_setting(variable: str, default: float) -> float:
    """A duration that an environment variable may change."""
    text = os.environ.get(variable)
    try:
        return float(text) if text else default
    except ValueError:
        raise InputError(f'{variable} must be a number of seconds, not "{text}".') from None
