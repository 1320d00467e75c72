"""A detached validation, on one of its workers: loading each checkpoint that awaits its scores, and scoring it."""

import functools
import gc
import logging
import math
import time
from typing import Any

from keepbest.errors import DamagedCheckpointError
from keepbest.evaluation import canary
from keepbest.evaluation.restore import Task, restoring
from keepbest.recipe.context import WorkerContext
from keepbest.recipe.importing import UsersCode
from keepbest.state.traces import Traces
from keepbest.store.late_scores import ScoreWriter
from keepbest.store.liveness import stop_file
from keepbest.store.ownership import check_reachable
from keepbest.store.records import Link, RunState
from keepbest.store.runs import StoredCheckpoint, StoredRun
from keepbest.system.logs import format_metrics
from keepbest.training.assignment import Assignment
from keepbest.training.validation import Patience, Validator, open_splits, patience_after

log = logging.getLogger(__name__)


def validate_checkpoints(job: Assignment, code: UsersCode, context: WorkerContext) -> None:
    """Oldest first, until none is left. Beside training it waits for more, until it is told to pause."""
    peers = context.peers
    peers.each(lambda: check_reachable(job.folder, job.token, peers.rank))
    queue = functools.cache(lambda: _Queue(job))
    validator = Validator(job.config, peers.rank)
    while True:
        # In this order, since training has made its last commit before the pause is asked for.
        is_last_look, found = peers.on_first(lambda: (context.pause.is_set() or not job.is_detached, queue().next()))
        if found is None and is_last_look:
            return
        if found is None:
            time.sleep(0.05 if job.folder.is_local else 1)
            continue
        outcome: dict[str, Any] | DamagedCheckpointError
        try:
            outcome = _scored(found, job, code, context, validator)
        except DamagedCheckpointError as error:
            outcome = error
        peers.on_first(lambda: queue().settle(found, outcome))  # noqa: B023
        gc.collect()  # A recipe and its run refer to each other, so the device would hold two models.


def _scored(
    checkpoint: StoredCheckpoint, job: Assignment, code: UsersCode, context: WorkerContext, validator: Validator
) -> dict[str, Any]:
    config, peers = job.config, context.peers
    if not config.validates:  # The run has been resumed without a validation.
        return {}
    peers.each(lambda: checkpoint.manifest)
    # A resume may have accepted changes. The checkpoint keeps its own parameters, but the new code may be the mend.
    changed = {".".join(key.split(".")[:2]) for change in checkpoint.later_changes for key in change.what}
    params = config.params | {key: was for key, was in (checkpoint.params or {}).items() if f"params.{key}" in changed}
    link = Link(uri=checkpoint.uri, id=checkpoint.saved.id)
    task = Task(link, params, job.start.snapshot, job.start.as_of, accepts_state=config.accepts("state"))
    asked = config.evaluate and config.evaluate.batch_size
    size = math.ceil(asked / peers.size) if asked else config.batch_size // checkpoint.manifest.workers
    with restoring(code.value, task, checkpoint, context) as recipe:
        splits = open_splits(recipe, context, config, size)
    traces, results = Traces(recipe), checkpoint.manifest.canary
    if "code" not in changed and results is None:
        with traces.none_left():
            for put_back in recipe.run._left_by_scoring:
                put_back()
            results = canary.record(splits[0])
    elif "code" not in changed and not config.accepts("state"):
        canary.check(checkpoint, splits[0])
    return validator.scores(splits, traces) | {"canary": results}


class _Queue:
    """Rank 0's business with the store. It asks training to stop once patience has run out."""

    def __init__(self, job: Assignment) -> None:
        self._job, self._writer = job, ScoreWriter(job.folder, job.token)
        self._state: RunState | None = None
        self._scores: dict[int, float] = {}

    def next(self) -> StoredCheckpoint | None:
        job, before, state = self._job, self._state, self._writer.state()
        if before is None or before.attempts != state.attempts:  # A new one may have gone back behind some scores.
            self._scores = watched_scores(job, state)
        if job.is_detached and state is not before and patience_of(job, state, self._scores).has_run_out(job.config):
            stop_file(job.folder, job.token).replace(b"stop")
        self._state = state
        return next((StoredCheckpoint(StoredRun(job.folder, state), saved) for saved in state.unscored), None)

    def settle(self, checkpoint: StoredCheckpoint, outcome: dict[str, Any] | DamagedCheckpointError) -> None:
        if isinstance(outcome, DamagedCheckpointError):
            self._writer.mark_damaged(checkpoint.saved, str(outcome))
            log.warning("%s It is marked as damaged, and has no scores.", outcome)
            return
        saved = self._writer.record(checkpoint.saved, **outcome)
        if (metric := self._job.config.checkpoint.metric) and metric in saved.metrics:
            self._scores[saved.step] = saved.metrics[metric]
        log.info("Validated step %d: %s", saved.step, format_metrics(saved.metrics) or "no scores")


def watched_scores(job: Assignment, state: RunState) -> dict[int, float]:
    """By step, those that early stopping goes by."""
    if not job.config.early_stopping:
        return {}
    points = StoredRun(job.folder, state).history(lambda name: name == state.metric).get(str(state.metric), ())
    return {point.step: point.value for point in points if point.step <= state.step}


def patience_of(job: Assignment, state: RunState, scores: dict[int, float]) -> Patience:
    return patience_after(scores, (change.step for change in state.changes), job.config)
