"""A run's state from its files, for a journal whose newest entry cannot be read, or which is gone."""

import contextlib
import itertools
import time
import uuid

from keepbest.errors import InputError, InvalidFileError
from keepbest.store.copies import read_manifests
from keepbest.store.curves import run_id_in, segments_of
from keepbest.store.differences import differences
from keepbest.store.journal import Entry
from keepbest.store.liveness import this_process
from keepbest.store.location import Location
from keepbest.store.manifest import Manifest
from keepbest.store.names import attempt_of, author_of, is_of_a_run
from keepbest.store.records import Attempt, Change, RunState, Saved, Start


def rebuilt(folder: Location, last: Entry[RunState] | None) -> RunState:
    """`last` is the newest entry that can be read. Whether the checkpoints are whole is not looked at."""
    manifests = read_manifests(folder, None)
    if last and last.state.status != "removed":
        state = _with_later_starts(folder, last.state, manifests)
    else:
        state = _from_nothing(folder, manifests)
    listed = list(state.checkpoints)
    for _, saved in read_manifests(folder, state):
        listed.append(saved.but(repeat=any(other.step == saved.step for other in listed)))
    authors = {attempt: None for attempt, _ in segments_of(folder)} | dict(
        filter(None, (author_of(f"checkpoints/{path}") for path in (folder / "checkpoints").walk()))
    )
    later = [Attempt(number=number, mark=authors[number]) for number in sorted(authors) if number > state.attempt]
    pooled = {path for manifest, _ in manifests for path, file in manifest.files.items() if file.pooled}
    if state.status == "running" or len(listed) > len(state.checkpoints):
        state = state.but(status="stopped", message="Its journal was rebuilt from its files.", ended=time.time())
    return state.but(
        owner=this_process(),
        checkpoints=tuple(sorted(listed, key=lambda saved: saved.step)),
        attempts=(*state.attempts, *later),
        borrowed=tuple(sorted({*state.borrowed, *pooled})),
    )


def newest_start(folder: Location) -> str | None:
    starts = _starts(folder)
    return max(starts, key=lambda path: starts[path].time, default=None)


def _with_later_starts(folder: Location, state: RunState, manifests: list[tuple[Manifest, Saved]]) -> RunState:
    """The run may have been started again, with other settings, after the last entry that can be read."""
    if not manifests or manifests[-1][0].attempt <= state.attempt or manifests[-1][0].start not in _starts(folder):
        return state
    now = _from_nothing(folder, manifests)
    if now.start == state.start:
        return state
    changes = (*state.changes, *(change for change in now.changes if change.attempt > state.attempt))
    watched = {"metric": now.metric, "mode": now.mode} if now.metric else {}
    return state.but(start=now.start, params=now.params, changes=changes, **watched)


def _starts(folder: Location) -> dict[str, Start]:
    starts = {}
    for path in filter(is_of_a_run, (f"starts/{name}" for name in (folder / "starts").names())):
        with contextlib.suppress(InvalidFileError):
            starts[path] = Start.parse((folder / path).read(), folder / path)
    return starts


def _from_nothing(folder: Location, manifests: list[tuple[Manifest, Saved]]) -> RunState:
    if not (starts := _starts(folder)):
        raise InputError(
            f"{folder} has neither a journal nor a record of its start that can be read. Restore it from a copy, "
            "or delete the folder."
        )
    newest = manifests[-1][0] if manifests else None
    path = newest.start if newest and newest.start in starts else max(starts, key=lambda path: starts[path].time)
    start = starts[str(path)]
    # A run's metric is fixed by its first save, so a later start has the same, and one of format 1 has it nowhere.
    since = sorted((found for found in starts.values() if found.time >= start.time), key=lambda found: found.time)
    named = next((found for found in (start, *since) if found.metric), None)
    watched = named.model_dump(include={"metric", "mode"}) if named else start.config.get("checkpoint") or {}
    changes = [
        Change(
            step=then.step,
            attempt=attempt_of(saved.manifest),
            time=now.time,
            what=what,
            start=then.start,
            params=then.params,
        )
        for (then, _), (now, saved) in itertools.pairwise(manifests)
        if (what := differences(_settings(then, starts), _settings(now, starts)))
    ]
    return RunState(
        id=run_id_in(folder) or uuid.uuid4().hex,
        experiment=folder.parent.parent.name,
        run=folder.name,
        created=min(found.time for found in starts.values()),
        status="running",
        owner=this_process(),
        start=str(path),
        params=newest.params if newest else start.config.get("params"),
        metric=watched.get("metric"),
        mode=watched.get("mode"),
        changes=tuple(changes),
    )


def _settings(manifest: Manifest, starts: dict[str, Start]) -> dict[str, object]:
    code = starts[manifest.start].code if manifest.start in starts else None
    return {"params": manifest.params, "seed": manifest.seed, "code": code and (code.meaning or code.digest)}
