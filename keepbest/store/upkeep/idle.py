"""Changing a run that nobody is writing. Ages are by the store's clock as well as ours, since either may be wrong."""

import contextlib
import math
import time
import uuid
from collections.abc import Callable

from keepbest.errors import InputError, StoreError, is_full
from keepbest.store import liveness
from keepbest.store.journal import RunJournal
from keepbest.store.location import Location
from keepbest.store.records import Attempt, RunState
from keepbest.store.runs import StoredRun

DAY = 86400.0


class ChangedError(InputError):
    """What was about to be changed has been taken into use."""


def present_time(storage: Location) -> float:
    """The earlier of the two clocks, so that nothing seems older than it is."""
    folder, times = storage / f".probe-{uuid.uuid4().hex}", [time.time()]
    with contextlib.suppress(StoreError):  # Whoever cannot write even this cannot remove anything either.
        (folder / "now").write([b""])
        times += [file.modified for file in folder.files()]
        (folder / "now").delete()
        folder.remove_if_empty()
    return min(times)


def silence_of(run: StoredRun, now: float) -> float:
    """For how many seconds its owner has given no sign of life. Endless for one that is known to have ended."""
    if run.state.status != "running" or liveness.has_ended_here(run.state.owner):
        return math.inf
    # One that is here may be suspended, or unable to write to a full disk.
    return 0 if liveness.is_here(run.state.owner) else now - liveness.last_written(run.folder)


def is_live(run: StoredRun, now: float) -> bool:
    silence = silence_of(run, now)
    return silence < math.inf and silence < liveness.last_beat(run.folder, run.state.owner).lease


def change_idle(run: StoredRun, event: str, change: Callable[[RunState], RunState]) -> StoredRun:
    """Unless it has been taken up since it was read. A lost run's workers are shut out, in case they only sleep."""
    seen = run.state

    def fenced(state: RunState | None) -> RunState:
        if state is None or state.status == "removed":
            raise ChangedError(f"{run} has just been removed.")
        if state.owner != seen.owner or (state.status == "running" and state.attempt != seen.attempt):
            raise ChangedError(f"{run} has just been taken up again.")
        if state.status == "running" and state.attempts and not state.attempts[-1].withdrawn:
            state = state.but(attempts=(*state.attempts, Attempt(number=state.attempt + 1, withdrawn=True)))
        return change(state)

    journal = RunJournal(run.folder)
    try:
        return StoredRun(run.folder, journal.append(event, fenced))
    except StoreError as error:
        if not is_full(error) or (newest := journal.newest()) is None:
            raise
    for number in journal.numbers():  # A full disk is when people remove things, and even that takes an entry.
        if number < (newest.edits.whole if newest.edits else newest.number):
            journal.file(number).delete()
    return StoredRun(run.folder, journal.append(event, fenced))
