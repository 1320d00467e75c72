"""From a training job to a claimed run. All of this happens before any worker starts."""

import contextlib
import logging
import math
import secrets
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from keepbest.config.params import settle_params
from keepbest.config.schema import Config
from keepbest.errors import InputError, KeepbestError, RecipeError, StoppedError, SupersededError, WorkerLostError
from keepbest.jobs.executor import Executor, RayData
from keepbest.jobs.resume_checks import (
    accepted_changes,
    changes_since,
    check_training_data,
    has_nothing_to_do,
    is_repeat,
    refuse_changed_files,
)
from keepbest.planning.spec import TrainJob
from keepbest.recipe.base import Recipe
from keepbest.recipe.importing import UsersCode
from keepbest.recipe.inspection import check_function, load_recipe, overrides, take_snapshot, uses_ray_data
from keepbest.recipe.packages import imported_by, reaches_keepbest
from keepbest.recipe.relocation import relocated
from keepbest.recipe.source import tell_of_withheld
from keepbest.store import liveness, resolution
from keepbest.store.data_files import changed_files
from keepbest.store.finding import survey
from keepbest.store.leaderboards import newest_dated
from keepbest.store.location import open_storage
from keepbest.store.names import split_of
from keepbest.store.ownership import Claim, wait_until_free
from keepbest.store.pins import pinned
from keepbest.store.records import Change, Difference, Fork, Link, Start
from keepbest.store.references import parse_reference
from keepbest.store.runs import StoredCheckpoint, StoredRun, read_run
from keepbest.store.unresolved import why_not_just_early
from keepbest.system.provenance import package_versions, warn_of_other_versions
from keepbest.system.secrets import alike, hide, reveal
from keepbest.training.assignment import Assignment
from keepbest.training.resume import change_after

log = logging.getLogger(__name__)

#: Trials that run side by side are threads of one driver, which has one set of modules.
_importing = threading.RLock()


class Claimed(NamedTuple):
    claim: Claim
    assignment: Assignment
    code: UsersCode
    rows: RayData | None


class _Lineage(NamedTuple):
    """What a job continues, as the store has it at one moment."""

    previous: StoredRun | None  # The run that has the job's name.
    last: StoredCheckpoint | None  # The run's own last checkpoint, or the checkpoint that a new fork continues.
    parent: StoredCheckpoint | None  # What `init_from` or `fork_from` names, until the run has saved anything.
    history: dict[str, Any]  # Fields of the run's state: where the run comes from, and what has changed.


def check_run(job: TrainJob, code: UsersCode) -> bool:
    """The refusals of `claimed` that need no wait, for a command to give before it starts any server.

    Two that the workers would give are added. Returns whether there is anything to train.
    """
    recipe, config = checked_recipe(job, code)
    if recipe and (metric := config.checkpoint.metric) and not split_of(metric, config.validated):
        prefixes = " or ".join(f"{split}_" for split in config.validated)
        raise InputError(
            f'checkpoint.metric is "{metric}", which validation never reports. Its scores are named {prefixes} and '
            f'a key of eval_step, as in "{config.validated[0]}_{metric.removeprefix("train_").removeprefix("test_")}".'
        )
    previous = read_run(job.folder)
    if previous is None or liveness.is_here(previous.state.owner):
        previous = wait_until_free(job.folder)
    if _checked_lineage(job.but(config=config), recipe, previous) is None:
        return False
    if recipe and previous and not job.ray_address:  # A cluster's nodes may see other files than this machine does.
        check_training_data(previous, recipe, job.but(config=config), whatever_it_takes=False)
    return True


@contextlib.contextmanager
def claimed(job: TrainJob, executor: Executor) -> Iterator[Claimed | None]:
    """Check the job against the store as it is now, and claim its run. Gives None if nothing is left to train.

    A failure within the block is recorded in the run. After any other ending, the caller finishes the claim.
    """
    with _importing, (code := executor.code(job.bundle)).entered():
        recipe, config = checked_recipe(job, code)
        job = job.but(config=config)
        if (lineage := _checked_lineage(job, recipe, wait_until_free(job.folder))) is None:
            yield None
            return
        if lineage.last and not lineage.parent:  # A resumed fork need not name its parent again.
            config = config.model_copy(update={"fork_from": lineage.last.start.config.get("fork_from")})
            job = job.but(config=config)
        earlier, snapshot, failure = _earlier_start(job, lineage), None, None
        as_of = earlier.as_of if earlier else config.date or (lineage.last.start.as_of if lineage.last else None)
        job = job.but(config=(config := config.model_copy(update={"as_of": as_of})))
        if earlier:
            snapshot = relocated(earlier.snapshot, earlier, job.project)
            if lineage.last and not lineage.parent:
                refuse_changed_files(lineage.last.run, snapshot, config)
        elif recipe:
            try:
                snapshot = take_snapshot(recipe, config.params, as_of)
            except RecipeError as error:  # The run is claimed all the same, so that it records the failure.
                failure = error
        start = _start(job, code, lineage, snapshot)
    executor.check(config, job.validating)
    splits = ["train", *config.validated]
    rows = RayData(config.params, splits, config.batch_size, True) if uses_ray_data(recipe) else None
    claim = None
    try:
        with executor.stops.held():
            claim = _claim(job, lineage, start)
        if failure is not None:
            raise failure
        # A pin is an entry in the parent's journal, and a rehearsal leaves the real store as it was.
        with pinned(lineage.parent) if lineage.parent and not job.rehearse_in else contextlib.nullcontext():
            assignment = Assignment(job.folder, claim.token, config, start, job.pause_at, job.validating is not None)
            yield Claimed(claim, assignment, code, rows)
    except BaseException as error:
        if claim is not None:
            with executor.stops.ignored():
                record_failure(claim, error)
        raise


