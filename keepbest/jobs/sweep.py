"""A sweep job: trials as ordinary training jobs, on executors that each take one after another."""

import contextlib
import dataclasses
import logging
import re
import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from keepbest.errors import DivergedError, InputError, KeepbestError, RecipeError, StoppedError, WorkerLostError
from keepbest.jobs.claim import checked_recipe
from keepbest.jobs.executor import Executor
from keepbest.jobs.resume_checks import accepted_changes, has_nothing_to_do
from keepbest.jobs.train import train
from keepbest.planning.spec import SweepJob, TrainJob
from keepbest.planning.sweeps.sampling import propose
from keepbest.planning.sweeps.standings import values_line
from keepbest.planning.sweeps.study import Piece, Study, best_score, trial_of
from keepbest.planning.sweeps.table import LiveTable
from keepbest.planning.sweeps.trials import TrialJobs, extreme_trials, foreseen_settings, known_settings, read_study
from keepbest.recipe.importing import UsersCode
from keepbest.results.wording import number as worded
from keepbest.store.journal import RunJournal
from keepbest.store.ownership import Claim, wait_until_free
from keepbest.store.ranking import ranked
from keepbest.store.records import Rung, RunState, Start, Trial
from keepbest.store.recovery import Sparing
from keepbest.store.runs import StoredRun, read_run
from keepbest.system import logs

log = logging.getLogger(__name__)

_FIRST_FEW = 3


def checked_study(job: SweepJob, code: UsersCode) -> Study:
    """Refuses what the recipe would, before anything starts. Says which of the trials that have ended go again."""
    for trial in extreme_trials(job):
        checked_recipe(trial, code)
    study, jobs, again = read_study(job), TrialJobs(job), set()
    has_all_failed, has_compared = all(map(study.has_failed, study.runs)), False
    for number, run in sorted(study.runs.items()):
        trial = jobs.of(number, trial_of(run).values)
        if run.last_saved and not has_compared:  # Or the new trials would be ranked with those of other code.
            has_compared = True
            try:
                accepted_changes(run.last_saved, trial.but(config=checked_recipe(trial, code)[1]))
            except InputError as error:
                raise InputError(f"{error}\nFor a new sweep, give sweep.name=NAME.") from None
        if run.state.status == "failed":
            is_mended = not run.last_saved and run.start.code != job.bundle.code
            again |= {number} if has_all_failed or is_mended or not trial_of(run).is_hopeless else set()
        elif run.state.status == "finished" and not has_nothing_to_do(run, trial.config):
            again.add(number)
    return dataclasses.replace(study, again=frozenset(again))


def lanes_of(job: SweepJob, study: Study, executor: Executor) -> tuple[list[Executor], dict[str, Any]]:
    """No more than there are trials left, since each lane holds its GPUs until the sweep ends."""
    unpruned = {number for setting in study.settings for number in study.numbers(setting)} - study.next_pieces()[1]
    left = sum(not study.has_ended(number) for number in unpruned)
    return executor.side_by_side(job.config, job.design.parallel, max(left, 1))


def sweep(job: SweepJob, executor: Executor) -> dict[str, Any]:
    """The result is in the store, so nothing is returned of it."""
    with (code := executor.code(job.bundle)).entered():
        study = checked_study(job, code)
    if not study.next_pieces()[0]:
        log.info('The sweep "%s" has already finished. Raise sweep.trials to extend it.', job.design.name)
        return {}
    lanes, resources = lanes_of(job, study, executor)
    if len(lanes) > 1:
        changed = "".join(f", with {key}={value}" for key, value in resources.items())
        log.info("Up to %d trials run side by side%s.", len(lanes), changed)
    _Sweeper(job, study, resources).run(lanes, code)
    return {}


