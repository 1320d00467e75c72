"""Reading runs and their checkpoints."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from keepbest.errors import (
    DamagedCheckpointError,
    InputError,
    InvalidFileError,
    KeepbestError,
    MissingFileError,
    did_you_mean,
    listing,
)
from keepbest.store import liveness
from keepbest.store.curves import Curves, Logged, read_segments, segments_of
from keepbest.store.documents import checksum
from keepbest.store.journal import RunJournal
from keepbest.store.links import is_link, real
from keepbest.store.location import Location
from keepbest.store.manifest import File, Index, Item, LateScores, Manifest
from keepbest.store.names import attempt_of, check_name, key_of, scores_path, step_folder
from keepbest.store.ranking import best_of_run
from keepbest.store.records import Change, Code, DataSample, RunState, Saved, Start, as_json

_ID_PREFIX = 8

FIT_ITEM = "keepbest-fit"  # What a callback notes of its trainer's fit.


def run_folder(storage: Location, experiment: str, run: str) -> Location:
    return storage / check_name(experiment, "an experiment") / "runs" / check_name(run, "a run")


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
    is_draft: bool = False  # No entry has this state, so the journal cannot explain a file that is missing.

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

    @property
    def home(self) -> Location:
        """The folder of its experiment."""
        return self.storage / self.experiment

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

    @property
    def watched(self) -> str:
        """The key of `eval_step` that its metric is made of, or ""."""
        return key_of(self.state.metric, self.start.config) if self.state.metric else ""

    def start_at(self, path: str) -> Start:
        file = self.folder / path
        if (data := file.read_if_present()) is None:
            raise MissingFileError(f"{file}, the record of a start, is missing. {repair_advice(self.folder)}")
        return Start.parse(data, file)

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
        return StoredCheckpoint(self, self.state.checkpoints[-1]) if self.state.checkpoints else None

    def first_at(self, step: int) -> Saved | None:
        """The checkpoint that a step's plain URI names. A run from before `repeat` was recorded has the last."""
        return self._first_saves.get(step)

    def newest_at(self, step: int) -> Saved | None:
        return self._newest_saves.get(step)

    @functools.cached_property
    def _first_saves(self) -> dict[int, Saved]:
        marked = (damaged.checkpoint for damaged in self.state.damaged)
        return {saved.step: saved for saved in (*marked, *self.state.checkpoints) if not saved.repeat}

    @functools.cached_property
    def _newest_saves(self) -> dict[int, Saved]:
        return {saved.step: saved for saved in self.state.checkpoints}

    def history(self, wanted: Callable[[str], bool] = lambda name: True) -> Curves:
        return self.logged(wanted).curves

    def logged(self, wanted: Callable[[str], bool] = lambda name: True) -> Logged:
        return read_segments(self.folder, self.state, segments_of(self.folder), wanted)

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
            "as_of": as_json(self.state.as_of),
            "best": best.to_json() if best else None,
            "latest": latest.to_json() if latest else None,
            "ingredients": [found.model_dump(mode="json") for found in self.state.ingredients],
            "tags": self.state.tags,
            "note": self.state.note,
            "seconds": self.state.seconds,
            "advice": list(self.state.advice),
            "overlap": self.state.overlap and self.state.overlap.model_dump(mode="json"),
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
        plain = self._is(self.run.newest_at(self.saved.step))
        return f"{self.run}@step={self.saved.step}" + ("" if plain else self._suffix)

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

    @property
    def recipe(self) -> Code | None:
        """The code that can score it: its run's recipe, or a training function with a callback."""
        start = self.start
        return start.recipe or (start.code if start.code and FIT_ITEM in self.manifest.items else None)

    @functools.cached_property
    def manifest(self) -> Manifest:
        file = self.run.folder / self.saved.manifest
        data = file.read_if_present(Manifest.max_bytes)
        if data is None:
            raise self._absent(self.saved.manifest)
        if checksum([data]) != self.saved.id:
            raise self._damaged(file, "has the wrong checksum")
        manifest = Manifest.parse(data, file)
        if manifest.awaits_scores and not self.saved.awaits_scores:
            late = read_late_scores(self.run.folder, self.saved.id)
            scores = self.saved.model_dump(include={"metrics", "data", "data_by_split", "awaits_scores"})
            return manifest.but(**scores, canary=late.canary if late else manifest.canary)
        return manifest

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
            raise self._damaged(self.run.folder / path, "has the wrong checksum")
        return Index.parse(data, self.run.folder / path)

    def file(self, path: str) -> File:
        if path not in self._files:
            raise DamagedCheckpointError(f"{self} refers to {path}, which its manifest does not list.")
        return self._files[path]

    def read_into(self, path: str, buffers: list[memoryview]) -> None:
        """Read a whole file into buffers that add up to its size, and check it."""
        faults = []
        for place in self.places_of(path):
            with contextlib.suppress(MissingFileError):
                if (fault := fault_in(place, self.file(path), buffers)) is None:
                    return
                faults.append(self._damaged(place, fault))
        raise faults[0] if faults else self._absent(path)

    def places_of(self, path: str) -> Iterator[Location]:
        """A pooled file is in the run's folder, or the pool, or both. Any copy that is whole will do."""
        yield self.run.folder / path
        if self.file(path).pooled:
            yield (pool := self.run.folder.parent.parent) / path
            if is_link(self.run.folder) and (own := real(self.run.folder).parent.parent) != real(pool):
                yield own / path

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

    def _damaged(self, file: Location, how: str) -> DamagedCheckpointError:
        return DamagedCheckpointError(f"{self} is damaged: {file} {how}.")

    def _absent(self, path: str) -> KeepbestError:
        now = self.run if self.run.is_draft else read_run(self.run.folder)
        if now and now.state.id != self.run.state.id:
            return KeepbestError(f"{self} was deleted with its run, and another run has taken the name.")
        if now and not now.is_draft and all(saved.id != self.saved.id for saved in now.state.kept):
            return KeepbestError(
                f"{self} was pruned by its run before it could be read, or was removed. "
                "Resolve the reference again, or keep more checkpoints (checkpoint.keep_best, checkpoint.keep_last)."
            )
        if now is None:
            return DamagedCheckpointError(f"{self} was removed with its run, so {self.run.folder / path} is missing.")
        if "_files" in vars(self) and path in self._files and self._files[path].pooled:
            return self._damaged(
                self.run.folder / path,
                f"is missing, and so is {self.run.folder.parent.parent / path}. The run shares it with others of "
                'its experiment. If the run was copied, copy the file too, or use "keepbest copy"',
            )
        return self._damaged(self.run.folder / path, "is missing")


def fault_in(place: Location, file: File, buffers: list[memoryview]) -> str | None:
    """Reads it into the buffers. None if it is what a manifest says."""
    if not place.read_into(buffers):
        return f"is not {file.size} bytes long"
    return None if checksum(buffers) == file.checksum else "has the wrong checksum"


def read_late_scores(folder: Location, checkpoint_id: str) -> LateScores | None:
    """None for a file that cannot be read too, since the checkpoint can be scored again."""
    file = folder / scores_path(checkpoint_id)
    with contextlib.suppress(InvalidFileError, MissingFileError):
        return LateScores.parse(file.read(), file)
    return None


def read_run(folder: Location) -> StoredRun | None:
    try:
        entry = RunJournal(folder).newest()
    except InvalidFileError as error:
        raise InvalidFileError(f"{error} {repair_advice(folder)}") from None
    return StoredRun(folder, entry.state) if entry and entry.state.status != "removed" else None


def repair_advice(run: Location) -> str:
    return f"To mend the run: keepbest repair {run.parent.parent.name}/{run.name}"
