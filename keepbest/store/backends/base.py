"""The few file operations that the store needs, and their read-only form over any fsspec URL."""

import re
import time
from collections.abc import Sequence
from typing import IO, Any, NamedTuple, cast

from fsspec.core import strip_protocol
from fsspec.utils import tokenize

from keepbest.errors import AccessDeniedError, InputError

Chunks = Sequence[bytes | memoryview]

WRITABLE = "Use a folder, or an s3://, az:// or gs:// address, as the storage."


class Listed(NamedTuple):
    path: str  # Relative to the folder that was listed.
    size: int
    modified: float  # By the store's own clock.
    identity: object = None  # Equal for two names of one file. An unfinished upload has its id here.
    version: str = ""  # In a bucket: text that changes whenever the content does.


class ReadOnlyError(InputError, AccessDeniedError):
    """Nobody can write to an address of this kind."""


class Backend:
    """Reads through fsspec. The backends that can create a file atomically also write.

    Methods take full URIs and raise `OSError`; an absent file is `FileNotFoundError`.
    """

    def __init__(self, filesystem: Any, advice: str | None = None) -> None:
        """`advice` is for someone who tries to write."""
        self.fs, self._advice = filesystem, advice or WRITABLE

    def read(self, uri: str, limit: int) -> bytes:
        """At most `limit` bytes from the start of the file."""
        with self.fs.open(uri, "rb") as file:
            return bytes(file.read(limit))

    def read_with_version(self, uri: str, limit: int) -> tuple[bytes, str]:
        """With the `Listed.version` of these very bytes, or "" where a read does not tell it."""
        return self.read(uri, limit), ""

    def read_into(self, uri: str, buffers: Sequence[memoryview]) -> bool:
        """Fill the buffers in order. False if the file is not exactly their length."""
        with self.fs.open(uri, "rb") as file:
            filled = all(file.readinto(buffer) == len(buffer) for buffer in buffers)
            return filled and not file.read(1)

    def open(self, uri: str) -> IO[bytes]:
        """For reading parts of a file that is not the store's own, such as Parquet."""
        return cast(IO[bytes], self.fs.open(uri, "rb"))

    def names(self, uri: str) -> list[str]:
        """What a folder holds, sorted. An absent folder holds nothing."""
        self.fs.invalidate_cache()
        try:
            paths = self.fs.ls(uri, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    def first_names(self, uri: str, pattern: str) -> list[str]:
        """The first of the `names` that match, where a backend can get those more cheaply than all."""
        return [name for name in self.names(uri) if re.fullmatch(pattern, name)]

    def first_files(self, uri: str, folders: Sequence[str], inner: str, pattern: str, bulk: str) -> dict[str, Listed]:
        """By folder, the first file in its `inner` folder whose name matches, with a path that starts at `inner`.

        Any folder may be left out, and all are where a backend has no quick way. They come in the order of their
        paths. `bulk` is a text that no wanted path holds, and many others do.
        """
        return {}

    def folders(self, uri: str) -> list[str]:
        """Those of `names` that are not files."""
        return [name for name in self.names(uri) if self.fs.isdir(f"{uri}/{name}")]

    def files(self, uri: str) -> list[Listed]:
        """Every file below a folder."""
        root = strip_protocol(uri).rstrip("/")
        found = self.fs.find(uri, detail=True)
        return [
            Listed(path[len(root) + 1 :], facts["size"] or 0, time.time(), version=str(tokenize(facts)))
            for path, facts in found.items()
        ]

    def unfinished_uploads(self, uri: str) -> list[Listed]:
        """Those below a folder, where the store keeps and bills them for ever."""
        return []

    def abort_upload(self, uri: str, upload: str) -> None:
        raise self._read_only(uri)

    def link(self, uri: str, name: str) -> None:
        """Give a file a second name that takes no room, where the store can."""

    def write(self, uri: str, chunks: Chunks) -> None:
        """Store a file under a name that nobody else uses; durable on return."""
        raise self._read_only(uri)

    def replace(self, uri: str, data: bytes) -> None:
        """Overwrite a small file, so that readers see the old or the new one."""
        raise self._read_only(uri)

    def create(self, uri: str, data: bytes) -> bool:
        """Store a file, atomically and durably, unless it exists. Of racing callers one wins.

        A request that arrived, and was sent again because its answer did not, has won. In a bucket that shows by
        the content, so callers who race must differ in theirs.
        """
        raise self._read_only(uri)

    def delete(self, uri: str) -> None:
        """Remove a file if it exists."""
        raise self._read_only(uri)

    def delete_together(self, uris: Sequence[str]) -> bool:
        """With one request, where the store can. False if any may be left, for `delete` to remove or explain."""
        return False

    def remove_if_empty(self, uri: str) -> None:
        """Remove a folder that holds nothing. Object stores have no such thing."""

    def _read_only(self, uri: str) -> ReadOnlyError:
        return ReadOnlyError(
            f"keepbest can read {uri} but not write there: writing needs an atomic create-if-absent. {self._advice}"
        )