class _Sweeper:
    def __init__(self, job: SweepJob, study: Study, resources: Mapping[str, Any]) -> None:
        self._job, self._study, self._resources = job, study, resources
        self._changed = threading.Condition()
        self._running: dict[int, TrainJob] = {}
        self._jobs, self._proposed = TrialJobs(job, resources), foreseen_settings(job, study)
        self._table = LiveTable(study, str(job.config.checkpoint.metric))
        self._failures: list[KeepbestError] = []
        self._ending: BaseException | None = None  # Why no further trial is begun.
        self._is_over, self._pace = False, logs.Pace()
        self._plan()

    def run(self, lanes: list[Executor], code: UsersCode) -> None:
        """The first lane is this thread, which hears the signals."""
        resources = self._job.config.model_copy(update=self._resources)

        def serve_if_there_is_room(lane: Executor) -> None:
            try:
                lane.warm_up(code, resources)
            except KeepbestError as error:
                log.log(logging.DEBUG if self._is_over else logging.INFO, "Going on with fewer at a time. %s", error)
                return
            with contextlib.suppress(BaseException):  # It has been noted, and the first lane raises it.
                self._serve(lane)

        threads = [threading.Thread(target=serve_if_there_is_room, args=(lane,), daemon=True) for lane in lanes[1:]]
        threads += [threading.Thread(target=self._watch, args=(lanes,), daemon=True)] * lanes[0].keeps_workers
        try:
            lanes[0].warm_up(code, resources)  # First, or the others might take all the room that there is.
            for thread in threads:
                thread.start()
            self._serve(lanes[0])
        except BaseException as error:
            self._ending = self._ending or error
        with lanes[0].stops.ignored(), self._changed:
            _stop(lanes[1:])
            self._changed.wait_for(lambda: not self._running)
            self._is_over = True
            self._changed.notify_all()
        if isinstance(self._ending, StoppedError | KeyboardInterrupt):
            raise StoppedError("The sweep has stopped. The same command resumes it.")
        if self._ending is not None:
            raise self._ending
        if all(map(self._study.has_failed, self._study.runs)):
            raise self._summary_of_failures("Every trial failed.")

    def _watch(self, lanes: list[Executor]) -> None:
        """Keeps the table fresh, and passes a stop on at once."""
        shown = 0.0
        while not self._is_over:
            if lanes[0].stops.since is not None:
                self._ending = self._ending or StoppedError("Stopped.")
                _stop(lanes[1:])
                return
            if time.monotonic() > shown + 1:
                with contextlib.suppress(KeepbestError):
                    news = {number: run for number, job in dict(self._running).items() if (run := read_run(job.folder))}
                    self._show(news)
                shown = time.monotonic()
            time.sleep(0.1)

    def _serve(self, lane: Executor) -> None:
        trial = None
        try:
            while (trial := self._take()) is not None:
                self._note(trial, _train_trial(trial, lane))
        except BaseException as error:
            with self._changed:
                self._ending = self._ending or error
                self._running = {number: job for number, job in self._running.items() if job is not trial}
                self._changed.notify_all()
            raise

    def _take(self) -> TrainJob | None:
        with self._changed:
            while self._ending is None and not self._is_over:
                if self._waiting:
                    trial = self._job_for(piece := self._waiting.popleft())
                    self._running[piece.number] = trial
                    return trial
                if not self._running:
                    break
                self._changed.wait()
        return None

    def _plan(self) -> None:
        """This goes through every trial, so it is done for a whole round at a time."""
        pieces, self._pruned = self._study.next_pieces()
        free = (piece for piece in pieces if piece.number not in self._running)
        self._waiting = deque(sorted(free, key=self._has_failed_before))

    def _has_failed_before(self, piece: Piece) -> bool:
        """Those come last, so that a few bad settings at the start do not stop the sweep every time."""
        return piece.number in self._study.runs and self._study.runs[piece.number].state.status == "failed"

    def _job_for(self, piece: Piece) -> TrainJob:
        study, design = self._study, self._job.design
        setting, run = piece.number // design.repeats, study.runs.get(piece.number)
        if (values := study.values(setting) or self._proposed.get(setting)) is None:
            known = {one: (values, None) for one, values in self._proposed.items()} | known_settings(study)
            values = self._proposed[setting] = propose(design, self._job.config.seed or 0, setting, known)
        job = self._jobs.of(piece.number, values)
        assert job.trial is not None
        return job.but(pause_at=piece.pause_at, trial=job.trial.but(rungs=trial_of(run).rungs if run else ()))

    def _note(self, job: TrainJob, failure: KeepbestError | None) -> None:
        if (run := read_run(job.folder)) is None:
            raise KeepbestError(f"{job.folder} was removed while its sweep was running. The same command resumes it.")
        number, values = trial_of(run).number, values_line(trial_of(run).values)
        if failure is not None:
            log.warning("%s (%s) failed: %s", run.name, values, _gist(failure))
        else:
            how = "finished" if run.state.status == "finished" else "paused"
            log.info(
                "%s (%s) %s at step %d: best %s %s",
                run.name,
                values,
                how,
                run.state.step,
                run.state.metric,
                worded(best_score(run)),
            )
        is_short = not failure and run.state.status == "finished" and not has_nothing_to_do(run, job.config)
        with self._changed:
            before = self._study
            self._study = study = dataclasses.replace(
                before,
                runs={**before.runs, number: run},
                again=before.again - (set() if is_short else {number}),
                given_up=before.given_up | ({number} if failure else set()),
            )
            del self._running[number]
            self._table.note(study, number)
            if is_short or not self._waiting:
                self._plan()
            self._failures += [failure] if failure else []
            if self._have_all_failed_alike(is_tuning=isinstance(failure, DivergedError)):
                self._ending = self._ending or self._summary_of_failures(
                    f"The first {len(self._failures)} trials all failed in the same way, so the sweep has stopped."
                )
            self._changed.notify_all()
        self._show({}, ended=run)

    def _have_all_failed_alike(self, *, is_tuning: bool) -> bool:
        """After a trial that diverged, more are tried, since the next values may well do better."""
        study = self._study
        return (
            all(number in study.given_up or run.state.status == "failed" for number, run in study.runs.items())
            and len({number // study.design.repeats for number in study.given_up})
            >= _FIRST_FEW * (3 if is_tuning else 1)
            and len({re.sub(r"[\d.e+-]*\d", "0", _gist(one)) for one in self._failures}) == 1
        )

    def _summary_of_failures(self, what: str) -> KeepbestError:
        last = self._failures[-1]
        error = (InputError if isinstance(last, InputError) else KeepbestError)(
            f"{what} The same command goes on, and tries these again.\n{last}"
        )
        error.__cause__ = last.__cause__
        return error

    def _show(self, news: Mapping[int, StoredRun], ended: StoredRun | None = None) -> None:
        with self._changed:
            progress = self._table.progress(self._study, self._pruned, set(self._running), news)
        rate = self._pace.rate(progress["done"])
        logs.progress(progress | {"rate": rate, "ended": ended and ended.folder.uri})


def _stop(lanes: list[Executor]) -> None:
    for lane in (lane for lane in lanes if lane.stops.since is None):
        lane.stops.since = time.monotonic()
        with contextlib.suppress(KeepbestError):
            lane.stops.pass_on()


def _gist(error: KeepbestError) -> str:
    return str(error).strip().splitlines()[-1][:300]


def _train_trial(job: TrainJob, lane: Executor) -> KeepbestError | None:
    """Returns a failure that is the trial's own, once that is recorded."""
    try:
        if not _has_reached_its_rung(job):
            train(job, lane)
            _has_reached_its_rung(job)
    except (RecipeError, DivergedError, WorkerLostError, InputError) as error:
        run = read_run(job.folder)
        if isinstance(error, InputError):
            if run and (run.status == "running" or (run.state.kept and run.state.status != "failed")):
                raise  # It is another process's, or cannot be resumed as it is asked to be.
            _record_refusal(job, error)
        if not isinstance(error, WorkerLostError):
            _change_trial(job, is_hopeless=True)
        return error
    return None


def _has_reached_its_rung(job: TrainJob) -> bool:
    """Notes the rung if so. A kill may have come between the checkpoint and that note."""
    run = read_run(job.folder) if job.pause_at else None
    if run is None or job.trial is None or (run.state.status == "finished" and has_nothing_to_do(run, job.config)):
        return False
    state = Sparing(job.folder).with_strays(run.state)  # A resume would go on from one, and so pass the rung.
    if not (
        reached := next((one for one in state.checkpoints if one.metrics and one.step >= (job.pause_at or 0)), None)
    ):
        return False
    if state.total_steps == state.step and state.status != "finished":  # It only has to be told that it has ended.
        return False
    best = ranked(
        (one for one in state.checkpoints if one.step <= reached.step),
        str(state.metric),
        state.mode or "min",
        reached.data,
    )
    rung = Rung(step=reached.step, score=best[0].metrics[str(state.metric)] if best else float("nan"))
    if state.status == "running" or state.kept != run.state.kept:  # Its owner died before it could say that it paused.
        claim = Claim(
            job.folder,
            wait_until_free(job.folder),
            run.start,
            params=state.params,
            metric=state.metric,
            mode=state.mode,
        )
        claim.finish("stopped", f"Its sweep paused it at step {reached.step}.")
    _change_trial(job, rungs=(*job.trial.rungs, rung))
    return True


def _record_refusal(job: TrainJob, error: InputError) -> None:
    """Values that only together are refused. Without a run, they would be tried again and again."""
    if (previous := wait_until_free(job.folder)) is None or previous.state.status != "failed":
        start = Start(time=time.time(), config=job.config.as_given(), seed=job.config.seed, code=job.bundle.code)
        watched, files = job.config.checkpoint, job.bundle.stored_files
        claim = Claim(
            job.folder,
            previous,
            start,
            files=files,
            params=job.config.params,
            metric=watched.metric,
            mode=watched.mode,
            trial=job.trial,
        )
        claim.finish("failed", str(error))


def _change_trial(job: TrainJob, **changes: object) -> None:
    def change(state: RunState | None) -> RunState:
        if state is None or state.status == "removed" or not isinstance(state.trial, Trial):
            raise KeepbestError(f"{job.folder} was removed while its sweep was running. The same command resumes it.")
        return state.but(trial=state.trial.but(**changes))

    RunJournal(job.folder).append("trial", change)
