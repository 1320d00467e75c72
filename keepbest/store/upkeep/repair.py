"""`keepbest repair`: bringing journals level with the files, or rebuilding them. Nothing is deleted."""

import contextlib
import itertools
import time
import uuid
from collections.abc import Iterator
from typing import Any

from keepbest.errors import (
    AccessDeniedError,
    DamagedCheckpointError,
    InputError,
    InvalidFileError,
    KeepbestError,
    MissingFileError,
    listing,
)
from keepbest.store import liveness, pins
from keepbest.store.aliases import Alias, aliases_of
from keepbest.store.curves import run_id_in, segments_of
from keepbest.store.differences import differences
from keepbest.store.documents import storable
from keepbest.store.finding import look_for_runs, no_such_experiment, survey
from keepbest.store.journal import Entry, RunJournal
from keepbest.store.links import link_to_run
from keepbest.store.liveness import this_process
from keepbest.store.location import Location
from keepbest.store.manifest import File, Manifest
from keepbest.store.names import attempt_of, author_of, check_name, is_of_a_run
from keepbest.store.records import Attempt, Change, Damaged, RunState, Saved, Start
from keepbest.store.recovery import (
    Sparing,
    ahead_of_journal,
    is_half_copied,
    manifests_in,
    read_manifests,
    with_marks,
    with_reinstated,
)
from keepbest.store.runs import StoredCheckpoint, StoredRun, fault_in, read_run
from keepbest.store.upkeep.idle import change_idle, is_live, present_time
from keepbest.store.upkeep.plan import without
from keepbest.store.upkeep.protection import Promotions

PROMOTION_SECONDS = 3600  # An older pin that no alias has taken up was left by a promotion that died.


class Repair:
    def __init__(self, storage: Location, scope: str, *, dry_run: bool) -> None:
        experiment, _, self._pattern = scope.rstrip("/").partition("/")
        self._storage, self._experiment = storage, check_name(experiment, "an experiment")
        self._dry_run = dry_run
        self.changes: list[dict[str, str]] = []
        self.problems: list[dict[str, str]] = []  # A repair cannot mend these.
        self.touched: list[Location] = []

    def run(self) -> dict[str, Any]:
        found = survey(self._storage / self._experiment / "runs", self._pattern or "*")
        orphans = list(filter(is_half_copied, found.vacant))
        if not (found.runs or found.unreadable or orphans):
            look_for_runs(self._storage, self._experiment, self._pattern or "*")
            raise no_such_experiment(self._storage, self._experiment)
        self._now = present_time(self._storage)
        aliases = [alias for alias in aliases_of(self._storage, self._experiment) if self._mend_alias(alias)]
        promotions = Promotions(self._storage)
        for folder in sorted([*(run.folder for run in found.runs), *found.unreadable, *orphans], key=str):
            try:
                self._mend_run(folder, promotions)
            except (InputError, AccessDeniedError) as error:
                self._problem(folder, str(error))
        for alias in aliases:
            self._pin_again(alias)
        return {"changes": self.changes, "problems": self.problems, "dry_run": self._dry_run}

    def _mend_run(self, folder: Location, promotions: Promotions) -> None:
        run = None
        with contextlib.suppress(InvalidFileError):
            run = read_run(folder)
        if run and is_live(run, self._now):
            raise InputError("It is being trained, so it was not looked at.")
        if run is None or ahead_of_journal(manifests_in(folder), run.state):
            self._rebuild(folder)
            return
        self._changed(folder, list(_restore_pooled(run, dry_run=self._dry_run)))
        findings = _Findings(run)
        died = [pin for pin in promotions.unclaimed(run) if pin.since <= self._now - PROMOTION_SECONDS]
        reasons = [(pin, "of a promotion that died") for pin in died]
        reasons += [(pin, "that it had from another run's folder") for pin in promotions.inherited(run)]
        reasons = [] if link_to_run(folder) else reasons  # Another store's aliases may have made them.
        stale = [pin for pin, _ in reasons]
        said = [*findings.sentences(), *(f"Released the pin {which} ({pin.holder})." for pin, which in reasons)]
        if said and not self._dry_run:
            change_idle(
                run,
                "repair",
                lambda state: findings.applied(state.but(pins=tuple(p for p in state.pins if p not in stale))),
            )
        self._changed(folder, said)

    def _rebuild(self, folder: Location) -> None:
        journal = RunJournal(folder)
        numbers, last = journal.numbers(), journal.newest_readable()
        if self._pattern != folder.name and (not numbers or (last and last.number == numbers[-1])):
            raise InputError(
                "It has checkpoints that its journal does not reach. Unless it is still being copied, "
                f"name it: keepbest repair {self._experiment}/{folder.name}"
            )
        beats = (folder / "heartbeats").files()
        is_over = last is not None and liveness.has_ended_here(last.state.owner)
        if not is_over and any(file.modified > self._now - liveness.lease_seconds() for file in beats):
            raise InputError("Its journal cannot be read, but a process wrote to it a moment ago. Wait a minute.")
        draft = StoredRun(folder, rebuilt(folder, last), is_draft=True)
        self._changed(folder, list(_restore_pooled(draft, dry_run=self._dry_run)))
        findings = _Findings(draft)
        state = findings.applied(findings.run.state)
        if not self._dry_run:
            journal.start_afresh("repair", state, max(numbers, default=-1) + 1)
        steps = listing(saved.step for saved in state.checkpoints)
        self._changed(folder, [f"Rebuilt its journal from its files. Its steps: {steps}."])
        if state.metric is None and (folder / state.start).exists() and not draft.start.records_metric and last is None:
            self._problem(folder, "Its files do not say its metric. Name that in open_run again, and it is taken.")

    def _mend_alias(self, alias: Alias) -> bool:
        """Returns whether it can be read now."""
        with contextlib.suppress(InvalidFileError):
            alias.state()
            return True
        if (last := alias.journal.newest_readable()) is None:
            problem = f"None of its journal can be read. Delete {alias.journal.folder}, and promote again."
            self.problems.append({"what": str(alias), "problem": problem})
            return False
        if not self._dry_run:
            alias.journal.start_afresh("repair", last.state.but(decision=None), alias.journal.numbers()[-1] + 1)
        change = f"Its newest decision cannot be read, so it names {last.state.current} as it did before that."
        self.changes.append({"what": str(alias), "change": change})
        return not self._dry_run

    def _pin_again(self, alias: Alias) -> None:
        state = alias.state()
        for holder in state.holders:
            try:
                checkpoint = alias.checkpoint_of(holder)
            except KeepbestError as error:
                if holder is state.current:
                    self.problems.append({"what": str(alias), "problem": str(error)})
                continue
            if holder is state.current and any(
                mark.checkpoint.id == holder.checkpoint.id for mark in checkpoint.run.state.damaged
            ):
                problem = f"It names {checkpoint}, which is damaged. Restore its files, or promote with --rollback."
                self.problems.append({"what": str(alias), "problem": problem})
            if holder.pin and all(pin.holder != holder.pin for pin in checkpoint.run.state.pins):
                if not self._dry_run:
                    pins.pin([checkpoint], holder.pin, until=None)
                self._changed(checkpoint.run.folder, [f"Pinned step {holder.checkpoint.step} again for {alias}."])

    def _changed(self, folder: Location, sentences: list[str]) -> None:
        self.changes += [{"what": f"{self._experiment}/{folder.name}", "change": text} for text in sentences]
        self.touched += [folder] if sentences and not self._dry_run else []

    def _problem(self, folder: Location, problem: str) -> None:
        self.problems.append({"what": f"{self._experiment}/{folder.name}", "problem": problem})


