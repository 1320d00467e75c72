"""A place in a store. URIs stay strings throughout, since `Path` damages `scheme://`."""

import contextlib
import errno
import functools
import importlib.util
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO
from urllib.parse import unquote

import fsspec

from keepbest.errors import AccessDeniedError, InputError, MissingFileError, StoreError
from keepbest.store.backends.base import WRITABLE, Backend, Chunks, Listed
from keepbest.store.backends.local import LocalBackend
from keepbest.system.home import default_storage, expand_variables

MAX_DOCUMENT_BYTES = 2**30

_EXTRAS = {"az": "azure", "abfs": "azure", "abfss": "azure", "gs": "gcs", "gcs": "gcs"}  # By scheme.


def absolute_uri(given: str | os.PathLike[str], base: Path | None = None) -> str:
    """The one complete spelling of a folder or URL. A relative folder starts at `base`."""
    text = os.fspath(given).strip()
    _spelled_out(text, base)  # First, so that no later message repeats a password.
    return _spelled_out(expanded(text, base), base)


def expanded(path: str, base: Path | None = None) -> str:
    """With its environment variables filled in."""

    def exists(start: str) -> bool:
        place = Location(_spelled_out(start, base))
        if place.is_local:
            return os.path.lexists(place.uri)
        return "$" not in place.uri.split("/")[2] and bool(place.first_names() or place.exists())

    return expand_variables(path, exists)


