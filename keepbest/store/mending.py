"""Checkpoints that were marked as damaged, and may be whole by now, as when a store was still being copied."""

from collections.abc import Collection

from keepbest.store.names import attempt_of
from keepbest.store.records import Damaged, RunState, Saved
from keepbest.store.runs import StoredCheckpoint, StoredRun


def in_saved_order(state: RunState) -> list[Saved]:
    """The listed checkpoints and the marked ones, oldest first."""
    return sorted(state.kept, key=lambda saved: (attempt_of(saved.manifest), saved.step, saved.time))


def is_mended(run: StoredRun, damaged: Damaged) -> bool:
    return StoredCheckpoint(run, damaged.checkpoint).is_whole(suspect=damaged.reason)


def with_marks(state: RunState, marks: Collection[Damaged]) -> RunState:
    """Unlist these checkpoints. Their files stay, in case someone can repair them."""
    ids = {mark.checkpoint.id for mark in marks}
    return state.but(
        checkpoints=tuple(saved for saved in state.checkpoints if saved.id not in ids), damaged=(*state.damaged, *marks)
    )


def with_reinstated(state: RunState, whole: Collection[str]) -> RunState:
    """List these marked checkpoints again. One stays out while it is ahead of an attempt that went on without it."""
    listed = {saved.id for saved in state.checkpoints}
    candidates = [saved for saved in in_saved_order(state) if saved.id in listed or saved.id in whole]
    back = [saved for saved in candidates if saved.id in listed or saved.step <= candidates[-1].step]
    return state.but(
        checkpoints=tuple(sorted(back, key=lambda saved: saved.step)),
        damaged=tuple(damaged for damaged in state.damaged if damaged.checkpoint not in back),
    )


def mended(run: StoredRun) -> StoredRun:
    """The run as a resume would list it. Nothing is written."""
    whole = {damaged.checkpoint.id for damaged in run.state.damaged if is_mended(run, damaged)}
    return StoredRun(run.folder, with_reinstated(run.state, whole)) if whole else run
