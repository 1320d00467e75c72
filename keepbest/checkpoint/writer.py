"""The one writer of checkpoints. A recipe's loop, `open_run` and `import` all save through it."""

import contextlib
import dataclasses
import functools
import logging
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from keepbest.checkpoint.average import copy_item
from keepbest.checkpoint.curves import CurveWriter, Watcher
from keepbest.checkpoint.files import file_name
from keepbest.checkpoint.saving import Saver, frozen_digests
from keepbest.config.schema import Checkpointing
from keepbest.distributed.peers import Peers
from keepbest.errors import DamagedCheckpointError, KeepbestError, listing
from keepbest.store.curves import Curves
from keepbest.store.location import Location
from keepbest.store.manifest import Item
from keepbest.store.media import Unsaved
from keepbest.store.names import step_folder
from keepbest.store.ranking import Retention
from keepbest.store.records import Saved
from keepbest.store.recovery import in_saved_order, is_mended
from keepbest.store.runs import StoredCheckpoint, StoredRun, read_run
from keepbest.store.writer import AttemptWriter

log = logging.getLogger(__name__)


class _Attempt(AttemptWriter):
    def __init__(self, folder: Location, token: str, settings: Checkpointing, workers: int, **facts: Any) -> None:
        super().__init__(folder, token, Retention(settings.keep_best, settings.keep_last), workers, **facts)
        self.curves = CurveWriter(self)
        self.watcher = Watcher(folder, token, self.curves)
        self.watcher.start()

    def _before_commit(self) -> None:
        super()._before_commit()
        self.curves.write()  # First, so that the curves are complete up to any step that can be resumed from.


