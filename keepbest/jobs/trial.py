"""One piece of a trial: training it, and noting in its run how that went."""

import time

from keepbest.errors import DivergedError, InputError, KeepbestError, RecipeError, WorkerLostError
from keepbest.jobs.executor import Executor
from keepbest.jobs.resume_checks import has_nothing_to_do
from keepbest.jobs.spec import TrainJob
from keepbest.jobs.train import train
from keepbest.store.ownership import Claim, wait_until_free
from keepbest.store.ranking import ranked
from keepbest.store.records import Rung, RunState, Start, Trial
from keepbest.store.run_journal import RunJournal
from keepbest.store.runs import read_run
from keepbest.store.sparing import Sparing


def train_trial(job: TrainJob, lane: Executor) -> KeepbestError | None:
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
