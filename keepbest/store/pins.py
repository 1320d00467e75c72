"""Pins keep a checkpoint from being pruned while somebody depends on it."""

import contextlib
import logging
import threading
import time
import uuid
from collections.abc import Iterator

from keepbest.errors import AccessDeniedError, KeepbestError, StoreError
from keepbest.store.location import Location
from keepbest.store.records import Pin, RunState
from keepbest.store.runs import StoredCheckpoint, run_journal

log = logging.getLogger(__name__)

READER_PIN_SECONDS = 15 * 60


class AlreadyPrunedError(KeepbestError):
    """The checkpoint was retired between being resolved and being pinned."""


def pin(checkpoint: StoredCheckpoint, holder: str, until: float | None) -> None:
    """Add or renew a pin. The journal orders it against pruning: one of the two comes first."""
    new = Pin(checkpoint=checkpoint.saved.id, holder=holder, until=until)

    def change(state: RunState | None) -> RunState:
        if state is None or all(saved.id != new.checkpoint for saved in state.kept):
            raise AlreadyPrunedError(f"{checkpoint} has just been pruned by its run. Resolve the reference again.")
        return state.but(pins=(*_others(state, holder), new))

    run_journal(checkpoint.run.folder).append("pin", change)


def unpin(run: Location, holder: str) -> None:
    def change(state: RunState | None) -> RunState:
        if state is None or all(held.holder != holder for held in state.pins):
            raise StoreError(f"The run at {run} no longer exists, or has dropped the pin.")
        return state.but(pins=_others(state, holder))

    run_journal(run).append("unpin", change)


@contextlib.contextmanager
def pinned(checkpoint: StoredCheckpoint) -> Iterator[None]:
    """Hold a reader's pin, which expires if this process dies. Who may only read goes on without one."""
    holder = f"reader:{uuid.uuid4().hex[:12]}"
    done = threading.Event()

    def renew() -> None:
        while not done.wait(READER_PIN_SECONDS / 3):
            with contextlib.suppress(KeepbestError):
                pin(checkpoint, holder, time.time() + READER_PIN_SECONDS)

    renewer: threading.Thread | None = threading.Thread(target=renew, name="keepbest-pin", daemon=True)
    try:
        pin(checkpoint, holder, time.time() + READER_PIN_SECONDS)
    except AccessDeniedError:
        renewer = None
        if checkpoint.run.state.status == "running":
            log.warning("%s cannot be pinned in a read-only store, so its run may prune it meanwhile.", checkpoint)
    if renewer is None:
        yield
        return
    renewer.start()
    try:
        yield
    finally:
        done.set()
        renewer.join()
        with contextlib.suppress(KeepbestError):
            unpin(checkpoint.run.folder, holder)


def _others(state: RunState, holder: str) -> tuple[Pin, ...]:
    return tuple(other for other in state.pins if other.holder != holder)