class CheckpointWriter:
    """One attempt at a run. Every rank makes one, and only the first's touches the journal.

    Methods that take `peers` are called by all of those together.
    """

    def __init__(
        self, folder: Location, token: str, settings: Checkpointing, *, is_first: bool, workers: int, **facts: Any
    ) -> None:
        """`facts` are fields of the run's state that this attempt sets."""
        self.folder, self.settings, self.is_first = folder, settings, is_first
        self.resumed: StoredCheckpoint | None = None
        self.step: int | None = None  # Of the last restore or save, on the first rank.
        self._token = token
        self._attempt = _Attempt(folder, token, settings, workers, **facts) if is_first else None
        self._saver: Saver | None = None
        self._frozen: set[str] = set()
        self.stop_requested = self._attempt.watcher.stop_requested if self._attempt else threading.Event()

    @property
    def run(self) -> StoredRun:
        """As the first rank has left it."""
        assert self._attempt is not None
        return StoredRun(self.folder, self._attempt.state)

    def resume(self, load: Callable[[StoredCheckpoint], None], peers: Peers) -> StoredCheckpoint | None:
        """The newest checkpoint that `load` finds whole. None for a run that never saved."""
        self.wait()
        run = peers.on_first(self._read_run)
        self.resumed = found = self._newest_whole(run, load, peers) if run else None
        peers.each(lambda: self.go_on_from(found.saved.step if found else 0))
        return found

    def go_on_from(self, step: int) -> None:
        """Say where this attempt starts, unless that has been said."""
        if self._attempt is not None and self.step is None:
            self._attempt.resume_from(step)
            self.step = step

    def note_weights(self, items: Mapping[str, Any], peers: Peers) -> None:
        """Before training, so that weights which never change are stored only once."""
        self._saver = self._new_saver(peers)
        self._saver.start_from(items, self.resumed)

    def note_frozen(self, *items: object) -> None:
        """`note_weights` for somebody else's loop, whose ranks need not all call it."""
        if self._saver is None and self.resumed is None:
            self._frozen = frozen_digests(items)

    def note(self, **facts: Any) -> None:
        """On the first rank: fields of the run's state that were not known as the attempt began."""
        assert self._attempt is not None
        self.wait()
        self._attempt.note(**facts)

    def keep(self, step: int | None) -> None:
        """From the next save on, retention spares this step too."""
        if self._attempt is not None:
            self.wait()
            self._attempt.retention = dataclasses.replace(self._attempt.retention, step=step)

    def record(self, curves: Curves, media: Sequence[Unsaved] = ()) -> None:
        if self._attempt is not None:
            self._attempt.curves.add(curves, media)

    def save(self, step: int, items: Mapping[str, Any], peers: Peers, /, **facts: Any) -> None:
        """Returns once the items are copied aside. `facts` are further fields of the manifest."""
        if self._saver is None and self.resumed is not None:
            self.note_weights(items, peers)
        self._saver, self.step = self._saver or self._new_saver(peers), step
        self._saver.save(step, items, start=f"starts/{self._token}.json", **facts)

    def copy_items(self, source: StoredCheckpoint, names: Iterable[str], step: int) -> dict[str, Item]:
        """On the first rank. The result goes to `save`, as the manifest's further `items`."""
        assert self._attempt is not None
        stems = {name: f"{step_folder(step)}/{file_name(name)}.{self._attempt.tag}" for name in names}
        return {name: copy_item(source, name, self.folder, stem) for name, stem in stems.items()}

    def wait(self) -> None:
        """Block until the save in flight is committed, and raise its error if it has one."""
        if self._saver is not None:
            self._saver.wait()

    def raise_if_failed(self) -> None:
        if self._saver is not None:
            self._saver.raise_if_failed()

    def close(self, *, failed: bool) -> None:
        """After an error too, the save in flight and the curves up to it are worth having, if they can be had."""
        with contextlib.suppress(KeepbestError, RuntimeError) if failed else contextlib.nullcontext():
            try:
                if self._saver is not None:
                    self._saver.close()
            finally:
                if self._attempt is not None:
                    self._attempt.watcher.close()
                    self._attempt.curves.write()

    def _new_saver(self, peers: Peers) -> Saver:
        number, tag = peers.share((self._attempt.attempt, self._attempt.tag) if self._attempt else (0, ""))
        commit = self._attempt.commit if self._attempt else None
        borrow = None if self.resumed else self._attempt.borrow if self._attempt else lambda paths: None
        saver = Saver(self.folder, number, commit, peers, background=self.settings.background, tag=tag, borrow=borrow)
        saver.expect_unchanged(self._frozen)
        return saver

    def _read_run(self) -> StoredRun | None:
        if self._attempt is not None:
            self._attempt.check_not_removed()
        return read_run(self.folder)

    def _newest_whole(
        self, run: StoredRun, load: Callable[[StoredCheckpoint], None], peers: Peers
    ) -> StoredCheckpoint | None:
        """Those after it are marked. One that was marked before is tried again: its files may have arrived since."""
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
                peers.each(functools.partial(self._update_marks, run, saved, reasons))
                return checkpoint
        if reasons:
            raise DamagedCheckpointError(
                f"{run} has no whole checkpoint left, and will not start over under the same name. "
                f"{next(iter(reasons.values()))} If the store is still being copied, try again when that has ended. "
                "Otherwise choose another run name."
            )
        return None

    def _update_marks(self, run: StoredRun, loaded: Saved, reasons: Mapping[str, str]) -> None:
        if self._attempt is None:
            return
        for saved in reversed(run.state.checkpoints):
            if reason := reasons.get(saved.id):
                self._attempt.mark_damaged(saved, reason)
                log.warning("%s It is marked as damaged and its files are kept. Using one before it.", reason)
        untried = (mark for mark in run.state.damaged if mark.checkpoint.id not in reasons)
        whole = [
            mark.checkpoint
            for mark in untried
            if mark.checkpoint == loaded or (mark.checkpoint.step <= loaded.step and is_mended(run, mark))
        ]
        if whole:
            self._attempt.reinstate(whole)
            log.info("Marked as damaged before, and whole again: step %s of %s.", listing(s.step for s in whole), run)
