"""Rank 0's business with the store during one attempt: the journal, the curves, and the stop marker."""

import logging
from collections.abc import Callable
from typing import Any

from keepbest.config.schema import Checkpointing
from keepbest.errors import DamagedCheckpointError
from keepbest.store.location import Location
from keepbest.store.manifest import Manifest
from keepbest.store.ranking import Retention
from keepbest.store.records import Saved
from keepbest.store.runs import StoredCheckpoint, StoredRun
from keepbest.store.writer import AttemptWriter
from keepbest.tensors.peers import Peers
from keepbest.training.logbook import Logbook
from keepbest.training.pacing import Watcher

log = logging.getLogger(__name__)


class Scribe(AttemptWriter):
    def __init__(self, folder: Location, token: str, settings: Checkpointing, workers: int, **facts: Any) -> None:
        super().__init__(folder, token, Retention(settings.keep_best, settings.keep_last), workers, **facts)
        self.logbook = Logbook(folder, self.attempt)
        self.watcher = Watcher(folder, token, self.logbook)
        self.watcher.start()

    @property
    def run(self) -> StoredRun:
        return StoredRun(self.folder, self.state)

    def commit(self, manifest: Manifest, path: str) -> Saved:
        self.logbook.write()  # First, so that the curves are complete up to any step that can be resumed from.
        return super().commit(manifest, path)

    def close(self) -> None:
        self.watcher.close()
        self.logbook.write()


def newest_whole(
    run: StoredRun, load: Callable[[StoredCheckpoint], None], scribe: Scribe | None, peers: Peers
) -> StoredCheckpoint | None:
    """The newest checkpoint that `load` finds whole. Those after it are marked. None for a run that never saved."""
    reasons = [damaged.reason for damaged in run.state.damaged]
    for checkpoint in reversed(run.checkpoints):
        try:
            load(checkpoint)
        except DamagedCheckpointError as error:
            reasons.append(str(error))
            peers.each(lambda: _mark(scribe, checkpoint.saved, reasons[-1]))  # noqa: B023
        else:
            return checkpoint
    if reasons:
        raise DamagedCheckpointError(
            f"{run} has no whole checkpoint left, and will not start over under the same name. {reasons[-1]} "
            "Choose another run name."
        )
    return None


def _mark(scribe: Scribe | None, saved: Saved, reason: str) -> None:
    if scribe is not None:
        scribe.mark_damaged(saved, reason)
        log.warning("%s It is marked as damaged and its files are kept. Trying the one before.", reason)
