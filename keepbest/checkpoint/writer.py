"""Rank 0's business with the store during one attempt: the journal, the curves, and the stop marker."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from keepbest.config.schema import Checkpointing
from keepbest.distributed.peers import Peers
from keepbest.errors import DamagedCheckpointError, listing
from keepbest.store.location import Location
from keepbest.store.mending import in_saved_order, is_mended
from keepbest.store.ranking import Retention
from keepbest.store.records import Saved
from keepbest.store.runs import StoredCheckpoint, StoredRun
from keepbest.store.writer import AttemptWriter
from keepbest.training.metrics import CurveWriter
from keepbest.training.pacing import Watcher

log = logging.getLogger(__name__)


class Scribe(AttemptWriter):
    def __init__(self, folder: Location, token: str, settings: Checkpointing, workers: int, **facts: Any) -> None:
        super().__init__(folder, token, Retention(settings.keep_best, settings.keep_last), workers, **facts)
        self.logbook = CurveWriter(self)
        self.watcher = Watcher(folder, token, self.logbook)
        self.watcher.start()

    @property
    def run(self) -> StoredRun:
        return StoredRun(self.folder, self.state)

    def _before_commit(self) -> None:
        super()._before_commit()
        self.logbook.write()  # First, so that the curves are complete up to any step that can be resumed from.

    def close(self) -> None:
        self.watcher.close()
        self.logbook.write()


def newest_whole(
    run: StoredRun, load: Callable[[StoredCheckpoint], None], scribe: Scribe | None, peers: Peers
) -> StoredCheckpoint | None:
    """The newest checkpoint that `load` finds whole. None for a run that never saved.

    Those after it are marked. One that was marked before is tried again: its files may have arrived since.
    """
    reasons: dict[str, str] = {}
    for saved in reversed(in_saved_order(run.state)):
        checkpoint = StoredCheckpoint(run, saved)
        try:
            if saved not in run.state.checkpoints:
                peers.on_first(checkpoint.check)  # All of it, though `load` may want only some items.
            load(checkpoint)
        except DamagedCheckpointError as error:
            reasons[saved.id] = str(error)
        else:
            peers.each(lambda: _update_marks(scribe, run, saved, reasons) if scribe else None)  # noqa: B023
            return checkpoint
    if reasons:
        raise DamagedCheckpointError(
            f"{run} has no whole checkpoint left, and will not start over under the same name. "
            f"{next(iter(reasons.values()))} If the store is still being copied, try again when that has ended. "
            "Otherwise choose another run name."
        )
    return None


def _update_marks(scribe: Scribe, run: StoredRun, loaded: Saved, reasons: Mapping[str, str]) -> None:
    for saved in reversed(run.state.checkpoints):
        if saved.id in reasons:
            scribe.mark_damaged(saved, reasons[saved.id])
            log.warning("%s It is marked as damaged and its files are kept. Using one before it.", reasons[saved.id])
    untried = (mark for mark in run.state.damaged if mark.checkpoint.id not in reasons)
    whole = [
        mark.checkpoint
        for mark in untried
        if mark.checkpoint == loaded or (mark.checkpoint.step <= loaded.step and is_mended(run, mark))
    ]
    if whole:
        scribe.reinstate(whole, loaded)
        log.info("Marked as damaged before, and whole again: step %s of %s.", listing(s.step for s in whole), run)
