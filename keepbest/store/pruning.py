"""Deleting files that no listed checkpoint needs.

A checkpoint refers only to its own files and to those of a checkpoint that was listed when it was saved.
So a file that is unreferenced once is unreferenced for good, and even a writer that was superseded
while it paused can finish deleting without harm. A file's name holds its attempt's random mark, so the
same goes for the writer of a run that was deleted, and whose name another has taken.
"""

import logging
from collections.abc import Iterable

from keepbest.errors import DamagedCheckpointError, KeepbestError
from keepbest.store.location import Location
from keepbest.store.names import attempt_of, author_of, step_folder
from keepbest.store.records import RunState, Saved
from keepbest.store.runs import StoredCheckpoint, StoredRun

log = logging.getLogger(__name__)


class Pruner:
    """Never raises for the store's sake: a file that stays costs space, not the run."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._files: dict[str, set[str]] = {}
        self._warned = False

    def remember(self, saved: Saved, files: Iterable[str]) -> None:
        self._files[saved.id] = {saved.manifest, *files}

    def delete_retired(self, retired: Iterable[Saved], state: RunState) -> None:
        try:
            for saved in retired:
                self._delete_unless_needed(self._files_of(saved, state), state)
                self._files.pop(saved.id, None)
        except KeepbestError as error:
            self._warn(error)

    def sweep(self, state: RunState, *, through_attempt: int) -> None:
        """Clear what attempts that can no longer commit have left behind."""
        try:
            paths = [f"{top}/{path}" for top in ("checkpoints", "shared") for path in (self._folder / top).walk()]
            authors = {(past.number, past.mark) for past in state.attempts if past.number <= through_attempt}
            self._delete_unless_needed({path for path in paths if author_of(path) in authors}, state)
        except KeepbestError as error:
            self._warn(error)

    def delete(self, paths: set[str]) -> None:
        for path in sorted(paths):
            (self._folder / path).delete()
        for folder in {path.rpartition("/")[0] for path in paths}:
            (self._folder / folder).remove_if_empty()

    def _delete_unless_needed(self, candidates: set[str], state: RunState) -> None:
        for saved in state.kept:
            try:
                candidates = candidates - self._files_of(saved, state)
            except DamagedCheckpointError:  # With its manifest unreadable, spare all that it could refer to.
                places, attempt = (step_folder(saved.step), "shared/"), attempt_of(saved.manifest)
                candidates = {p for p in candidates if not p.startswith(places) or attempt_of(p) > attempt}
        self.delete(candidates)

    def _files_of(self, saved: Saved, state: RunState) -> set[str]:
        if saved.id not in self._files:
            self.remember(saved, StoredCheckpoint(StoredRun(self._folder, state), saved).manifest.files)
        return self._files[saved.id]

    def _warn(self, error: KeepbestError) -> None:
        if not self._warned:
            log.warning("Old checkpoint files could not be removed, and take up space. %s", error)
        self._warned = True
