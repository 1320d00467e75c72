"""Copies of the newest journal entries of an experiment in S3, kept in the home folder to save requests.

No writer knows of the index, and it trusts none. A copy is used only when a listing, made for this very question,
shows that the run's newest entry has the copy's name and ETag. That ETag came in one answer with the copied bytes.
In every other case the run is read as if there were no index, so a lost, old or foreign index costs only time.
"""

import contextlib
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from keepbest.errors import InputError, InvalidFileError, MissingFileError, NewerFormatError
from keepbest.store.backends.base import Listed
from keepbest.store.documents import Record, checksum
from keepbest.store.journal import ENTRY_NAME, Entry, number_of
from keepbest.store.location import Location
from keepbest.store.records import RunState
from keepbest.store.runs import StoredRun, read_run
from keepbest.system.home import home, home_folder

FOLDER = "index"

_LAYOUT = 1  # Raise it when a field changes its meaning, as `tidy` does if gc learns of a new kind of leftover.
_ENTRY = f"journal/{ENTRY_NAME}"
_BULK = "/c"  # A listing need not spell out a run's checkpoints, code and curves.
_RUNS_PER_BATCH = 250  # The pages of one batch follow each other, and batches are listed side by side.
_LONG_JOURNAL = 100  # Listing more entries than this takes longer than a request for that run alone.


class _Copy(Record):
    path: str  # In the run's folder.
    version: str
    text: str
    tidy: str | None = None  # The digest of a listing of the run, in which gc found every checkpoint's file in use.


class _Copies(Record):
    layout: int
    uri: str
    runs: dict[str, _Copy]


class Index:
    """Of one `runs` folder, and for one question: what it has checked is not checked again."""

    def __init__(self, parent: Location) -> None:
        self._parent, self._name = parent, checksum([os.fsencode(parent.uri)])
        self._saved = self._load()
        self._copies = dict(self._saved)
        self._newest: dict[str, Listed] = {}  # What the store has said, by run.

    def batches(self, names: Iterable[str]) -> list[list[str]]:
        """The runs that are yet to be checked, in groups that are worth one listing."""
        alone, together = list[str](), list[str]()
        for name in sorted(set(names) - set(self._newest), key=lambda name: f"{name}/"):
            copy = self._copies.get(name)
            (together if copy and number_of(copy.path) < _LONG_JOURNAL else alone).append(name)
        starts = range(0, len(together), _RUNS_PER_BATCH)
        return [together[start : start + _RUNS_PER_BATCH] for start in starts] + [[name] for name in alone]

    def check(self, batch: Sequence[str]) -> None:
        self._newest.update(self._parent.first_files(batch, "journal", ENTRY_NAME, _BULK))

    def read(self, folder: Location) -> StoredRun | None:
        """The same as `read_run`."""
        copy, newest = self._copies.pop(folder.name, None), self._newest.get(folder.name)
        with contextlib.suppress(MissingFileError, InvalidFileError, NewerFormatError):  # `read_run` explains these.
            if newest:
                if copy and _is_of(copy, newest):
                    data = copy.text.encode()
                else:
                    copy, (data, version) = None, (folder / newest.path).read_with_version()
                entry = Entry[RunState].parse(data, folder / newest.path)
                if entry.edits is None and entry.state.status != "removed":  # A partial entry depends on others.
                    self._copies[folder.name] = copy or _Copy(path=newest.path, version=version, text=data.decode())
                    return StoredRun(folder, entry.state)
        return read_run(folder)

    def still_tidy(self, files: Mapping[str, list[Listed]]) -> set[str]:
        """The runs whose every file is as it was at `note_tidy`. That checks their entries too."""
        copies = {name: copy for name, copy in self._copies.items() if copy.tidy and name in files}
        tidy = {name: copy for name, copy in copies.items() if copy.tidy == _digest(files[name])}
        self._newest |= {name: newest for name in tidy if (newest := _newest_in(files[name]))}
        return set(tidy)

    def note_tidy(self, name: str, files: list[Listed]) -> None:
        """Unless the run has changed between the listing of these files and `read`."""
        if (copy := self._copies.get(name)) and (newest := _newest_in(files)) and _is_of(copy, newest):
            self._copies[name] = copy.but(tidy=_digest(files))

    def last_seen_with(self, text: str, but: Collection[Location]) -> Location | None:
        """A run whose entry once held this text. It is not checked, and only says where to look first."""
        folders = (self._parent / name for name, copy in self._copies.items() if text in copy.text)
        return next((folder for folder in folders if folder not in but), None)

    def keep_only(self, names: Iterable[str]) -> None:
        self._copies = {name: self._copies[name] for name in names if name in self._copies}

    def save(self) -> None:
        """Of two processes the later wins, which loses only time. So does a home that cannot be written."""
        if self._copies == self._saved:
            return
        self._saved = dict(self._copies)
        data = _Copies(layout=_LAYOUT, uri=self._parent.uri, runs=self._copies).to_bytes()
        with contextlib.suppress(InputError, OSError):
            descriptor, temporary = tempfile.mkstemp(dir=(folder := home_folder(FOLDER)), prefix=f"{self._name}.")
            try:
                with open(descriptor, "wb") as file:
                    file.writelines([checksum([data]).encode(), b"\n", data])
                os.replace(temporary, folder / self._name)
            finally:
                Path(temporary).unlink(missing_ok=True)

    def _load(self) -> dict[str, _Copy]:
        with contextlib.suppress(InputError, InvalidFileError, OSError):
            if (home() / FOLDER / self._name).is_file():  # `home_folder` refuses one that another account has made.
                digest, _, data = (home_folder(FOLDER) / self._name).read_bytes().partition(b"\n")
                found = _Copies.parse(data, self._name) if digest == checksum([data]).encode() else None
                if found and (found.layout, found.uri) == (_LAYOUT, self._parent.uri):
                    return found.runs
        return {}


def _is_of(copy: _Copy, file: Listed) -> bool:
    return bool(file.version) and (copy.path, copy.version) == (file.path, file.version)


def _newest_in(files: Iterable[Listed]) -> Listed | None:
    return min((file for file in files if re.fullmatch(_ENTRY, file.path)), key=lambda file: file.path, default=None)


def _digest(files: Iterable[Listed]) -> str:
    return checksum([repr(sorted((file.path, file.size, file.version) for file in files)).encode()])