def _spelled_out(text: str, base: Path | None) -> str:
    if not text or "\0" in text:
        raise InputError("The storage address is empty or unreadable. Give a folder or s3://bucket/prefix.")
    scheme, separator, rest = text.partition("://")
    scheme = scheme.lower()
    if not separator:
        if meant := re.match(rf"(s3)a?:|({'|'.join(_EXTRAS)}):/", text, re.IGNORECASE):
            raise InputError(f'"{text}" is not a complete address. Write it as {meant[1] or meant[2]}://bucket/prefix.')
        return os.path.abspath((base or Path.cwd()) / os.path.expanduser(text))
    if scheme == "file":
        return _spelled_out(unquote(rest.removeprefix("localhost")), base)
    if re.match(r"[^/]*:[^/]*@", rest) or (scheme in _EXTRAS and re.search(r"[?&]sig=", rest)):
        raise InputError(
            f"The {scheme}:// address holds a password, which would be recorded with every run. "
            "Give credentials in the environment, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    if (scheme := "s3" if scheme == "s3a" else scheme) in ("s3", *_EXTRAS):
        parts = [part for part in rest.split("/") if part]
        if not parts or {".", ".."} & set(parts):
            raise InputError(f'"{text}" is not a usable address. Write it as {scheme}://bucket/prefix.')
        return f"{scheme}://" + "/".join(parts)
    return f"{scheme}://{rest.rstrip('/')}"


def survives_forks(text: str) -> bool:
    """Whether a forked process could use every address in a text."""
    return not re.search(rf"\b({'|'.join(_EXTRAS)})://", text, re.IGNORECASE)


def open_storage(given: str | os.PathLike[str] | None = None) -> "Location":
    """The root of the given store, or of the default one."""
    return Location(absolute_uri(default_storage() if given is None else given))


@dataclass(frozen=True)
class Location:
    """A file or folder. `Backend` describes the operations; failures here name the URI."""

    uri: str

    def __str__(self) -> str:
        return self.uri

    def __truediv__(self, relative: str) -> "Location":
        return Location(f"{self.uri.rstrip('/')}/{relative}")

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return Location(self.uri.rpartition("/")[0] or "/")

    @property
    def is_local(self) -> bool:
        return "://" not in self.uri

    def read(self, limit: int = MAX_DOCUMENT_BYTES) -> bytes:
        return self._within(limit, self.read_start(limit + 1))

    def read_with_version(self) -> tuple[bytes, str]:
        with self._using("read") as backend:
            data, version = backend.read_with_version(self.uri, MAX_DOCUMENT_BYTES + 1)
        return self._within(MAX_DOCUMENT_BYTES, data), version

    def _within(self, limit: int, data: bytes) -> bytes:
        if len(data) > limit:
            raise InputError(f"{self} is over {limit >> 20} MiB, the limit for a file of its kind.")
        return data

    def read_start(self, count: int) -> bytes:
        with self._using("read") as backend:
            return backend.read(self.uri, count)

    def read_if_present(self, limit: int = MAX_DOCUMENT_BYTES) -> bytes | None:
        try:
            return self.read(limit)
        except MissingFileError:
            return None

    def exists(self) -> bool:
        """Whether there is a file here."""
        try:
            self.read_start(1)
        except MissingFileError:
            return False
        return True

    def read_into(self, buffers: Sequence[memoryview]) -> bool:
        with self._using("read") as backend:
            return backend.read_into(self.uri, buffers)

    def open(self) -> IO[bytes]:
        with self._using("read") as backend:
            return backend.open(self.uri)

    def names(self, *, hidden: bool = False) -> list[str]:
        """Those that start with a dot, or the others."""
        with self._using("list") as backend:
            return [name for name in backend.names(self.uri) if name.startswith(".") == hidden]

    def first_names(self, pattern: str = "(?s)[^.].*") -> list[str]:
        with self._using("list") as backend:
            return backend.first_names(self.uri, pattern)

    def first_files(self, folders: Sequence[str], inner: str, pattern: str, bulk: str) -> dict[str, Listed]:
        with self._using("list") as backend:
            return backend.first_files(self.uri, folders, inner, pattern, bulk)

    def folders(self) -> list[str]:
        with self._using("list") as backend:
            return [name for name in backend.folders(self.uri) if not name.startswith(".")]

    def absent_folders(self) -> list["Location"]:
        """Those that writing a file in this folder would make, innermost first."""
        places = (self.uri, *map(str, Path(self.uri).parents)) if self.is_local else ()
        return [Location(place) for place in places if not os.path.exists(place)]

    def walk(self) -> list[str]:
        return [file.path for file in self.files()]

    def files(self) -> list[Listed]:
        with self._using("list") as backend:
            return backend.files(self.uri)

    def unfinished_uploads(self) -> list[Listed]:
        with self._using("list the uploads to") as backend:
            return backend.unfinished_uploads(self.uri)

    def abort_upload(self, upload: str) -> None:
        with self._using("abort an upload to") as backend:
            backend.abort_upload(self.uri, upload)

    def link_as(self, name: "Location") -> None:
        with self._using("write") as backend:
            backend.link(self.uri, name.uri)

    def write(self, chunks: Chunks) -> None:
        with self._using("write") as backend:
            backend.write(self.uri, chunks)

    def replace(self, data: bytes) -> None:
        with self._using("write") as backend:
            backend.replace(self.uri, data)

    def create(self, data: bytes) -> bool:
        with self._using("write") as backend:
            return backend.create(self.uri, data)

    def delete(self) -> None:
        with self._using("delete") as backend:
            backend.delete(self.uri)

    def delete_together(self, files: Sequence["Location"]) -> bool:
        with self._using("delete in") as backend:
            return backend.delete_together([file.uri for file in files])

    def remove_if_empty(self) -> None:
        with self._using("delete") as backend:
            backend.remove_if_empty(self.uri)

    @contextlib.contextmanager
    def _using(self, verb: str) -> Iterator[Backend]:
        scheme = "file" if self.is_local else self.uri.partition("://")[0]
        # s3fs is not fork-safe and reads its settings once, so each process and setting gets its own.
        settings = tuple(map(os.environ.get, _SETTINGS)) if scheme != "file" else ()
        try:
            yield _backend(scheme, os.getpid(), settings)
        except OSError as error:
            absent = verb == "read" and isinstance(error, FileNotFoundError | NotADirectoryError)
            denied = isinstance(error, PermissionError) or error.errno == errno.EROFS
            kind = MissingFileError if absent else AccessDeniedError if denied else StoreError
            raise kind(f"Cannot {verb} {self}: {error.strerror or error}.") from error


_SETTINGS = (
    *("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_PROFILE"),
    *(f"AZURE_STORAGE_{name}" for name in ("ENDPOINT", "ACCOUNT_NAME", "ACCOUNT_KEY", "CONNECTION_STRING")),
    "GOOGLE_APPLICATION_CREDENTIALS",
)


@functools.cache
def _backend(scheme: str, pid: int, settings: tuple[str | None, ...]) -> Backend:
    if scheme == "file":
        return LocalBackend()
    if scheme == "s3":
        from keepbest.store.backends.s3 import S3Backend  # Half a second of imports that a folder does not need.

        return S3Backend()
    if scheme in _EXTRAS and importlib.util.find_spec("obstore"):
        from keepbest.store.backends.blobs import BlobBackend

        return BlobBackend(is_google=_EXTRAS[scheme] == "gcs")
    install = f'Run: pip install "keepbest[{_EXTRAS[scheme]}]".' if scheme in _EXTRAS else None
    try:
        return Backend(fsspec.filesystem(scheme), install)
    except (ImportError, ValueError, TypeError) as error:
        reason = f". {install}" if install else f": {error}. {WRITABLE}"
        raise InputError(f"Cannot open {scheme}:// addresses{reason}") from None
