"""A folder for TensorBoard, with one event file for each run. `sync` sets it up, and jobs then keep it level."""

import contextlib
import importlib
import itertools
import logging
import os
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

from filelock import FileLock

from keepbest.errors import InputError, InvalidFileError, KeepbestError
from keepbest.store.curves import Logged, last_step_of, read_segments, segments_of
from keepbest.store.documents import Record, checksum
from keepbest.store.finding import survey
from keepbest.store.links import real
from keepbest.store.location import Location
from keepbest.store.runs import StoredRun, read_run
from keepbest.system.home import home, home_folder

log = logging.getLogger(__name__)

_STORE, _CURSOR, _EVENTS = ".keepbest-store", ".keepbest.json", "events.out.tfevents.{}.keepbest"
_POLL_SECONDS, _ENDING_SECONDS = 10, 30


class _Cursor(Record):
    """How far a run's event file goes."""

    run: str
    last_steps: dict[int, float]  # Of the attempts that are superseded.
    file: int  # The number in its name.
    size: int = 0
    segments: dict[int, int] = {}  # The last that was read, by attempt.
    reached: dict[str, int] = {}  # The last step, by name.
    has_repeats: bool = False


class View:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def set_up(cls, storage: Location, given: str) -> Self:
        """From now on, this is the store's view for every job with the same home."""
        if "://" in given:
            raise InputError(f"TensorBoard's view is a folder on this machine, not {given[:200]}.")
        folder, store = Path(given).expanduser().absolute(), os.fsencode(real(storage).uri)
        with _using(folder):
            folder.mkdir(parents=True, exist_ok=True)
            if (folder / _STORE).exists() and (other := (folder / _STORE).read_bytes()) != store:
                raise InputError(f"{folder} shows the store {os.fsdecode(other)}. Choose another folder, or delete it.")
            (folder / _STORE).write_bytes(store)
            (home_folder("tensorboard") / checksum([store])).write_bytes(os.fsencode(folder))
        return cls(folder)

    @classmethod
    def of(cls, storage: Location) -> Self | None:
        """Deleting a view's folder ends it."""
        store = os.fsencode(real(storage).uri)
        with contextlib.suppress(OSError):
            folder = Path(os.fsdecode((home() / "tensorboard" / checksum([store])).read_bytes()))
            return cls(folder) if (folder / _STORE).read_bytes() == store else None
        return None

    def sync(self, experiment: Location) -> None:
        found = survey(experiment / "runs")
        shown = {cursor.parent.name for cursor in (self.folder / experiment.name).glob(f"*/{_CURSOR}")}
        names = shown | {run.name for run in found.runs}
        for name in sorted(names - {folder.name for folder in found.unreadable}):
            self.update(experiment / "runs" / name)

    def experiments(self) -> set[str]:
        return {cursor.parent.parent.name for cursor in self.folder.glob(f"*/*/{_CURSOR}")}

    def update(self, folder: Location, *, final: bool = True) -> None:
        """Adds what is new. An event cannot be taken back, so a file that holds superseded ones is replaced."""
        place = self.folder / folder.parent.parent.name / folder.name
        with _using(self.folder), FileLock(self.folder / ".keepbest.lock"):
            if (run := read_run(folder)) is None:
                _clear(place, but=None)
                return
            before, blank = _cursor_in(place), _blank_cursor(run, place)
            is_good = before and (before.run, before.last_steps) == (blank.run, blank.last_steps)
            after = _write(place, run, before if before and is_good else blank)
            if final and after.has_repeats:
                _write(place, run, _blank_cursor(run, place))


def update_views(runs: Iterable[Location]) -> None:
    """After these have changed or gone. A view must never fail the work that it shows."""
    for run in runs:
        _try_update(run, final=True)


@contextlib.contextmanager
def following(run: Location) -> Iterator[None]:
    """Keeps the view of the run's store level with it, if there is one or one is set up meanwhile."""
    done = threading.Event()

    def follow() -> None:
        works = True
        while not done.wait(_POLL_SECONDS):
            works = _try_update(run, final=False, speaks=works) and works
        _try_update(run, final=True, speaks=works)

    if View.of(run.parent.parent.parent):  # Now, since a process should not fork while one of its threads imports.
        importlib.import_module("keepbest.results.tensorboard.events")
    (thread := threading.Thread(target=follow, name="keepbest-tensorboard", daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join(_ENDING_SECONDS)


def _try_update(run: Location, *, final: bool, speaks: bool = True) -> bool:
    try:
        if view := View.of(run.parent.parent.parent):
            view.update(run, final=final)
    except KeepbestError as error:
        if speaks:
            log.warning('TensorBoard is behind. %s Nothing is lost; "keepbest sync" fills the gap.', error)
        return False
    return True


def _write(place: Path, run: StoredRun, cursor: _Cursor) -> _Cursor:
    from keepbest.results.tensorboard import events

    keys = [
        (attempt, number) for attempt, number in segments_of(run.folder) if number > cursor.segments.get(attempt, -1)
    ]
    if cursor.size and not keys:
        return cursor
    logged, file = read_segments(run.folder, run.state, keys), place / _EVENTS.format(cursor.file)
    place.mkdir(parents=True, exist_ok=True)
    _clear(place, but=file)
    with file.open("ab") as stream:
        stream.writelines(
            itertools.chain([] if cursor.size else [events.opening()], events.records(run.folder, logged))
        )
    steps = list(_steps(logged))
    cursor = cursor.but(
        size=file.stat().st_size,
        segments=cursor.segments | dict(keys),
        reached=cursor.reached | dict(steps),
        has_repeats=cursor.has_repeats or any(step <= cursor.reached.get(name, -1) for name, step in steps),
    )
    (place / _CURSOR).write_bytes(cursor.to_bytes())
    return cursor


def _steps(logged: Logged) -> Iterator[tuple[str, int]]:
    """The first and the last of each curve, and that of all else."""
    yield from ((name, points[end].step) for name, points in logged.curves.items() for end in (0, -1))
    yield from ((media.name, media.step) for media in logged.media)


def _cursor_in(place: Path) -> _Cursor | None:
    """None unless its event file is as it says. A writer may have been killed between the two."""
    with contextlib.suppress(FileNotFoundError, InvalidFileError):
        cursor = _Cursor.parse((place / _CURSOR).read_bytes(), place)
        return cursor if (place / _EVENTS.format(cursor.file)).stat().st_size == cursor.size else None
    return None


def _blank_cursor(run: StoredRun, place: Path) -> _Cursor:
    """TensorBoard goes on to a file only if its name comes after the last one's."""
    taken = (int(file.name.split(".")[3]) + 1 for file in _event_files(place))
    last_steps = {attempt.number: last_step_of(attempt.number, run.state) for attempt in run.state.attempts}
    superseded = {number: step for number, step in last_steps.items() if step != float("inf")}
    return _Cursor(run=run.state.id, last_steps=superseded, file=max([int(time.time()), *taken]))


def _event_files(place: Path) -> list[Path]:
    return list(place.glob(_EVENTS.format("[0-9]" * 10)))


def _clear(place: Path, but: Path | None) -> None:
    """Files of other writers stay."""
    for file in set(_event_files(place)) - {but}:
        file.unlink()
    if but is None:
        (place / _CURSOR).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            place.rmdir()


@contextlib.contextmanager
def _using(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write TensorBoard's files to {folder}: {error.strerror}.") from None
