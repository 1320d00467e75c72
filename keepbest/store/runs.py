"""Reading runs and their checkpoints."""

import fnmatch
import functools
import math
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from keepbest.errors import (
    DamagedCheckpointError,
    InputError,
    KeepbestError,
    MissingFileError,
    did_you_mean,
    listing,
)
from keepbest.store import liveness
from keepbest.store.curves import Curves, read_history
from keepbest.store.documents import checksum
from keepbest.store.journal import Journal
from keepbest.store.location import Location
from keepbest.store.manifest import File, Index, Item, Manifest
from keepbest.store.names import attempt_of, check_name, step_folder
from keepbest.store.ranking import best_of_run
from keepbest.store.records import Change, DataSample, RunState, Saved, Start

CONCURRENT_REQUESTS = 32
_ID_PREFIX = 8


def run_folder(storage: Location, experiment: str, run: str) -> Location:
    return storage / check_name(experiment, "an experiment") / "runs" / check_name(run, "a run")


def run_journal(folder: Location) -> Journal[RunState]:
    return Journal(folder / "journal", RunState)


def start_file(folder: Location, token: str) -> Location:
    return folder / f"starts/{token}.json"


def json_numbers(metrics: Mapping[str, float]) -> dict[str, float | None]:
    """Scores for JSON output, which has no NaN or infinity: those become null."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


@dataclass(frozen=True)
class StoredRun:
    """A run as one journal entry describes it."""

    folder: Location
    state: RunState

    @property
    def experiment(self) -> str:
        # The folders' names win, so that a run which was copied or renamed goes by its new name.
        return self.folder.parent.parent.name if self.folder.parent.name == "runs" else self.state.experiment

    @property
    def name(self) -> str:
        return self.folder.name if self.folder.parent.name == "runs" else self.state.run

    @property
    def storage(self) -> Location:
        return self.folder.parent.parent.parent

    def __str__(self) -> str:
        return f"{self.experiment}/{self.name}"

    @functools.cached_property
    def status(self) -> str:
        """running, finished, failed, stopped, or lost: its owner died without a word."""
        if self.state.status == "running" and not liveness.is_alive(self.folder, self.state.owner):
            # Look again: the owner may have finished and exited since this state was read.
            newest = read_run(self.folder)
            unchanged = newest is None or newest.state.owner == self.state.owner
            if newest and (not unchanged or newest.state.status != "running"):
                return newest.status
            return "lost"
        return self.state.status

    @functools.cached_property
    def start(self) -> Start:
        return self.start_at(self.state.start)

    def start_at(self, path: str) -> Start:
        file = self.folder / path
        return Start.parse(file.read(), file)

    @property
    def last_saved(self) -> "StoredCheckpoint | None":
        """The latest, or else one that is marked as damaged."""
        return self.latest or (StoredCheckpoint(self, self.state.kept[-1]) if self.state.kept else None)

    @property
    def checkpoints(self) -> list["StoredCheckpoint"]:
        return [StoredCheckpoint(self, saved) for saved in self.state.checkpoints]

    @property
    def best(self) -> "StoredCheckpoint | None":
        saved = best_of_run(self.state)
        return StoredCheckpoint(self, saved) if saved else None

    @property
    def latest(self) -> "StoredCheckpoint | None":
        return self.checkpoints[-1] if self.state.checkpoints else None

    def first_at(self, step: int) -> Saved | None:
        """The checkpoint that a step's plain URI names. A run from before `repeat` was recorded has the last."""
        marked = (damaged.checkpoint for damaged in self.state.damaged)
        found = [saved for saved in (*marked, *self.state.checkpoints) if saved.step == step and not saved.repeat]
        return found[-1] if found else None

    def history(self) -> Curves:
        return read_history(self.folder, self.state)

    def to_json(self) -> dict[str, Any]:
        best, latest = self.best, self.latest
        return {
            "experiment": self.experiment,
            "run": self.name,
            "uri": self.folder.uri,
            "status": self.status,
            "message": self.state.message,
            "step": self.state.step,
            "total_steps": self.state.total_steps,
            "params": self.state.params,
            "metric": self.state.metric,
            "mode": self.state.mode,
            "best": best.to_json() if best else None,
            "latest": latest.to_json() if latest else None,
            "seconds": self.state.seconds,
            "attempts": [found.model_dump(include={"number", "from_step", "workers"}) for found in self.state.attempts],
            "fork": self.state.fork and self.state.fork.model_dump(mode="json"),
            "changes": [
                found.model_dump(mode="json", include={"step", "time", "what"}) for found in self.state.changes
            ],
        }