def checked_recipe(job: TrainJob, code: UsersCode) -> tuple[type[Recipe] | None, Config]:
    """The recipe, or None for a function; and the config with its parameters settled."""
    if job.config.function:
        check_function(code, has_params=bool(job.config.params))
        if not reaches_keepbest(code):
            raise InputError(
                f"{job.bundle.code} cannot open a run, since none of its code imports keepbest, so nothing that it "
                "trains would be saved. Train inside `with keepbest.open_run() as run:`, with a callback or run.save. "
                "If a library does that for it, import keepbest in its file."
            )
        recipe, params = None, hide(job.config.params, "params")
        reveal(params, "params")  # A variable that is not set is refused before any worker starts.
    else:
        recipe = load_recipe(code, ["dataset", "train_step", *(["eval_step"] if job.config.validates else [])])
        if job.config.validation and job.config.validation.detached and overrides(recipe, "after_validation"):
            raise InputError(
                f"{recipe.__name__}.after_validation acts on the scores, and a detached validation has none until "
                "later. Remove the method, or set validation.detached=false. early_stopping works with either."
            )
        params = settle_params(recipe.Params, job.config.params, job.origins)
    return recipe, job.config.model_copy(update={"params": params})


def _checked_lineage(job: TrainJob, recipe: type[Recipe] | None, previous: StoredRun | None) -> _Lineage | None:
    """The job's parameters are settled. Returns None if the run has already done what is asked."""
    config = job.config
    if not (previous and previous.last_saved):
        parent = _find_parent(config)
        forked = parent if config.fork_from else None
        return _Lineage(previous, forked, parent, _fork_history(forked, changes_since(forked, job) if forked else {}))
    last = previous.last_saved
    what = accepted_changes(last, job)
    if not has_nothing_to_do(previous, config):
        return _Lineage(previous, last, None, _resume_history(last, what))
    if recipe is not None:
        check_training_data(previous, recipe, job, whatever_it_takes=True)
    log.info("%s has already finished. Raise epochs or steps to extend it.", previous)
    return None


def _earlier_start(job: TrainJob, lineage: _Lineage) -> Start | None:
    """The one whose snapshot and date hold. A run keeps those that it began with, even if it died before a save."""
    config, previous, last = job.config, lineage.previous, lineage.last
    if last and not config.accepts("data") and not (lineage.parent and config.date not in (None, last.start.as_of)):
        return last.start
    began = previous if previous and previous.state.attempts and not last else None
    if began and began.start.code == job.bundle.code and alike(began.state.params, config.params):
        holds = (job.is_now or config.date == began.start.as_of) and not changed_files(began.start.snapshot)
        return began.start if holds else None
    return None


def repeated_run(job: TrainJob, executor: Executor) -> str | None:
    """The URI of the last finished run, if the job has its code, snapshot and config."""
    with _importing, (code := executor.code(job.bundle)).entered():
        recipe, config = checked_recipe(job, code)
        assert recipe is not None
        if (snapshot := take_snapshot(recipe, config.params, config.date)) is None:
            raise InputError(
                f"skip_unchanged needs {recipe.__name__}.snapshot(), or new data would go unseen. Give it one that "
                'returns keepbest.files("data/*"), or remove skip_unchanged.'
            )
    finished = [run for run in survey(job.folder.parent).runs if run.state.status == "finished" and run.latest]
    # By date, so that a backfill or a trial by hand is not taken for the last night.
    last = newest_dated(finished) or next(reversed(finished), None)
    return (
        last.folder.uri if last and last.latest and is_repeat(last.latest, job.but(config=config), snapshot) else None
    )


