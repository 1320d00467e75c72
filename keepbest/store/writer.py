"""The journal entries of one attempt: begin, resume, commit."""

import time
from collections.abc import Callable
from typing import Any

from keepbest.errors import SupersededError
from keepbest.store.documents import checksum
from keepbest.store.location import Location
from keepbest.store.manifest import Manifest
from keepbest.store.pruning import Pruner
from keepbest.store.ranking import Retention, to_keep, with_pruned
from keepbest.store.records import Attempt, Damaged, RunState, Saved
from keepbest.store.runs import run_journal


def owned(state: RunState | None, folder: Location, token: str) -> RunState:
    """The fence: a change goes ahead only on a state that still names its writer."""
    if state is None:
        raise SupersededError(f"The run at {folder} was removed while it was being written.")
    if state.owner.token != token:
        raise SupersededError(
            f"{state.experiment}/{state.run} was taken over by process {state.owner.pid} on {state.owner.host}. "
            "This process stops, and has changed nothing since."
        )
    if state.status != "running":
        raise SupersededError(f"{state.experiment}/{state.run} has already {state.status}.")
    return state


class AttemptWriter:
    """Writes for the owner with this token. Creating it shuts out every earlier attempt."""

    def __init__(self, folder: Location, token: str, retention: Retention, workers: int = 1, **facts: Any) -> None:
        self.folder = folder
        self._token = token
        self._retention = retention
        self._journal = run_journal(folder)
        self._pruner = Pruner(folder)

        def begin(found: RunState | None) -> RunState:
            state = owned(found, folder, token)
            return state.but(attempts=(*state.attempts, Attempt(number=state.attempt + 1, workers=workers)), **facts)

        self.state = self._journal.append("attempt", begin)
        self.attempt = self.state.attempt

    def mark_damaged(self, saved: Saved, reason: str) -> None:
        """Unlist a checkpoint. Its files stay, in case someone can repair them."""
        self._append(
            "damage",
            lambda state: state.but(
                checkpoints=tuple(other for other in state.checkpoints if other.id != saved.id),
                damaged=(*state.damaged, Damaged(checkpoint=saved, reason=reason)),
            ),
        )

    def resume_from(self, step: int) -> None:
        """Record where this attempt starts, and clear what earlier ones left unfinished."""
        self._append(
            "resume", lambda state: state.but(attempts=(*state.attempts[:-1], state.attempts[-1].but(from_step=step)))
        )
        if self.attempt > 1:
            self._pruner.sweep(self.state, through_attempt=self.attempt - 1)

    def commit(self, manifest: Manifest, path: str) -> Saved:
        """List a checkpoint whose files are durable. The same entry retires what it makes surplus."""
        data = manifest.to_bytes()
        (self.folder / path).write([data])
        saved = Saved(
            id=checksum([data]),
            step=manifest.step,
            epoch=manifest.epoch,
            manifest=path,
            time=manifest.time,
            size=sum(file.size for file in manifest.files.values()),
            metrics=manifest.metrics,
            data=manifest.data,
        )
        retired: list[Saved] = []

        def change(state: RunState) -> RunState:
            now = time.time()
            listed = (*state.checkpoints, saved)
            keep = to_keep(state.but(checkpoints=listed), self._retention, now)
            retired[:] = [other for other in listed if other.id not in keep]
            return state.but(
                checkpoints=tuple(other for other in listed if other.id in keep),
                pruned=with_pruned(state.pruned, retired),
                pins=tuple(pin for pin in state.pins if pin.until is None or pin.until > now),
            )

        self._append("commit", change)
        self._pruner.remember(saved, manifest.files)
        self._pruner.delete_retired(retired, self.state)
        return saved

    def _append(self, event: str, change: Callable[[RunState], RunState]) -> None:
        def fenced(found: RunState | None) -> RunState:
            state = owned(found, self.folder, self._token)
            if state.attempt != self.attempt:
                raise SupersededError(f"Attempt {self.attempt} of {state.run} was replaced by {state.attempt}.")
            return change(state)

        self.state = self._journal.append(event, fenced)