@dataclass(frozen=True)
class StoredCheckpoint:
    """A committed checkpoint. Everything read through it is checked against its id."""

    run: StoredRun
    saved: Saved

    @property
    def uri(self) -> str:
        """It never names other weights of this run: a later save of the same step gets a suffix."""
        plain = not self.saved.repeat and self._is(self.run.first_at(self.saved.step))
        return (self.run.folder / step_folder(self.saved.step)).uri + ("" if plain else self._suffix)

    def __str__(self) -> str:
        newest = next((saved for saved in reversed(self.run.state.checkpoints) if saved.step == self.saved.step), None)
        return f"{self.run}@step={self.saved.step}" + ("" if self._is(newest) else self._suffix)

    @property
    def later_changes(self) -> list[Change]:
        return [change for change in self.run.state.changes if change.attempt > attempt_of(self.saved.manifest)]

    @property
    def params(self) -> dict[str, Any] | None:
        """This, `start` and `training_data` are what it was trained with, whatever its run has accepted since."""
        return next(iter(self.later_changes), self.run.state).params

    @functools.cached_property
    def start(self) -> Start:
        path = next((change.start for change in self.later_changes), None)
        return self.run.start_at(path) if path else self.run.start

    @property
    def training_data(self) -> DataSample | None:
        return next(iter(self.later_changes), self.run.state).training_data

    @functools.cached_property
    def manifest(self) -> Manifest:
        file = self.run.folder / self.saved.manifest
        data = file.read_if_present(Manifest.max_bytes)
        if data is None:
            raise self._absent(self.saved.manifest)
        if checksum([data]) != self.saved.id:
            raise self._damaged(self.saved.manifest, "has the wrong checksum")
        return Manifest.parse(data, file)

    def item(self, name: str) -> Item:
        if name not in self.manifest.items:
            raise InputError(
                f'{self} has no item "{name}".{did_you_mean(name, self.item_names)} '
                f"Its items: {listing(self.item_names)}."
            )
        return self.manifest.items[name]

    @property
    def item_names(self) -> tuple[str, ...]:
        """What the user saved, without side files and keepbest's own record of the loop."""
        return tuple(name for name, item in self.manifest.items.items() if item.kind not in ("loop", "files"))

    def index(self, name: str) -> Index:
        """Of any size: the manifest says how much to read."""
        path = self.item(name).index
        try:
            data = (self.run.folder / path).read_start(self.file(path).size + 1)
        except MissingFileError:
            raise self._absent(path) from None
        if checksum([data]) != self.file(path).checksum:
            raise self._damaged(path, "has the wrong checksum")
        return Index.parse(data, self.run.folder / path)

    def file(self, path: str) -> File:
        if path not in self._files:
            raise DamagedCheckpointError(f"{self} refers to {path}, which its manifest does not list.")
        return self._files[path]

    def read_into(self, path: str, buffers: list[memoryview]) -> None:
        """Read a whole file into buffers that add up to its size, and check it."""
        try:
            whole = (self.run.folder / path).read_into(buffers)
        except MissingFileError:
            raise self._absent(path) from None
        if not whole:
            raise self._damaged(path, f"is not {self.file(path).size} bytes long")
        if checksum(buffers) != self.file(path).checksum:
            raise self._damaged(path, "has the wrong checksum")

    def verify(self) -> list[str]:
        """Check every file. Returns one sentence for each that is damaged."""

        def problem(path: str) -> str | None:
            try:
                self.read_into(path, [memoryview(bytearray(self.file(path).size))])
            except DamagedCheckpointError as error:
                return str(error)
            return None

        try:
            paths = list(self._files)
        except DamagedCheckpointError as error:
            return [str(error)]
        with ThreadPoolExecutor(4) as pool:
            return [found for found in pool.map(problem, paths) if found]

    def is_whole(self, suspect: str = "") -> bool:
        """Stops at the first damaged file, and starts with those that `suspect` names."""
        try:
            for path in sorted(self._files, key=lambda path: path not in suspect):
                self.read_into(path, [memoryview(bytearray(self.file(path).size))])
        except DamagedCheckpointError:
            return False
        return True

    def check(self) -> None:
        if problems := self.verify():
            raise DamagedCheckpointError("\n".join(problems))

    def to_json(self) -> dict[str, Any]:
        return {
            "uri": self.uri,
            "id": self.saved.id,
            "experiment": self.run.experiment,
            "run": self.run.name,
            "step": self.saved.step,
            "epoch": self.saved.epoch,
            "metrics": json_numbers(self.saved.metrics),
            "params": self.params,
        }

    @functools.cached_property
    def _files(self) -> dict[str, File]:
        return self.manifest.files

    @property
    def _suffix(self) -> str:
        return f"-{self.saved.id[:_ID_PREFIX]}"

    def _is(self, other: Saved | None) -> bool:
        """Also where there is no other to mistake it for."""
        return other is None or other.id == self.saved.id

    def _damaged(self, path: str, how: str) -> DamagedCheckpointError:
        return DamagedCheckpointError(f"{self} is damaged: {self.run.folder / path} {how}.")

    def _absent(self, path: str) -> KeepbestError:
        now = read_run(self.run.folder)
        if now and now.state.id != self.run.state.id:
            return KeepbestError(f"{self} was deleted with its run, and another run has taken the name.")
        if now and all(saved.id != self.saved.id for saved in now.state.kept):
            return KeepbestError(
                f"{self} was pruned by its run before it could be read. "
                "Resolve the reference again, or keep more checkpoints (checkpoint.keep_best, checkpoint.keep_last)."
            )
        return self._damaged(path, "is missing")