def _start(job: TrainJob, code: UsersCode, lineage: _Lineage, snapshot: Any) -> Start:
    previous, last, parent, _ = lineage
    if previous and previous.last_saved:
        link = previous.start.parent
    else:
        link = Link(uri=parent.uri, id=parent.saved.id) if parent else None
    if last:
        warn_of_other_versions(last.start.packages, str(last))
    seeds = (job.config.seed, last and last.start.seed, previous and previous.start.seed, secrets.randbelow(2**31))
    return Start(
        time=time.time(),
        config=job.config.as_given(),
        seed=next(seed for seed in seeds if isinstance(seed, int)),
        code=job.bundle.code,
        project=job.project,
        snapshot=snapshot,
        parent=link,
        git=job.git,
        imports=(imports := tuple(sorted(imported_by(code)))),
        packages=package_versions(imports),
        user=job.user,
        flow_run=job.flow_run,
    )


def _claim(job: TrainJob, lineage: _Lineage, start: Start) -> Claim:
    tell_of_withheld(job.bundle.withheld)
    return Claim(
        job.folder,
        lineage.previous,
        start,
        files=job.bundle.stored_files,
        params=job.config.params,
        metric=job.config.checkpoint.metric,
        mode=job.config.checkpoint.mode,
        **lineage.history | ({"trial": job.trial} if job.trial else {}),
    )


def record_failure(claim: Claim, error: BaseException) -> None:
    """The loss of the run to a new owner is raised instead, since the new owner may have caused the error."""
    stopped = isinstance(error, StoppedError | KeyboardInterrupt)
    try:
        message = str(error) or ("Stopped." if stopped else repr(error))
        claim.give_up(
            "stopped" if stopped else "failed", message, is_news=isinstance(error, RecipeError | WorkerLostError)
        )
    except SupersededError as second:
        if isinstance(error, KeepbestError) and not (stopped or isinstance(error, SupersededError)):
            raise second from error
    except KeepbestError as second:
        if str(second) != str(error):
            log.warning("The failure could not be recorded in the store. %s", second)


def _resume_history(last: StoredCheckpoint, what: dict[str, Difference]) -> dict[str, Any]:
    """A change under which nothing was saved has not happened."""
    state, unsaved = last.run.state, last.later_changes
    changes = [change for change in state.changes if change not in unsaved]
    if what:
        changes.append(change_after(last, state.attempt + 1, what))
    return {"changes": tuple(changes), "training_data": last.training_data}


def _fork_history(parent: StoredCheckpoint | None, what: dict[str, Difference]) -> dict[str, Any]:
    if parent is None:
        return {"fork": None, "changes": ()}
    fork = Fork(uri=parent.uri, id=parent.saved.id, run=str(parent.run), step=parent.saved.step)
    return {"fork": fork, "changes": (Change(step=fork.step, attempt=0, time=time.time(), what=what),) if what else ()}


def _find_fork(config: Config) -> StoredCheckpoint:
    try:
        choice = resolution.resolve(str(config.fork_from), config.storage)
    except InputError as error:
        raise InputError(f"fork_from: {error}") from None
    for note in choice.notes:
        log.warning("fork_from: %s", note)
    found = choice.checkpoint
    if found.manifest.shuffle is None:
        raise InputError(
            f"fork_from: {found} was not saved by a recipe's loop, so it has no place to go on from. Use init_from."
        )
    if (config.steps or math.inf) < found.saved.step or (config.epochs or math.inf) < (found.saved.epoch or 0):
        raise InputError(
            f"fork_from: {found} is in epoch {found.saved.epoch}, past the end of this run. A fork keeps its parent's "
            f"step, so raise {'steps' if config.steps else 'epochs'}."
        )
    return found


def _find_parent(config: Config) -> StoredCheckpoint | None:
    """A fork's `init_from` is how its parent began."""
    if config.fork_from:
        return _find_fork(config)
    if config.init_from is None:
        return None
    try:
        choice = resolution.resolve(config.init_from.ref, config.storage)
    except InputError as error:
        if not config.init_from.optional:
            raise InputError(f"init_from: {error}") from None
        reference = parse_reference(config.init_from.ref)
        if doubt := why_not_just_early(reference, open_storage(config.storage), config.experiment):
            raise InputError(
                f"init_from: {error} It is optional only while nothing has been saved there yet. {doubt} "
                "Correct it, or start from scratch with init_from=null."
            ) from None
        log.info("Starting from scratch, since the optional init_from names nothing yet. %s", error)
        return None
    for note in choice.notes:
        log.warning("init_from: %s", note)
    for name in config.init_from.items or ():
        choice.checkpoint.item(name)
    return choice.checkpoint
