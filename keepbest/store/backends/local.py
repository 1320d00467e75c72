"""A folder as the store. fsspec's local writes are neither atomic nor durable, so these are ours."""

import contextlib
import os
import uuid
from collections.abc import Iterator

import fsspec

from keepbest.store.backends.base import Backend, Chunks, Listed
from keepbest.system.home import home


class LocalBackend(Backend):
    def __init__(self) -> None:
        super().__init__(fsspec.filesystem("file"))

    def read(self, uri: str, limit: int) -> bytes:
        with open(uri, "rb") as file:
            return file.read(min(limit, os.fstat(file.fileno()).st_size))

    def names(self, uri: str) -> list[str]:
        try:
            return sorted(os.listdir(uri))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def folders(self, uri: str) -> list[str]:
        return [name for name in self.names(uri) if os.path.isdir(f"{uri}/{name}")]

    def files(self, uri: str) -> list[Listed]:
        found = []
        for folder, _, names in os.walk(uri, onerror=_unless_gone):
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    facts, path = os.lstat(f"{folder}/{name}"), f"{folder}/{name}"[len(uri) :].lstrip("/")
                    identity = (facts.st_dev, facts.st_ino) if facts.st_nlink > 1 else None
                    found.append(Listed(path, facts.st_size, facts.st_mtime, identity))
        return sorted(found, key=lambda file: file.path)

    def link(self, uri: str, name: str) -> None:
        with contextlib.suppress(OSError):  # Linux lets nobody link to a file that they may only read.
            _make_folder(os.path.dirname(name))
            os.link(uri, name)

    def write(self, uri: str, chunks: Chunks) -> None:
        _write(uri, chunks, durable=True)
        with contextlib.suppress(FileNotFoundError):  # A successor has cleared it away, as the commit will find out.
            _sync_folder(os.path.dirname(uri))

    def replace(self, uri: str, data: bytes) -> None:
        with _temporary(uri, data, durable=False) as path:
            os.replace(path, uri)

    def create(self, uri: str, data: bytes) -> bool:
        with _temporary(uri, data, durable=True) as path:
            try:
                os.link(path, uri)
            except FileExistsError:
                if not os.path.samefile(path, uri):  # NFS sends a request again if its answer is lost.
                    return False
        _sync_folder(os.path.dirname(uri))
        return True

    def delete(self, uri: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(uri)

    def remove_if_empty(self, uri: str) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(uri)


def _unless_gone(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error


@contextlib.contextmanager
def _temporary(target: str, data: bytes, *, durable: bool) -> Iterator[str]:
    path = os.path.join(os.path.dirname(target), f".{uuid.uuid4().hex}.tmp")
    try:
        _write(path, [data], durable=durable)
        yield path
    finally:
        with contextlib.suppress(OSError):
            os.unlink(path)


def _write(path: str, chunks: Chunks, *, durable: bool) -> None:
    with open(_open_new(path), "wb") as file:
        file.writelines(chunks)
        file.flush()
        if durable:
            os.fsync(file.fileno())


def _open_new(path: str) -> int:
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    for _ in range(3):  # Pruning may remove an empty folder between its creation and its use.
        try:
            return os.open(path, flags, 0o666)
        except FileNotFoundError:
            _make_folder(os.path.dirname(path))
    return os.open(path, flags, 0o666)


def _make_folder(folder: str) -> None:
    """Like `makedirs`, but each new name is on disk before anything inside it counts as durable."""
    parent = os.path.dirname(folder)
    if not os.path.isdir(parent):
        _make_folder(parent)
    with contextlib.suppress(FileExistsError, FileNotFoundError):
        os.mkdir(folder, 0o700 if folder == os.path.abspath(home()) else 0o777)
        _sync_folder(parent)


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
