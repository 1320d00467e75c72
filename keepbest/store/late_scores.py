"""The scores of a detached validation, which come after their checkpoint has been committed."""

import time
from typing import Any

from keepbest.store.curves import Point, read_segments, segments_of, write_segment
from keepbest.store.documents import storable
from keepbest.store.journal import RunJournal
from keepbest.store.location import Location
from keepbest.store.manifest import LateScores
from keepbest.store.names import attempt_of, scores_path
from keepbest.store.pruning import Pruner
from keepbest.store.ranking import Retention
from keepbest.store.records import Damaged, RunState, Saved
from keepbest.store.recovery import with_marks
from keepbest.store.runs import read_late_scores
from keepbest.store.writer import owned, retired_from


class ScoreWriter:
    """Writes for the owner with this token, beside whichever of its attempts is training."""

    def __init__(self, folder: Location, token: str) -> None:
        self._folder, self._token, self._journal = folder, token, RunJournal(folder)
        self._last = self._journal.newest()
        self._segments = {attempt: number + 1 for attempt, number in segments_of(folder)}

    def state(self) -> RunState:
        """The newest, for the price of one read where nothing has happened."""
        for entry in self._journal.after(self._last):
            self._last = entry
        if self._last and not self._journal.stands(self._last):
            self._last = self._journal.newest()
        return owned(self._last.state if self._last else None, self._folder, self._token)

    def record(self, saved: Saved, **facts: Any) -> Saved:
        """The journal comes last, so a checkpoint waits for its scores until they are everywhere."""
        state, earlier = self.state(), read_late_scores(self._folder, saved.id)  # A worker may have died midway.
        scores = earlier or LateScores(**facts)
        if earlier is None:
            (self._folder / scores_path(saved.id)).replace(scores.readable_bytes(f"the scores of step {saved.step}"))
        if earlier is None or not self._is_among_the_curves(state, saved, scores):
            self._add_to_the_curves(state, saved, scores)

        def change(found: RunState | None) -> RunState:
            state = owned(found, self._folder, self._token)
            listed = (scores.given_to(one) if one.id == saved.id else one for one in state.checkpoints)
            return state.but(checkpoints=tuple(listed))

        self._journal.append("score", change)
        return scores.given_to(saved)

    def mark_damaged(self, saved: Saved, reason: str) -> None:
        def change(found: RunState | None) -> RunState:
            state = owned(found, self._folder, self._token)
            listed = (one for one in state.checkpoints if one.id == saved.id)
            return with_marks(state, [Damaged(checkpoint=one, reason=storable(reason)) for one in listed])

        self._journal.append("damage", change)

    def prune(self, retention: Retention) -> None:
        """Once training has ended. Until then, each commit retires what the scores so far make surplus."""
        pruner, retired = Pruner(self._folder, is_owner=True), list[Saved]()

        def change(found: RunState | None) -> RunState:
            state, retired[:] = retired_from(owned(found, self._folder, self._token), retention, pruner)
            return state

        pruner.delete_retired(retired, self._journal.append("prune", change))

    def _add_to_the_curves(self, state: RunState, saved: Saved, scores: LateScores) -> None:
        """Among those of the attempt that saved it, so that a resume supersedes both or neither."""
        attempt = attempt_of(saved.manifest)
        curves = {name: [Point(saved.step, value, time.time())] for name, value in scores.metrics.items()}
        while not write_segment(self._folder, state.id, attempt, self._segments.setdefault(attempt, 0), curves):
            self._segments[attempt] += 1
        self._segments[attempt] += 1

    def _is_among_the_curves(self, state: RunState, saved: Saved, scores: LateScores) -> bool:
        """The values count too, since a step may be saved again with other weights. As text, NaN equals itself."""
        keys = [key for key in segments_of(self._folder) if key[0] == attempt_of(saved.manifest)]
        curves = read_segments(self._folder, state, keys, scores.metrics.__contains__).curves
        there = {(name, repr(point.value)) for name in curves for point in curves[name] if point.step == saved.step}
        return there >= {(name, repr(value)) for name, value in scores.metrics.items()}