def read_run(folder: Location) -> StoredRun | None:
    entry = run_journal(folder).newest()
    return StoredRun(folder, entry.state) if entry else None


def read_runs(folders: Iterable[Location]) -> list[StoredRun]:
    """Oldest first. A folder with no journal is no run."""
    folders = list(folders)
    if len(folders) > 1 and not folders[0].is_local:
        with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
            found = list(pool.map(read_run, folders))
    else:
        found = [read_run(folder) for folder in folders]
    return sorted((run for run in found if run), key=lambda run: run.state.created)


def experiments(storage: Location) -> list[str]:
    names = (name for name in storage.folders() if name != "lost+found")  # At the top of a disk, and only root's.
    return [name for name in names if (storage / name / "runs").folders()]


def find_runs(storage: Location, experiment: str, pattern: str = "*") -> list[StoredRun]:
    """The runs whose names match, oldest first. Finding none is an error that says what there is."""
    parent = storage / check_name(experiment, "an experiment") / "runs"
    if not is_pattern(pattern) and (run := read_run(run_folder(storage, experiment, pattern))):
        return [run]
    names = parent.folders()
    if found := read_runs(parent / name for name in names if fnmatch.fnmatchcase(name, pattern)):
        return found
    if names and pattern != "*":
        raise InputError(
            f'"{experiment}" has no run "{pattern}".{did_you_mean(pattern, names)} Its runs: {listing(names)}.'
        )
    known = [name for name in experiments(storage) if name != experiment]
    raise InputError(
        f'There is no experiment "{experiment}" in {storage}.{did_you_mean(experiment, known)} '
        f"Experiments there: {listing(known)}. Name another store with --storage or KEEPBEST_STORAGE."
    )


def is_pattern(name: str) -> bool:
    return any(character in name for character in "*?[")
