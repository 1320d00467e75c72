"""From a training job to a claimed run. All of this happens before any worker starts."""

import logging
import math
import secrets
import time
from dataclasses import dataclass
from typing import Any

from keepbest.config.params import settle_params
from keepbest.config.schema import Config
from keepbest.errors import InputError, RecipeError
from keepbest.jobs.executor import RayData
from keepbest.jobs.resume_checks import accepted_changes, changes_since, check_training_data, has_nothing_to_do
from keepbest.jobs.spec import TrainJob
from keepbest.recipes.importing import UsersCode
from keepbest.recipes.inspection import check_function, load_recipe, take_snapshot, uses_ray_data
from keepbest.recipes.packages import imported_by
from keepbest.recipes.recipe import Recipe
from keepbest.recipes.source import tell_of_withheld
from keepbest.store import liveness, resolution
from keepbest.store.absence import why_not_just_early
from keepbest.store.location import open_storage
from keepbest.store.ownership import Claim, wait_until_free
from keepbest.store.records import Change, Difference, Fork, Link, Start
from keepbest.store.references import parse_reference
from keepbest.store.runs import StoredCheckpoint, StoredRun, read_run
from keepbest.system.provenance import package_versions, warn_of_other_versions
from keepbest.system.secrets import alike, hide, reveal
from keepbest.training.assignment import Assignment
from keepbest.training.going_on import change_after

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    """A job that may go ahead. Nothing has been written yet."""

    job: TrainJob
    recipe: type[Recipe] | None  # None for a function.
    config: Config  # With its parameters settled.
    start: Start
    previous: StoredRun | None
    parent: StoredCheckpoint | None  # Which it has yet to read.
    history: dict[str, Any]  # Fields of the run's state: where it comes from, and what has changed.
    failure: RecipeError | None = None  # Of taking the snapshot. The run is claimed all the same, to record it.

    @property
    def rows(self) -> RayData | None:
        config = self.config
        splits = ["train", "val"] if config.validates else ["train"]
        return RayData(config.params, splits, config.batch_size, True) if uses_ray_data(self.recipe) else None

    def claim(self) -> tuple[Claim, Assignment]:
        tell_of_withheld(self.job.bundle.withheld)
        claim = Claim(
            self.job.folder,
            self.previous,
            self.start,
            files=self.job.bundle.stored_files,
            params=self.config.params,
            metric=self.config.checkpoint.metric,
            mode=self.config.checkpoint.mode,
            **self.history | ({"trial": self.job.trial} if self.job.trial else {}),
        )
        return claim, Assignment(self.job.folder, claim.token, self.config, self.start, self.job.pause_at)


def checked_recipe(job: TrainJob, code: UsersCode) -> tuple[type[Recipe] | None, Config]:
    """The recipe, or None for a function; and the config with its parameters settled."""
    if job.config.function:
        check_function(code)
        recipe, params = None, hide(job.config.params, "params")
        reveal(params, "params")  # A variable that is not set is refused before any worker starts.
    else:
        recipe = load_recipe(code, ["dataset", "train_step", *(["eval_step"] if job.config.validates else [])])
        params = settle_params(recipe.Params, job.config.params, job.origins)
    return recipe, job.config.model_copy(update={"params": params})


def check_run(job: TrainJob, code: UsersCode) -> bool:
    """The refusals that need no worker and no wait. Returns whether there is anything to train."""
    recipe, config = checked_recipe(job, code)
    if recipe and (metric := config.checkpoint.metric) and not metric.startswith("val_"):
        raise InputError(
            f'checkpoint.metric is "{metric}", which validation never reports. Its scores are named val_ and a key '
            f'of eval_step, as in "val_{metric.removeprefix("train_").removeprefix("test_")}".'
        )
    previous = read_run(job.folder)
    if previous is None or liveness.is_here(previous.state.owner):
        previous = wait_until_free(job.folder)
    if not (previous and previous.last_saved):
        _find_parent(config)
        return True
    accepted_changes(previous.last_saved, config, job.bundle)
    is_done = has_nothing_to_do(previous, config)
    if recipe and (is_done or not job.ray_address):  # A cluster's nodes may see other files than this machine does.
        check_training_data(previous, recipe, config, whatever_it_takes=is_done)
    return not is_done


def prepare_run(job: TrainJob, code: UsersCode) -> Prepared | None:
    """None if the run has already done what is asked."""
    recipe, config = checked_recipe(job, code)
    previous = wait_until_free(job.folder)
    last, parent = previous and previous.last_saved, None
    if previous and last:
        what = accepted_changes(last, config, job.bundle)
        if has_nothing_to_do(previous, config):
            if recipe is not None:
                check_training_data(previous, recipe, config, whatever_it_takes=True)
            log.info("%s has already finished. Raise epochs or steps to extend it.", previous)
            return None
        config = config.model_copy(update={"fork_from": last.start.config.get("fork_from")})
        link, history = previous.start.parent, _going_on(last, what)
    else:
        parent = _find_parent(config)
        link = Link(uri=parent.uri, id=parent.saved.id) if parent else None
        last = parent if config.fork_from else None
        history = _forking(last, changes_since(last, config, job.bundle) if last else {})
    began = previous if previous and previous.state.attempts and not last else None
    snapshot = failure = None
    if last and not config.accepts("data"):
        snapshot = last.start.snapshot
    elif began and began.start.code == job.bundle.code and alike(began.state.params, config.params):
        snapshot = began.start.snapshot
    elif recipe is not None:
        try:
            snapshot = take_snapshot(recipe, config.params)
        except RecipeError as error:
            failure = error
    resumed = last.start if previous and previous.last_saved and last else None  # Its ways decide its bits.
    seeds = (config.seed, last and last.start.seed, previous and previous.start.seed, secrets.randbelow(2**31))
    start = Start(
        time=time.time(),
        config=config.as_given(),
        seed=next(seed for seed in seeds if isinstance(seed, int)),
        code=job.bundle.code,
        snapshot=snapshot,
        parent=link,
        git=job.git,
        packages=package_versions(imported_by(code)),
        user=job.user,
        flow_run=job.flow_run,
        heeds_quota=resumed.heeds_quota if resumed else True,
        fetches_quickly=resumed.fetches_quickly if resumed else True,
    )
    if last:
        warn_of_other_versions(last.start.packages, str(last))
    return Prepared(job, recipe, config, start, previous, parent, history, failure)


def _going_on(last: StoredCheckpoint, what: dict[str, Difference]) -> dict[str, Any]:
    """A change under which nothing was saved has not happened."""
    state, unsaved = last.run.state, last.later_changes
    changes = [change for change in state.changes if change not in unsaved]
    if what:
        changes.append(change_after(last, state.attempt + 1, what))
    return {"changes": tuple(changes), "training_data": last.training_data}


def _forking(parent: StoredCheckpoint | None, what: dict[str, Difference]) -> dict[str, Any]:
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
