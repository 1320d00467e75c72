"""Where a run's journal and its files disagree: half-copied runs, damaged checkpoints, and strays.

A copy of a live run has its journal from one moment and its files from others. So the journal may list checkpoints
that never arrived, and the folder may hold *strays*: whole checkpoints that are listed no longer, or not yet.
Whoever deletes follows one rule: a whole checkpoint goes only if it was removed, or a whole one outdoes it.
"""

import contextlib
import functools
import re
from collections.abc import Collection, Iterable

from keepbest.errors import InputError, InvalidFileError, MissingFileError, listing
from keepbest.store.documents import checksum, storable
from keepbest.store.journal import RunJournal
from keepbest.store.location import Location
from keepbest.store.manifest import Manifest
from keepbest.store.names import attempt_of, author_of, is_manifest
from keepbest.store.ranking import as_good_as
from keepbest.store.records import Attempt, Damaged, RunState, Saved
from keepbest.store.runs import StoredCheckpoint, StoredRun, read_late_scores

_WAITING = "Step {} is whole, and is listed once the run has caught up with it: a later attempt went on without it."


def refuse_half_copied(folder: Location, state: RunState | None) -> None:
    """Writing on from part of a journal would fork it, and clear the later checkpoints as leftovers."""
    if unknown := ahead_of_journal(manifests_in(folder), state):
        journal = "a journal that ends before them" if state else "no journal"
        raise InputError(
            f"{folder} has checkpoints, and {journal}: {listing(sorted(unknown), 3)}. If the store is being copied, "
            "try again when that has ended. Otherwise choose another run name, or rebuild the journal: "
            f"keepbest repair {folder.parent.parent.name}/{folder.name}"
        )


def is_half_copied(folder: Location) -> bool:
    """For a folder that holds no run: whether it has checkpoints, and they are not being removed."""
    return not RunJournal(folder).numbers() and bool(manifests_in(folder))


def manifests_in(folder: Location) -> list[str]:
    paths = (f"checkpoints/{path}" for path in (folder / "checkpoints").walk())
    return list(filter(is_manifest, paths))


def read_manifests(folder: Location, state: RunState | None) -> list[tuple[Manifest, Saved]]:
    """Those that can be read, and that the state neither lists nor records as removed or withdrawn. Oldest first."""
    listed = {saved.manifest for saved in state.kept} if state else ()
    withdrawn = {(past.number, past.mark) for past in state.attempts if past.withdrawn and past.mark} if state else ()
    found = []
    for path in manifests_in(folder):
        if path not in listed and author_of(path) not in withdrawn:
            with contextlib.suppress(InvalidFileError, MissingFileError):
                manifest = Manifest.parse(data := (folder / path).read(Manifest.max_bytes), folder / path)
                saved = manifest.as_saved(checksum([data]), path)
                late = read_late_scores(folder, saved.id) if saved.awaits_scores else None
                found.append((manifest, late.given_to(saved) if late else saved))
    found.sort(key=lambda pair: (pair[0].step, pair[0].time))
    return [(manifest, saved) for manifest, saved in found if not (state and saved.id in state.removed)]


def ahead_of_journal(manifests: list[str], state: RunState | None) -> list[str]:
    authors = {path: author for path in manifests if (author := author_of(path))}
    if state is None:
        return list(authors)
    later = [path for path, (attempt, _) in authors.items() if attempt > state.attempt]
    if later or state.status != "running" or not state.attempts:
        return later
    last, known = state.attempts[-1], {saved.manifest for saved in state.kept}
    unlisted = [path for path, author in authors.items() if author == (last.number, last.mark) and path not in known]
    ahead = [path for path in unlisted if int(re.findall(r"\d+", path)[0]) > state.step]
    return ahead if len(ahead) > 1 else []  # A writer that dies while it commits leaves one.


def in_saved_order(state: RunState) -> list[Saved]:
    """The listed checkpoints and the marked ones, oldest first."""
    return sorted(state.kept, key=lambda saved: (attempt_of(saved.manifest), saved.step, saved.time))


def is_mended(run: StoredRun, damaged: Damaged) -> bool:
    return StoredCheckpoint(run, damaged.checkpoint).is_whole(suspect=damaged.reason)


def with_marks(state: RunState, marks: Collection[Damaged]) -> RunState:
    """Unlist these checkpoints. Their files stay, in case someone can repair them."""
    ids = {mark.checkpoint.id for mark in marks}
    return state.but(
        checkpoints=tuple(saved for saved in state.checkpoints if saved.id not in ids), damaged=(*state.damaged, *marks)
    )


def with_reinstated(state: RunState, whole: Collection[str]) -> RunState:
    """List these marked checkpoints again. One stays out while it is ahead of an attempt that went on without it."""
    listed = {saved.id for saved in state.checkpoints}
    candidates = [saved for saved in in_saved_order(state) if saved.id in listed or saved.id in whole]
    back = [saved for saved in candidates if saved.id in listed or saved.step <= candidates[-1].step]
    return state.but(
        checkpoints=tuple(sorted(back, key=lambda saved: saved.step)),
        damaged=tuple(damaged for damaged in state.damaged if damaged.checkpoint not in back),
    )


