"""Deleting files that no listed checkpoint needs.

A checkpoint refers only to its own files and to those of a checkpoint that was listed when it was saved.
So a file that is unreferenced once is unreferenced for good, and even a writer that was superseded
while it paused can finish deleting without harm. A file's name holds its attempt's random mark, so the
same goes for the writer of a run that was deleted, and whose name another has taken.

The exception is a stray, which may be listed again. `Sparing` says which those are, and their files stay.
"""

import contextlib
from collections.abc import Iterable

from keepbest.errors import DamagedCheckpointError, KeepbestError, SupersededError
from keepbest.store.journal import RunJournal
from keepbest.store.links import is_another_runs, is_link, link_on_the_way
from keepbest.store.location import Location
from keepbest.store.names import attempt_of, author_of, step_folder
from keepbest.store.pool import Pool
from keepbest.store.records import RunState, Saved
from keepbest.store.recovery import Sparing
from keepbest.store.runs import StoredCheckpoint, StoredRun
from keepbest.system.logs import Warnings


class Pruner:
    """Never raises for the store's sake: a file that stays costs space, not the run."""

    def __init__(self, folder: Location, *, is_owner: bool = False) -> None:
        """Only a run's owner deletes through a link: one that puts the run's own checkpoints on another disk."""
        self._folder, self._is_owner = folder, is_owner
        self.sparing = Sparing(folder)
        self._files: dict[str, set[str]] = {}
        self._warnings = Warnings()

    def remember(self, saved: Saved, files: Iterable[str]) -> None:
        self._files[saved.id] = {saved.manifest, *files}

    def may_retire(self, surplus: list[Saved], state: RunState) -> list[Saved]:
        """`state` lists the others. Those of earlier attempts are not taken on trust."""
        try:
            spared = self.sparing.irreplaceable(surplus, state)
        except KeepbestError as error:
            self._warn(error)
            return []
        return [saved for saved in surplus if saved not in spared]

    def delete_retired(self, retired: Iterable[Saved], state: RunState) -> None:
        try:
            for saved in retired:
                with contextlib.suppress(DamagedCheckpointError):  # With no manifest, the last sweep finds its files.
                    self.delete(self.unneeded(self._files_of(saved, state, is_retired=True), state))
                self._files.pop(saved.id, None)
        except KeepbestError as error:
            self._warn(error)

    def sweep(self, state: RunState, *, through_attempt: int) -> None:
        """Clear what attempts that can no longer commit have left behind."""
        try:
            paths = [f"{top}/{path}" for top in ("checkpoints", "shared") for path in (self._folder / top).walk()]
            self.delete(self.leftovers(paths, state, through_attempt))
        except KeepbestError as error:
            self._warn(error)

    def leftovers(self, paths: Iterable[str], state: RunState, through_attempt: int) -> set[str]:
        authors = {(past.number, past.mark) for past in state.attempts if past.number <= through_attempt}
        linked = set(state.borrowed if through_attempt == state.attempt else ())
        return self.unneeded({path for path in paths if author_of(path) in authors or path in linked}, state)

    def give_back(self, state: RunState) -> None:
        """Of a run that has ended: leave the pool's files that none of its checkpoints uses."""

        def change(found: RunState | None) -> RunState:
            if found is None or (found.owner, found.status) != (state.owner, state.status):
                raise SupersededError("The run has been taken up again.")
            return found.but(borrowed=tuple(path for path in found.borrowed if path not in unused))

        try:
            if unused := self.unneeded(set(state.borrowed), state):
                RunJournal(self._folder).append("give back", change)
                Pool.of_run(self._folder).release(unused)
        except KeepbestError as error:
            self._warn(error)

    def delete(self, paths: set[str]) -> None:
        paths = {path for path in paths if not self._is_out_of_reach(path.rpartition("/")[0])}
        for path in sorted(paths):
            (self._folder / path).delete()
        for folder in {path.rpartition("/")[0] for path in paths}:
            (self._folder / folder).remove_if_empty()

    def unneeded(self, paths: set[str], state: RunState) -> set[str]:
        candidates = set(paths)
        for saved in state.kept:
            if not candidates:
                break
            try:
                candidates.difference_update(self._files_of(saved, state))
            except DamagedCheckpointError:  # With its manifest unreadable, spare all that it could refer to.
                folder, attempt = step_folder(saved.step), attempt_of(saved.manifest)
                could = {p for p in candidates if p.startswith((folder, "shared/")) and attempt_of(p) <= attempt}
                candidates -= could | set(state.borrowed)
        return candidates - self.sparing.needed_by_strays(candidates, state)

    def _is_out_of_reach(self, folder: str) -> bool:
        top, _, rest = folder.partition("/")
        if is_link(place := self._folder / top) and (not self._is_owner or is_another_runs(place)):
            return True
        return link_on_the_way(place, rest) is not None

    def _files_of(self, saved: Saved, state: RunState, *, is_retired: bool = False) -> set[str]:
        if saved.id not in self._files:
            run = StoredRun(self._folder, state, is_draft=is_retired)
            self.remember(saved, StoredCheckpoint(run, saved).manifest.files)
        return self._files[saved.id]

    def _warn(self, error: KeepbestError) -> None:
        self._warnings.once(f"Old checkpoint files could not be removed, and take up space. {error}", "pruning")
