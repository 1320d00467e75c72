"""The rule for whoever deletes checkpoints: a whole one goes only if it was removed, or a whole one outdoes it.

A journal alone cannot say so. A copy of a live run has its journal from one moment and its files from others,
so it may list checkpoints that never arrived, and hold *strays*: whole ones that it lists no longer, or not yet.
"""

import functools
from collections.abc import Collection, Iterable

from keepbest.store.copies import read_manifests
from keepbest.store.documents import storable
from keepbest.store.location import Location
from keepbest.store.manifest import Manifest
from keepbest.store.mending import with_marks, with_reinstated
from keepbest.store.names import attempt_of, author_of
from keepbest.store.ranking import as_good_as
from keepbest.store.records import Damaged, RunState, Saved
from keepbest.store.runs import StoredCheckpoint, StoredRun

_WAITING = "Step {} is whole, and is listed once the run has caught up with it: a later attempt went on without it."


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
        if (newest := state.checkpoints[-1]).id in ids:  # Its curves count again, though others began before its step.
            author = attempt_of(newest.manifest)
            state = state.but(attempts=tuple(a.but(from_step=None) if a.number > author else a for a in state.attempts))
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


def _age(saved: Saved) -> tuple[int, int, float]:
    return saved.step, attempt_of(saved.manifest), saved.time
