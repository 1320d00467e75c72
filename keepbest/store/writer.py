"""The journal entries of one attempt: begin, resume, commit."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable
from typing import Any

from keepbest.errors import KeepbestError, SupersededError
from keepbest.store.documents import checksum, storable
from keepbest.store.journal import RunJournal
from keepbest.store.location import Location
from keepbest.store.manifest import Manifest
from keepbest.store.names import attempt_tag, new_mark
from keepbest.store.pruning import Pruner
from keepbest.store.ranking import Retention, to_keep, with_pruned
from keepbest.store.records import Attempt, Damaged, RunState, Saved
from keepbest.store.recovery import going_on_from, with_marks, with_reinstated
from keepbest.store.runs import read_run, start_file

log = logging.getLogger(__name__)


def owned(state: RunState | None, folder: Location, token: str) -> RunState:
    """The fence: a change goes ahead only on a state that still names its writer."""
    if state is None or state.status == "removed":
        raise SupersededError(f"The run at {folder} was removed while it was being written.")
    if state.owner.token != token:
        raise SupersededError(
            f"{state.experiment}/{state.run} was taken over by process {state.owner.pid} on {state.owner.host}. "
            "This process stops, and has changed nothing since."
        )
    if state.status != "running":
        raise SupersededError(f"{state.experiment}/{state.run} has already {state.status}.")
    return state


def retired_from(state: RunState, retention: Retention, pruner: Pruner) -> tuple[RunState, list[Saved]]:
    """The state without its surplus checkpoints, and those. Damage that comes to light on the way is marked."""
    now = time.time()
    keep = to_keep(state, retention, now)
    retired = pruner.may_retire(
        [saved for saved in state.checkpoints if saved.id not in keep],
        state.but(checkpoints=tuple(saved for saved in state.checkpoints if saved.id in keep)),
    )
    going = {saved.id for saved in retired}
    state = state.but(checkpoints=tuple(saved for saved in state.checkpoints if saved.id not in going))
    pins = tuple(pin for pin in state.pins if pin.until is None or pin.until > now)
    state = with_marks(state, pruner.sparing.damage_in(state))
    return state.but(pruned=with_pruned(state.pruned, retired), pins=pins), retired


class AttemptWriter:
    """Writes for the owner with this token. Creating it shuts out every earlier attempt."""

    def __init__(self, folder: Location, token: str, retention: Retention, workers: int = 1, **facts: Any) -> None:
        self.folder = folder
        self._token = token
        self.retention = retention
        self._journal = RunJournal(folder)
        self._pruner = Pruner(folder, is_owner=True)

        def begin(found: RunState | None) -> RunState:
            state = owned(found, folder, token)
            attempt = Attempt(number=state.attempt + 1, workers=workers, mark=new_mark())
            return state.but(attempts=(*state.attempts, attempt), **facts)

        self.state = self._journal.append("attempt", begin)
        self.attempt = self.state.attempt
        self.tag = attempt_tag(self.attempt, self.state.attempts[-1].mark)

    def check_not_removed(self) -> None:
        """Before a write that the journal does not fence: the folder may be another run's by now."""
        if not start_file(self.folder, self._token).exists():
            run = read_run(self.folder)
            owned(run.state if run else None, self.folder, self._token)

    def mark_damaged(self, saved: Saved, reason: str) -> None:
        self._append("damage", lambda state: with_marks(state, [Damaged(checkpoint=saved, reason=storable(reason))]))

    def reinstate(self, whole: Iterable[Saved]) -> None:
        """List marked checkpoints again."""
        ids = {saved.id for saved in whole}
        self._append("reinstate", lambda state: with_reinstated(state, ids))

    def resume_from(self, step: int) -> None:
        """Record where this attempt starts, and clear what earlier ones left unfinished."""

        def change(state: RunState) -> RunState:
            if saved := next((saved for saved in reversed(state.checkpoints) if saved.step == step), None):
                state = going_on_from(state, saved)
            return state.but(attempts=(*state.attempts[:-1], state.attempts[-1].but(from_step=step)))

        self._append("resume", change)
        if self.attempt > 1:
            self._pruner.sweep(self.state, through_attempt=self.attempt - 1)

    def note(self, **facts: Any) -> None:
        self._append("note", lambda state: state.but(**facts))

    def borrow(self, paths: Iterable[str]) -> None:
        """Say that files of the experiment's pool are about to be used."""
        self._append("borrow", lambda state: state.but(borrowed=tuple(sorted({*state.borrowed, *paths}))))

    def commit(self, manifest: Manifest, path: str) -> Saved:
        """List a checkpoint whose files are durable. The same entry retires what it makes surplus."""
        try:
            return self._commit(manifest, path)
        except SupersededError:
            self._take_back(manifest, path)
            raise

    def _take_back(self, manifest: Manifest, path: str) -> None:
        """A run's next attempt clears what this one left. Where the run itself is gone, nobody else would."""
        with contextlib.suppress(KeepbestError):
            run = read_run(self.folder)
            if run is None or run.state.id != self.state.id:
                self._pruner.delete({name for name in (path, *manifest.files) if f".{self.tag}" in name})

    def _commit(self, manifest: Manifest, path: str) -> Saved:
        data = manifest.readable_bytes(f"the manifest of step {manifest.step}")
        self._before_commit()
        (self.folder / path).write([data])
        saved = manifest.as_saved(checksum([data]), path)
        self._pruner.sparing.vouch_for(saved)
        retired: list[Saved] = []
        marks: list[Damaged] = []
        pooled = [name for name, file in manifest.files.items() if file.pooled]

        def change(state: RunState) -> RunState:
            repeat = saved.step <= state.removed_step or any(other.step >= saved.step for other in state.kept)
            listed = state.but(checkpoints=(*state.checkpoints, saved.but(repeat=repeat)))
            state, retired[:] = retired_from(listed, self.retention, self._pruner)
            marks[:] = state.damaged[len(listed.damaged) :]
            return state.but(borrowed=tuple(sorted({*state.borrowed, *pooled})))

        self._append("commit", change)
        for mark in marks:
            log.warning("%s It is marked as damaged and its files are kept.", mark.reason)
        self._pruner.remember(saved, manifest.files)
        self._pruner.delete_retired(retired, self.state)
        return self.state.checkpoints[-1]

    def _before_commit(self) -> None:
        self.check_not_removed()

    def _append(self, event: str, change: Callable[[RunState], RunState]) -> None:
        def fenced(found: RunState | None) -> RunState:
            state = owned(found, self.folder, self._token)
            if state.attempt != self.attempt:
                raise SupersededError(f"Attempt {self.attempt} of {state.run} was replaced by {state.attempt}.")
            return change(state)

        self.state = self._journal.append(event, fenced)
