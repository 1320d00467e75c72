"""Pins keep a checkpoint from being pruned while somebody depends on it."""

import contextlib
import logging
import time
import uuid
from collections.abc import Iterator, Sequence

from keepbest.errors import AccessDeniedError, KeepbestError, StoreError
from keepbest.store.journal import RunJournal
from keepbest.store.location import Location
from keepbest.store.records import Pin, RunState
from keepbest.store.runs import StoredCheckpoint
from keepbest.system.heartbeat import Heartbeat

log = logging.getLogger(__name__)

READER_PIN_SECONDS = 15 * 60


class AlreadyPrunedError(KeepbestError):
    """The checkpoint was retired between being resolved and being pinned."""


def pin(checkpoints: Sequence[StoredCheckpoint], holder: str, until: float | None) -> None:
    """Add or renew pins in one run. The journal orders them against pruning: one of the two comes first."""
    new = [Pin(checkpoint=one.saved.id, holder=holder, until=until, since=time.time()) for one in checkpoints]

    def change(state: RunState | None) -> RunState:
        kept = {saved.id for saved in state.kept} if state else set()
        for gone in (one for one in checkpoints if one.saved.id not in kept):
            raise AlreadyPrunedError(f"{gone} has just been pruned by its run. Resolve the reference again.")
        assert state is not None
        return state.but(pins=(*_others(state, holder), *new))

    RunJournal(checkpoints[0].run.folder).append("pin", change)


def unpin(run: Location, holder: str) -> None:
    def change(state: RunState | None) -> RunState:
        if state is None or all(held.holder != holder for held in state.pins):
            raise StoreError(f"The run at {run} no longer exists, or has dropped the pin.")
        return state.but(pins=_others(state, holder))

    RunJournal(run).append("unpin", change)


@contextlib.contextmanager
def pinned(*checkpoints: StoredCheckpoint) -> Iterator[None]:
    """Hold a reader's pins, which expire if this process dies. Who may only read goes on without them."""
    with contextlib.ExitStack() as stack:
        for folder in dict.fromkeys(one.run.folder for one in checkpoints):
            stack.enter_context(_pinned_in_one_run([one for one in checkpoints if one.run.folder == folder]))
        yield


@contextlib.contextmanager
def _pinned_in_one_run(checkpoints: Sequence[StoredCheckpoint]) -> Iterator[None]:
    checkpoint = checkpoints[0]
    holder = f"reader:{uuid.uuid4().hex[:12]}"

    def renew() -> None:
        pin(checkpoints, holder, time.time() + READER_PIN_SECONDS)

    with contextlib.ExitStack() as stack:
        try:
            renew()
        except AccessDeniedError:
            if checkpoint.run.state.status == "running":
                log.warning("%s cannot be pinned in a read-only store, so its run may prune it meanwhile.", checkpoint)
        else:
            stack.callback(_unpin_if_possible, checkpoint.run.folder, holder)
            stack.callback(Heartbeat("keepbest-pin", READER_PIN_SECONDS / 3, renew).stop)
        yield


def _unpin_if_possible(run: Location, holder: str) -> None:
    with contextlib.suppress(KeepbestError):  # A reader's pin expires by itself.
        unpin(run, holder)


def _others(state: RunState, holder: str) -> tuple[Pin, ...]:
    return tuple(other for other in state.pins if other.holder != holder)