def going_on_from(state: RunState, saved: Saved) -> RunState:
    """The curves that led to this checkpoint count, and not those of later attempts that began before its step."""
    author = attempt_of(saved.manifest)
    is_return = any(attempt.bypassed for attempt in state.attempts if attempt.number == author)

    def judged(attempt: Attempt) -> Attempt:
        if attempt.number <= author:
            return attempt.but(bypassed=False) if is_return else attempt
        is_bypassed = attempt.from_step is not None and attempt.from_step < saved.step
        return attempt.but(from_step=None, bypassed=True) if is_bypassed else attempt

    return state.but(attempts=tuple(map(judged, state.attempts)))


def mended(run: StoredRun) -> StoredRun:
    """The run as a resume would list it. Nothing is written."""
    whole = {damaged.checkpoint.id for damaged in run.state.damaged if is_mended(run, damaged)}
    return StoredRun(run.folder, with_reinstated(run.state, whole)) if whole else run


class Sparing:
    """Of one run. It reads a checkpoint only where an answer depends on it, and then only once."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._problems: dict[str, list[str]] = {}
        self._found: list[tuple[Manifest, Saved]] | None = None

    def vouch_for(self, saved: Saved) -> None:
        """It has just been written."""
        self._problems[saved.id] = []

    def irreplaceable(self, going: Iterable[Saved], state: RunState) -> list[Saved]:
        """The whole ones among these, but for any that the state's whole checkpoints match in both step and score."""
        is_whole = functools.partial(self._is_whole, state)

        def any_whole(some: Iterable[Saved]) -> bool:
            return any(map(is_whole, sorted(some, key=lambda saved: saved.id not in self._problems)))

        def is_outdone(saved: Saved) -> bool:
            if saved.awaits_scores:
                return False
            newer = (other for other in reversed(state.checkpoints) if _age(other) >= _age(saved))
            return any_whole(newer) and ((better := as_good_as(saved, state)) is None or any_whole(better))

        return [saved for saved in going if not is_outdone(saved) and is_whole(saved)]

    def strays(self, state: RunState) -> list[Saved]:
        """Those that must stay, and that the run's own attempts wrote."""
        authors = {(attempt.number, attempt.mark) for attempt in state.attempts}
        own = (saved for _, saved in self._unlisted(state) if author_of(saved.manifest) in authors)
        return self.irreplaceable(own, state)

    def needed_by_strays(self, paths: Collection[str], state: RunState) -> set[str]:
        needed: set[str] = set()
        for manifest, saved in self._unlisted(state) if paths else ():
            uses = {path for path in (saved.manifest, *manifest.files) if path in paths}
            if uses - needed and self.irreplaceable([saved], state):
                needed |= uses
        return needed

    def damage_in(self, state: RunState) -> list[Damaged]:
        """What has come to light so far among the listed checkpoints."""
        return [
            Damaged(checkpoint=saved, reason=storable(problems[0]))
            for saved in state.checkpoints
            if (problems := self._problems.get(saved.id))
        ]

    def with_strays(self, state: RunState) -> RunState:
        """Lists them, and marks those that should have outdone them. With no strays, nothing changes."""
        if not (strays := self.strays(state)):
            return state
        ids, before = {saved.id for saved in strays}, state
        for saved in sorted(strays, key=_age):
            repeat = saved.step <= state.removed_step or any(other.step == saved.step for other in state.kept)
            state = with_marks(
                state, [Damaged(checkpoint=saved.but(repeat=repeat), reason=_WAITING.format(saved.step))]
            )
        state = with_reinstated(with_marks(state, self.damage_in(state)), ids)
        if (newest := state.checkpoints[-1]).id in ids:
            state = going_on_from(state, newest)
        if state.status == "finished" and state.step < before.step:
            state = state.but(status="stopped", message=f"Its checkpoints after step {state.step} are not whole.")
        files = (manifest.files for manifest, saved in self._unlisted(before) if saved.id in ids)
        pooled = {path for some in files for path, file in some.items() if file.pooled}
        return state.but(borrowed=tuple(sorted({*state.borrowed, *pooled})))

    def _unlisted(self, state: RunState) -> list[tuple[Manifest, Saved]]:
        if self._found is None:
            self._found = read_manifests(self._folder, state)
        listed = {saved.manifest for saved in state.kept} if self._found else ()
        return [pair for pair in self._found if pair[1].manifest not in listed and pair[1].id not in state.removed]

    def _is_whole(self, state: RunState, saved: Saved) -> bool:
        if saved.id not in self._problems:
            self._problems[saved.id] = StoredCheckpoint(StoredRun(self._folder, state, is_draft=True), saved).verify()
        return not self._problems[saved.id]


def as_found(run: StoredRun, *, with_strays: bool = True) -> StoredRun:
    """The run as its files show it: strays are listed, and so are marked checkpoints that are whole again."""
    state = Sparing(run.folder).with_strays(run.state) if with_strays else run.state
    return StoredRun(run.folder, mended(StoredRun(run.folder, state, is_draft=True)).state, is_draft=True)


def _age(saved: Saved) -> tuple[int, int, float]:
    return saved.step, attempt_of(saved.manifest), saved.time
