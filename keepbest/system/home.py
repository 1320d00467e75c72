"""The home folder and its notes of runs that MLflow has yet to see, and settings from the environment."""

import contextlib
import functools
import hashlib
import logging
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from string import Template

from keepbest.errors import InputError

log = logging.getLogger(__name__)

_ROOM_BYTES = 32 * 2**20
_DEFAULT = "~/.keepbest"
# All that keepbest puts in a home.
_FOLDERS = {"evaluations", "index", "logs", "mlflow", "prefect", "store", "tensorboard", "unsynced", "up"}
_NOTES = "unsynced"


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


def expand_variables(path: str, exists: Callable[[str], bool]) -> str:
    """An unset variable is refused. A folder that `exists` under its literal name keeps that name."""
    parts = path.split("/")
    literal = max((n for n, part in enumerate(parts, 1) if "$" in part and exists("/".join(parts[:n]))), default=0)
    head = "/".join(parts[:literal])
    rest = Template(path.removeprefix(head))
    names = rest.get_identifiers()
    # `$$` cannot stand for `$`, since a path is expanded again by each job that is given the result.
    if "$$" in rest.template or "${" in rest.safe_substitute(dict.fromkeys(names, "name")):
        raise InputError(
            f'"{path}" holds a $ that keepbest cannot expand. '
            "A path may hold environment variables, written ${NAME}, and nothing else of that form."
        )
    if unset := [name for name in names if not os.environ.get(name)]:
        raise InputError(
            f'"{path}" holds a variable, but {unset[0]} is not set. Set it, or write the path in full. '
            "If the $ is part of a folder's name, create that folder first."
        )
    return head + rest.safe_substitute(os.environ)


def note_run(uri: str) -> None:
    """An inline job talks to no server, so the next flow shows MLflow the runs that are noted here."""
    with contextlib.suppress(InputError, OSError):  # `keepbest sync` needs no note.
        data = uri.encode(errors="surrogateescape")
        (home_folder(_NOTES) / hashlib.sha256(data).hexdigest()[:32]).write_bytes(data)


def noted_runs(prefix: str) -> Iterator[str]:
    """The noted runs whose URIs start with `prefix`. A note is dropped when the next run is asked for."""
    for note in sorted((home() / _NOTES).glob("*")):
        with contextlib.suppress(FileNotFoundError):  # Another flow has been quicker.
            if (uri := note.read_bytes().decode(errors="surrogateescape")).startswith(prefix):
                yield uri
                note.unlink()
