"""One attempt, on one worker: set up, check, restore, fit."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from keepbest.checkpoint.encoding import decode
from keepbest.checkpoint.items import capture
from keepbest.checkpoint.loading import read_own_item, restore
from keepbest.checkpoint.saving import refuse_empty
from keepbest.checkpoint.writer import CheckpointWriter
from keepbest.data.feed import refuse_changed_data
from keepbest.data.fetching import opens_validation_first
from keepbest.data.shuffling import SHUFFLE_VERSION
from keepbest.distributed.peers import Peers
from keepbest.errors import InputError, did_you_mean, listing
from keepbest.evaluation.scoring import metric_names
from keepbest.recipes import randomness
from keepbest.recipes.context import WorkerContext
from keepbest.recipes.first_state import FirstState
from keepbest.recipes.importing import UsersCode
from keepbest.recipes.inspection import find_items, items_so_far, weights_of
from keepbest.recipes.loose import LOOSE_ITEM
from keepbest.store import resolution
from keepbest.store.ownership import check_reachable
from keepbest.store.records import DataSample, RunState
from keepbest.store.runs import StoredCheckpoint, StoredRun, read_run
from keepbest.training.assignment import Assignment, Ending
from keepbest.training.carried import Carried
from keepbest.training.loop import LOOP_ITEM, TrainingRun
from keepbest.training.settings import keep_new_settings

log = logging.getLogger(__name__)


def train_attempt(
    job: Assignment, code: UsersCode, context: WorkerContext, make_run: Callable[..., TrainingRun] = TrainingRun
) -> Ending:
    peers, settings = context.peers, job.config.checkpoint
    peers.each(lambda: check_reachable(job.folder, job.token, peers.rank))
    found = peers.on_first(lambda: StoredRun(job.folder, _state(job)))
    link = job.start.parent if not found.checkpoints else None
    parent = peers.on_first(lambda: resolution.follow(link)) if link else None
    first = _first_state(job, found, parent, peers.rank)
    run = make_run(job, code, context, first)
    randomness.seed_all(run.seed, context.device)
    for set_up in (run.recipe.setup, run.recipe.setup_training):
        set_up(run)
        first.ready(items_so_far(run.recipe))
    items = find_items(run.recipe)
    # Before anything is written, so that a run refused here leaves nothing behind.
    _check_items(items)
    if not opens_validation_first(items):
        _ = run.feed
    if job.config.validates:
        _check_metric(run, settings.metric)
    _compare_data(run, peers)
    data = peers.on_first(lambda: _checked_data(run, job))
    run.carried = Carried(run.recipe, first, context.device)
    if parent:
        _load_parent(parent, job, items, peers)

    facts: dict[str, Any] = {"total_steps": run.total_steps, "training_data": data, "workers": peers.size}
    writer = peers.each(lambda: CheckpointWriter(job.folder, job.token, settings, is_first=not peers.rank, **facts))
    try:
        writer.resume(lambda checkpoint: _restore_all(checkpoint, run, items, peers), peers)
        writer.note_weights(items, peers)
        ending = run.fit(writer)
    except BaseException:
        writer.close(failed=True)
        raise
    writer.close(failed=False)
    return ending


def _state(job: Assignment) -> RunState:
    run = read_run(job.folder)
    assert run is not None
    return run.state


def _check_items(items: Mapping[str, Any]) -> None:
    if not weights_of(items):
        refuse_empty(capture(items))


def _check_metric(run: TrainingRun, metric: str | None) -> None:
    split = run.validation_split
    with run.traces.none_left():
        names = metric_names(split)
    if metric and metric not in names:
        raise InputError(
            f'checkpoint.metric is "{metric}", which validation never reports.{did_you_mean(metric, names)} '
            f"The recipe's metrics: {listing(names)}."
        )


def _first_state(job: Assignment, run: StoredRun, parent: StoredCheckpoint | None, rank: int) -> FirstState:
    if parent and job.config.init_from:
        return FirstState.of_parent(parent, job.config.init_from.items or (), rank)
    return FirstState.of_run(
        [*(StoredCheckpoint(run, d.checkpoint) for d in run.state.damaged), *run.checkpoints], rank
    )


def _compare_data(run: TrainingRun, peers: Peers) -> None:
    if peers.size > 1:
        first, *others = peers.gather(run.feed.glance())
        if peers.rank == 0 and any(other != first for other in others):
            log.warning(
                'dataset("train") differs between the workers. Each should return the whole data set, which keepbest '
                "divides. Look for an order that comes from a set or from listing a folder, and sort it."
            )


def _checked_data(run: TrainingRun, job: Assignment) -> DataSample:
    state = _state(job)
    before = state.training_data if state.checkpoints else None
    now = run.feed.sample(before)
    refuse_changed_data(str(StoredRun(job.folder, state)), before, now)
    return now


def _load_parent(parent: StoredCheckpoint, job: Assignment, items: Mapping[str, Any], peers: Peers) -> None:
    assert job.config.init_from is not None
    names = job.config.init_from.items or tuple(weights_of(items))
    if unknown := [name for name in names if name not in items]:
        raise InputError(f"init_from.items names {listing(unknown)}, and the recipe's items are {listing(items)}.")
    first = peers.on_first(lambda: _loop_record(parent).get("settings"))
    keep_new_settings(items, names, first, lambda: restore(parent, {name: items[name] for name in names}, peers))
    if peers.rank == 0:
        log.info("Starting from %s of %s.", listing(names), parent)


def _loop_record(checkpoint: StoredCheckpoint) -> dict[str, Any]:
    """Its plain values, without reading any tensor."""
    state = checkpoint.index(LOOP_ITEM).parts[0].state if LOOP_ITEM in checkpoint.manifest.items else {}
    return {key: decode(state[key], {}) for key in ("settings", "kinds") if key in state}


def _restore_all(checkpoint: StoredCheckpoint, run: TrainingRun, items: Mapping[str, Any], peers: Peers) -> None:
    manifest = peers.each(lambda: checkpoint.manifest)
    if manifest.shuffle != SHUFFLE_VERSION:
        raise InputError(f"{checkpoint} was not saved by a recipe's loop, so it cannot be resumed. Use init_from.")
    run.carried.refuse_other_kinds(peers.on_first(lambda: _loop_record(checkpoint)))
    restore(checkpoint, {**items, LOOP_ITEM: run.loop_state}, peers)
    loose = peers.each(lambda: read_own_item(checkpoint, LOOSE_ITEM, peers.rank))
    run.carried.restored(vars(run.loop_state), loose, manifest.step, run.total_steps)
    same = manifest.workers == peers.size
    if not same:  # The saved states belong to other ranks; new workers must not share one stream.
        randomness.seed_all(randomness.derive_seed(run.seed, peers.rank, manifest.step), run.device)
        run.loop_state.random = randomness.get_states(run.device)
    if peers.rank == 0:
        log.info("Resuming %s from step %d.", checkpoint.run, manifest.step)
        if not same:
            log.warning(
                "It was saved with %d workers and continues with %d: the same examples in the same global batches, "
                "but no longer bit-identical to an unbroken run.",
                manifest.workers,
                peers.size,
            )
