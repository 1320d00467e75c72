"""Training with a detached validation: two groups of workers at once, which meet only in the store."""

import functools
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from keepbest.config.schema import Resources
from keepbest.errors import KeepbestError, StoppedError
from keepbest.jobs.claim import Claimed
from keepbest.jobs.executor import Executor
from keepbest.store.late_scores import ScoreWriter
from keepbest.store.ranking import Retention
from keepbest.training.assignment import Ending
from keepbest.training.detached import patience_of, validate_checkpoints, watched_scores

log = logging.getLogger(__name__)

_POLL_SECONDS, _ENDING_SECONDS = 0.1, 10


def catch_up(held: Claimed, executor: Executor) -> None:
    """A run that goes on without a detached validation has its own workers score what still awaits that."""
    claim, job, code, rows = held
    if claim.state.unscored:
        work = functools.partial(validate_checkpoints, job)
        executor.run(work, code, job.config, rows and replace(rows, splits=job.config.validated))
        ScoreWriter(job.folder, job.token).prune(_retention(held))


def train_detached(held: Claimed, executor: Executor, resources: Resources, train: Callable[[], Ending]) -> Ending:
    """`train` is called on this thread. A stop does not wait for scores, which a resume takes up."""
    claim, job, _, _ = held
    writer, config = ScoreWriter(job.folder, job.token), job.config
    validation = _Validation(held, executor.beside(), resources)
    validation.start()
    try:
        is_over = patience_of(job, claim.state, watched_scores(job, claim.state)).has_run_out(config)
        ending = Ending("stopped") if is_over else train()
        state, began = writer.state(), time.perf_counter()
        if ending.outcome == "stopped" and validation.failure is None:
            patience = patience_of(job, state, watched_scores(job, state))
            if not patience.has_run_out(config):
                return ending
            ending = replace(ending, outcome="finished", message=patience.in_words(config))
        if waiting := len(state.unscored) * (validation.failure is None):
            log.info("Training has ended. Waiting for the scores of %d checkpoint%s.", waiting, "s" * (waiting > 1))
            validation.executor.pause.set()
            if executor.keeps_workers:
                executor.renew()
        while validation.failure is None and validation.is_alive() and writer.state().unscored:
            if executor.stops.since is not None:
                return replace(ending, outcome="stopped", message="")
            validation.join(_POLL_SECONDS if job.folder.is_local else 1)
        if validation.failure is not None:
            raise validation.failure
        validation.finish()
    finally:
        validation.abort()
    writer.prune(_retention(held))
    waited = ending.seconds.get("validation", 0) + time.perf_counter() - began
    return replace(ending, seconds=ending.seconds | {"validation": waited})


def _retention(held: Claimed) -> Retention:
    settings = held.assignment.config.checkpoint
    return Retention(settings.keep_best, settings.keep_last)


class _Validation(threading.Thread):
    """Runs the validation's workers. If they fail for good, training saves and stops."""

    def __init__(self, held: Claimed, executor: Executor, resources: Resources) -> None:
        super().__init__(name="keepbest-validation", daemon=True)
        self._held, self.executor = held, executor
        executor.purpose = "validation's "
        at_once = resources.timeouts.model_copy(update={"stop_seconds": 0})  # They have nothing to save.
        self._resources = resources.model_copy(update={"timeouts": at_once})
        self.failure: BaseException | None = None

    def run(self) -> None:
        claim, job, code, rows = self._held
        executor = self.executor
        try:
            writer = ScoreWriter(job.folder, job.token)
            # Training takes its room first, and gives its own refusals first.
            while writer.state().attempt == claim.state.attempt and executor.stops.since is None:
                if executor.pause.wait(_POLL_SECONDS if job.folder.is_local else 1):
                    break
            if executor.stops.since is None and (writer.state().unscored or not executor.pause.is_set()):
                work = functools.partial(validate_checkpoints, job)
                executor.run(work, code, self._resources, rows and replace(rows, splits=job.config.validated))
        except BaseException as error:
            if executor.stops.since is None:
                self._fail(error)

    def finish(self) -> None:
        """With nothing left to score, the workers return by themselves, and give their room back."""
        self.executor.pause.set()
        self.join()
        self.executor.renew()

    def abort(self) -> None:
        self.executor.stops.since = time.monotonic()
        self.join(_ENDING_SECONDS)  # It may be waiting for a GPU, and then ends as soon as it has one.

    def _fail(self, error: BaseException) -> None:
        self.failure = error
        if isinstance(error, KeepbestError) and not isinstance(error, StoppedError):
            self.failure = type(error)(f"The detached validation failed, so the run has saved and stopped. {error}")
            self.failure.__cause__ = error.__cause__
        try:
            self._held.claim.request_stop()
        except KeepbestError as second:
            log.warning("%s Training could not be told of that. %s", self.failure, second)
