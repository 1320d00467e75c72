"""Finding the experiments of a store, and the runs of an experiment. One that cannot be read hides no other."""

import fnmatch
import logging
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from keepbest.errors import (
    AccessDeniedError,
    InputError,
    InvalidFileError,
    KeepbestError,
    NewerFormatError,
    did_you_mean,
    listing,
)
from keepbest.store.index import Index
from keepbest.store.links import is_link, real
from keepbest.store.location import Location
from keepbest.store.names import check_name
from keepbest.store.runs import StoredRun, read_run, run_folder

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

CONCURRENT_REQUESTS = 32


@dataclass(frozen=True)
class Survey:
    runs: list[StoredRun]  # Oldest first.
    unreadable: dict[Location, KeepbestError]
    vacant: list[Location]  # Folders with no journal, or whose run is being removed.

    @property
    def notes(self) -> list[str]:
        return [f"Left out, unreadable: {folder.name}. {error}" for folder, error in self.unreadable.items()]


def each(place: Location, work: Callable[[T], R], things: Iterable[T]) -> list[R]:
    """`map`, with many requests under way at once where the place is a bucket."""
    if place.is_local:
        return list(map(work, things))
    with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
        return list(pool.map(work, things))


def survey(parent: Location, pattern: str = "*", index: Index | None = None) -> Survey:
    """The runs in a folder. An outage is raised, since a choice among the runs that happened to answer is wrong."""
    index, names = index or Index(parent), parent.folders()

    def read(folder: Location) -> StoredRun | KeepbestError | None:
        try:
            return index.read(folder)
        except (InvalidFileError, NewerFormatError, AccessDeniedError) as error:
            return error

    folders = _each_once([parent / name for name in names if fnmatch.fnmatchcase(name, pattern)])
    each(parent, index.check, index.batches(folder.name for folder in folders))
    found = dict(zip(folders, each(parent, read, folders), strict=True))
    index.keep_only(names)
    index.save()
    return Survey(
        sorted((run for run in found.values() if isinstance(run, StoredRun)), key=lambda run: run.state.created),
        {folder: error for folder, error in found.items() if isinstance(error, KeepbestError)},
        [folder for folder, run in found.items() if run is None],
    )


def _each_once(folders: list[Location]) -> list[Location]:
    """A run that links give several names goes by its own, or else by the first."""
    if not (links := list(filter(is_link, folders))):
        return folders
    names = {real(folder): folder for folder in (*reversed(links), *(one for one in folders if one not in links))}
    return sorted(names.values(), key=str)


def experiments(storage: Location) -> list[str]:
    names = (name for name in storage.folders() if name != "lost+found")  # At the top of a disk, and only root's.
    return [name for name in names if (storage / name / "runs").folders()]


def look_for_runs(storage: Location, experiment: str, pattern: str = "*", *, needs_one: bool = True) -> Survey:
    """Those whose names match. Finding none is an error that says what there is; with `needs_one`, none readable."""
    parent = storage / check_name(experiment, "an experiment") / "runs"
    if not is_pattern(pattern) and (run := read_run(run_folder(storage, experiment, pattern))):
        return Survey([run], {}, [])
    if (found := survey(parent, pattern)).runs or (found.unreadable and not needs_one):
        return found
    for error in found.unreadable.values():
        raise error
    if pattern != "*" and (names := [name for name in parent.folders() if name != pattern]):
        raise InputError(
            f'"{experiment}" has no run "{pattern}".{did_you_mean(pattern, names)} Its runs: {listing(names)}.'
        )
    raise no_such_experiment(storage, experiment)


def no_such_experiment(storage: Location, experiment: str) -> InputError:
    known = [name for name in experiments(storage) if name != experiment]
    return InputError(
        f'There is no experiment "{experiment}" in {storage}.{did_you_mean(experiment, known)} '
        f"Experiments there: {listing(known)}. Name another store with --storage or KEEPBEST_STORAGE."
    )


def find_runs(storage: Location, experiment: str, pattern: str = "*") -> list[StoredRun]:
    """`look_for_runs`, with a warning for each that cannot be read."""
    found = look_for_runs(storage, experiment, pattern)
    for note in found.notes:
        log.warning("%s", note)
    return found.runs


def is_pattern(name: str) -> bool:
    return any(character in name for character in "*?[")
