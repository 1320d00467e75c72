"""Training with a detached validation: two groups of workers at once, which meet only in the store."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from keepbest.config.schema import Resources
from keepbest.errors import (
    DivergedError,
    InputError,
    KeepbestError,
    RecipeError,
    StoppedError,
    WorkerLostError,
    listing,
)
from keepbest.jobs.claim import Claimed
from keepbest.jobs.executor import Executor
from keepbest.store.differences import accepting
from keepbest.store.late_scores import ScoreWriter
from keepbest.store.ranking import Retention
from keepbest.training.assignment import Ending
from keepbest.training.detached import patience_of, validate_checkpoints, watched_scores
from keepbest.training.timing import is_much

log = logging.getLogger(__name__)

_POLL_SECONDS, _ENDING_SECONDS = 0.1, 10


def catch_up(held: Claimed, executor: Executor) -> None:
    """A run that goes on without a detached validation has its own workers score what still awaits that."""
    claim, job, code, rows = held
    if not claim.state.unscored:
        return
    writer, work = ScoreWriter(job.folder, job.token), functools.partial(validate_checkpoints, job)
    try:
        executor.run(work, code, job.config, rows and replace(rows, splits=job.config.validated))
    except (InputError, RecipeError) as error:
        left = writer.state().unscored
        steps = f"Steps {listing(saved.step for saved in left)} await their scores, and cannot be scored."
        if not job.config.accepts("state"):
            advice = f"Mend the cause, or add {accepting([*job.config.accept, 'state'])} to go on without those scores."
            raise type(error)(f"{steps} {advice}\n{error}") from error.__cause__
        log.warning("%s The run goes on without. %s", steps, str(error).splitlines()[-1])
        for saved in left:
            writer.record(saved)
    writer.prune(_retention(held))


def train_detached(held: Claimed, executor: Executor, resources: Resources, train: Callable[[], Ending]) -> Ending:
    """`train` is called on this thread. A stop does not wait for scores, which a resume takes up."""
    claim, job, _, _ = held
    config, validation = job.config, _Validation(held, executor.beside(), resources)
    validation.start()
    try:
        is_over = patience_of(job, claim.state, watched_scores(job, claim.state)).has_run_out(config)
        try:
            ending = Ending("stopped") if is_over else train()
        except (DivergedError, RecipeError, WorkerLostError):  # What it saved before that may be the best there is.
            with contextlib.suppress(KeepbestError):
                validation.wait(executor, "failed")
            raise
        if ending.outcome == "stopped" and validation.failure is None:
            state = ScoreWriter(job.folder, job.token).state()
            if not (patience := patience_of(job, state, watched_scores(job, state))).has_run_out(config):
                return ending
            ending = replace(ending, outcome="finished", message=patience.in_words(config))
        began = time.perf_counter()
        if not validation.wait(executor, "ended"):
            return replace(ending, outcome="stopped", message="")
    finally:
        validation.abort()
    waited = time.perf_counter() - began
    seconds = ending.seconds | {"validation": ending.seconds.get("validation", 0) + waited}
    late = (
        f"The last scores came {waited:.0f} s after training had ended. Validate less often (validation.every_steps), "
        "or on more workers (evaluate.workers)."
    )
    is_late = is_much("validation", waited, sum(seconds.values()))
    return replace(ending, seconds=seconds, advice=(*ending.advice, late) if is_late else ending.advice)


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

    def wait(self, training: Executor, how: str) -> bool:
        """Once training is over, until all scores are in. False if a stop comes first."""
        job = self._held.assignment
        writer = ScoreWriter(job.folder, job.token)
        self.executor.pause.set()
        if self.failure is None and (count := len(writer.state().unscored)):
            log.info("Training has %s. Waiting for the scores of %d checkpoint%s.", how, count, "s" * (count > 1))
            if training.keeps_workers:
                training.renew()
        while self.is_alive():
            if training.stops.since is not None:
                return False
            self.join(_POLL_SECONDS)
        if self.failure is not None:
            raise self.failure
        self.executor.renew()
        writer.prune(_retention(self._held))
        return True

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