class _Findings:
    """What reading every file of every checkpoint of a run has shown."""

    def __init__(self, run: StoredRun) -> None:
        self.run, self._sparing = run, Sparing(run.folder)
        self._strays = self._sparing.strays(run.state)
        self._start = None if (run.folder / run.state.start).exists() else newest_start(run.folder)
        # A checkpoint that an alias pins is only marked, since a backup may bring its files back.
        held = {pin.checkpoint for pin in run.state.pins if pin.until is None}
        self._gone = [
            saved for saved in run.state.kept if saved.id not in held and not (run.folder / saved.manifest).exists()
        ]
        troubles = {
            saved.id: StoredCheckpoint(run, saved).verify() for saved in run.state.kept if saved not in self._gone
        }
        self._damaged = [
            Damaged(checkpoint=saved, reason=storable(troubles[saved.id][0]))
            for saved in run.state.checkpoints
            if troubles.get(saved.id)
        ]
        whole = {mark.checkpoint.id for mark in run.state.damaged if troubles.get(mark.checkpoint.id) == []}
        self._whole = [saved for saved in with_reinstated(run.state, whole).checkpoints if saved.id in whole]

    def sentences(self) -> Iterator[str]:
        yield from (f"Unlisted step {saved.step}, whose files are gone." for saved in self._gone)
        yield from (f"Marked step {mark.checkpoint.step} as damaged. {mark.reason}" for mark in self._damaged)
        yield from (f"Listed step {saved.step} again, which is whole." for saved in (*self._whole, *self._strays))
        if self._start:
            yield f"Its newest start is not recorded, so it goes by {self._start}."

    def applied(self, state: RunState) -> RunState:
        state = without(self._gone, self._sparing.with_strays(state)).but(start=self._start or state.start)
        state = with_marks(state, [mark for mark in self._damaged if mark.checkpoint in state.checkpoints])
        return with_reinstated(state, {saved.id for saved in self._whole}) if self._whole else state


def _restore_pooled(run: StoredRun, *, dry_run: bool) -> Iterator[str]:
    """Replaces damaged pooled files with whole copies from the run, the pool or another run, and names each."""
    files: dict[str, File] = {}
    for saved in run.state.kept:
        with contextlib.suppress(DamagedCheckpointError):
            files |= {path: file for path, file in StoredCheckpoint(run, saved).manifest.files.items() if file.pooled}
    runs = run.folder.parent
    for path, file in files.items():
        data = memoryview(bytearray(file.size))
        own = [run.folder / path, runs.parent / path]
        there = [place for place in own if place.exists()]
        if not (damaged := [place for place in there if not _is_whole(place, file, data)] if there else own[:1]):
            continue
        copies = (*own, *(runs / name / path for name in runs.folders()))
        if whole := next((place for place in copies if _is_whole(place, file, data)), None):
            for place in damaged:
                if not dry_run:
                    place.replace(bytes(data))
                yield f"Restored {place} from its whole copy at {whole}."


def _is_whole(place: Location, file: File, data: memoryview) -> bool:
    with contextlib.suppress(MissingFileError):
        return fault_in(place, file, [data]) is None
    return False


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
    return state.but(start=now.start, params=now.params, as_of=now.as_of, changes=changes, **watched)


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
        as_of=start.as_of,
        changes=tuple(changes),
    )


def _settings(manifest: Manifest, starts: dict[str, Start]) -> dict[str, object]:
    code = starts[manifest.start].code if manifest.start in starts else None
    return {"params": manifest.params, "seed": manifest.seed, "code": code and (code.meaning or code.digest)}
