"""`keepbest.files`: a recipe's data files with their versions, and how a snapshot's have changed since."""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypedDict

from fsspec.utils import glob_translate

from keepbest.errors import InputError
from keepbest.store.location import Location, absolute_uri

_MOST_FILES = 100_000


class DataFile(TypedDict):
    path: str
    size: int
    version: str


def files(pattern: str | os.PathLike[str]) -> list[DataFile]:
    """The files that match, such as "data/*.parquet" or "s3://bucket/days/**/*.csv", sorted by path.

    A folder stands for all that it holds. Return them from `Recipe.snapshot`, alone or within any other JSON.
    """
    place = Location(absolute_uri(pattern))
    found = _on_disk(place.uri) if place.is_local else _in_bucket(place.uri)
    if len(found) > _MOST_FILES:
        raise InputError(
            f"{place} matches {len(found):,} files, and a snapshot may list {_MOST_FILES:,}. "
            "Narrow the pattern, or list an index of the files."
        )
    return sorted(found, key=lambda file: file["path"])


def files_in(snapshot: Any) -> list[DataFile]:
    """Those that a snapshot lists, each of them once."""
    return list({file["path"]: file for file in _entries(snapshot)}.values())


def changed_files(snapshot: Any) -> list[str]:
    """The paths of those that are gone, or are not as the snapshot has them."""
    then = files_in(snapshot)
    now = {path: _stat(path) for file in then if "://" not in (path := file["path"]) and os.path.isfile(path)}
    for folder in {Location(file["path"]).parent.uri for file in then if "://" in file["path"]}:
        now |= {file["path"]: file for file in _below(Location(folder))}
    return [file["path"] for file in then if now.get(file["path"]) != file]


def _entries(value: Any) -> Iterator[DataFile]:
    if isinstance(value, Mapping) and {key: type(one) for key, one in value.items()} == DataFile.__annotations__:
        yield DataFile(path=value["path"], size=value["size"], version=value["version"])
    elif isinstance(value, Mapping | list):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _entries(inner)


def _on_disk(pattern: str) -> list[DataFile]:
    """The part of the pattern that exists is taken literally, since a folder's name may hold a bracket."""
    top = pattern
    while not os.path.exists(top):
        top = os.path.dirname(top)
    rest = pattern[len(top) :] or ("/**" if os.path.isdir(top) else "")
    return [_stat(path) for path in glob.glob(glob.escape(top) + rest, recursive=True) if os.path.isfile(path)]


def _stat(path: str) -> DataFile:
    facts = os.stat(path)
    return DataFile(path=path, size=facts.st_size, version=str(facts.st_mtime_ns))


def _in_bucket(pattern: str) -> list[DataFile]:
    fixed = re.split(r"[*?\[]", pattern)[0]
    if fixed == pattern and not Location(pattern).exists():
        return _below(Location(pattern))
    if fixed.count("/") < 3:
        raise InputError(f"{pattern} has a wildcard in the name of its bucket. Name one bucket.")
    matches = re.compile(glob_translate(pattern)).match
    return [file for file in _below(Location(fixed.rpartition("/")[0])) if matches(file["path"])]


def _below(folder: Location) -> list[DataFile]:
    """Hidden files are passed over, as a shell does on a disk."""
    return [
        DataFile(path=(folder / file.path).uri, size=file.size, version=file.version)
        for file in folder.files()
        if "/." not in f"/{file.path}"
    ]
