"""The files that a recipe reads as it runs. Python reports each `open` to an audit hook, which notes the user's."""

import contextlib
import functools
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any, Literal

from keepbest.recipe.private_files import is_credential
from keepbest.recipe.source import source_checksum
from keepbest.state.authors import is_keepbest_file, is_library_file
from keepbest.store.documents import checksum

SMALL_BYTES = 2**20
_MOST_SMALL_FILES = 100
_MOST_FILES = 2000
_HASHED_BYTES = 16 * 2**20

Purpose = Literal["code", "data", "examples"]

_watching: list["OpenedFiles"] = []
_purposes: list[Purpose] = ["code"]


class OpenedFiles:
    """What is read while one example is fetched is left out: the example's own hash stands for it."""

    def __init__(self, *, of_examples: bool = False) -> None:
        self.of_examples = of_examples  # It is not left out after all.
        self.read: dict[str, bool] = {}  # By absolute path: whether only `dataset` has read it.
        self._written: set[str] = set()
        self._recent: set[str] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        _install_hook()
        _watching.append(self)
        try:
            yield
        finally:
            _watching.remove(self)

    def inputs(self) -> dict[str, bool]:
        """Without what the recipe writes too, such as its log or its cache."""
        return {
            path: data for path, data in list(self.read.items()) if path not in self._written and os.path.isfile(path)
        }

    def was_read_again(self, file: Path) -> bool:
        """Since this was last asked."""
        again = str(file) in self._recent
        self._recent.discard(str(file))
        return again

    def small_files(self, root: Path, data_paths: Iterable[str]) -> dict[str, bool]:
        """The files that count as part of the recipe, relative to its folder. Hidden files and credentials do not."""
        declared, found = [Path(path) for path in data_paths], {}
        for file, is_data in ((Path(path), is_data) for path, is_data in self.inputs().items()):
            if not file.is_relative_to(root) or any(map(file.is_relative_to, declared)):
                continue
            parts = file.relative_to(root).parts
            if any(part.startswith(".") or "\\" in part for part in parts) or file.stat().st_size > SMALL_BYTES:
                continue
            if not is_credential(root, path := "/".join(parts)):
                found[path] = is_data
        code = {path: False for path, is_data in found.items() if not is_data}
        return found if len(found) <= _MOST_SMALL_FILES else dict(list(code.items())[:_MOST_SMALL_FILES])

    def stamps(self, root: Path | None) -> dict[str, str]:
        """What `unchanged` compares. Paths within the code's folder are relative, since it may be a copy."""
        names = (
            os.path.relpath(path, root) if root and Path(path).is_relative_to(root) else path for path in self.inputs()
        )
        return {name: _stamp(Path(root or "", name)) for name in names}

    def _note(self, path: str, writes: bool) -> None:
        if writes:
            self._written.add(path)
        elif (self.of_examples or _purposes[-1] != "examples") and len(self.read) < _MOST_FILES:
            self.read[path] = self.read.get(path, True) and _purposes[-1] == "data"
            self._recent.add(path)


def unchanged(stamps: Mapping[str, str], root: Path | None) -> bool:
    return all(_stamp(Path(root or "", name)) == stamp for name, stamp in stamps.items())


class Reading:
    """A class, since it is entered for every batch and a generator would cost several times as much."""

    def __init__(self, purpose: Purpose) -> None:
        self._purpose = purpose

    def __enter__(self) -> None:
        _purposes.append(self._purpose)

    def __exit__(self, *_: object) -> None:
        _purposes.pop()


def _stamp(file: Path) -> str:
    try:
        facts = file.stat()
        if facts.st_size > _HASHED_BYTES:
            return f"{facts.st_size} bytes, {facts.st_mtime_ns}"
        return (source_checksum if facts.st_size <= SMALL_BYTES else lambda data: checksum([data]))(file.read_bytes())
    except OSError:
        return "unreadable"


@functools.cache
def _install_hook() -> None:
    """Python cannot remove an audit hook, so the first job installs one, which does nothing between jobs."""
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if not _watching or event not in ("open", "os.rename", "sqlite3.connect"):
        return
    target = arguments[event == "os.rename"]
    writes = event == "os.rename" or (event == "open" and bool(arguments[2] & (os.O_WRONLY | os.O_RDWR)))
    is_unwanted = _purposes[-1] == "examples" and not (writes or _watching[-1].of_examples)
    if is_unwanted or not isinstance(target, str | bytes | os.PathLike):
        return
    path = os.path.abspath(os.fsdecode(target))
    if is_library_file(path) or path.startswith(("/proc/", "/sys/", "/dev/")) or not _by_user(sys._getframe(1)):
        return
    if "__pycache__" in path:
        if writes or not path.endswith(".pyc"):
            return
        path = importlib.util.source_from_cache(path)
    for watcher in _watching:
        watcher._note(path, writes)


def _by_user(frame: FrameType | None) -> bool:
    while frame is not None and is_library_file(name := frame.f_code.co_filename) and not is_keepbest_file(name):
        frame = frame.f_back
    return frame is not None and not is_keepbest_file(frame.f_code.co_filename)
