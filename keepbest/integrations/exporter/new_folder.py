"""A folder on this machine that ends up with all of its files, or as it was."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from keepbest.errors import InputError

_PARTIAL = ".keepbest-"


@contextlib.contextmanager
def whole_or_absent(folder: Path) -> Iterator[Path]:
    """Gives the folder to write in. That is on the same file system, so that putting it in place copies nothing."""
    try:
        with contextlib.ExitStack() as undo:
            # One that exists may be a mount, or all that this user can write to.
            if exists := os.path.lexists(folder):
                _refuse_used(folder)
            for parent in [parent for parent in reversed(folder.parents) if not parent.exists()]:
                parent.mkdir(exist_ok=True)
                undo.callback(_remove_if_empty, parent)
            partial = (folder if exists else folder.parent) / f"{_PARTIAL}{uuid.uuid4().hex[:12]}"
            partial.mkdir()
            undo.callback(shutil.rmtree, partial, ignore_errors=True)
            yield partial
            for file in filter(Path.is_file, partial.rglob("*")):
                with file.open("rb") as written:
                    os.fsync(written.fileno())  # A network file system may only now say that it is full.
            if exists:
                _refuse_used(folder)  # Another export may have been quicker.
                for name in os.listdir(partial):
                    (partial / name).rename(folder / name)
                    undo.callback((folder / name).rename, partial / name)
                partial.rmdir()
            else:
                partial.rename(folder)
            undo.pop_all()
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror or error}. Nothing was exported.") from None


def _refuse_used(folder: Path) -> None:
    """What a killed export left does not count."""
    if not folder.is_dir() or not all(name.startswith(_PARTIAL) for name in os.listdir(folder)):
        raise InputError(f"{folder} exists and is not empty. Choose a new folder.")


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
