"""One attempt, on one worker: set up, check, restore, fit."""

import contextlib
import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

from keepbest.checkpoint.encoding import decode
from keepbest.checkpoint.items import capture
from keepbest.checkpoint.loading import read_own_item, restore
from keepbest.checkpoint.saving import refuse_empty
from keepbest.checkpoint.writer import CheckpointWriter
from keepbest.config.schema import Config
from keepbest.data.fetching import opens_validation_first
from keepbest.data.shuffling import SHUFFLE_VERSION
from keepbest.distributed.peers import Peers
from keepbest.errors import DamagedCheckpointError, InputError, did_you_mean, listing
from keepbest.evaluation.scoring import metric_names
from keepbest.recipes import randomness
from keepbest.recipes.context import WorkerContext
from keepbest.recipes.first_state import FirstState
from keepbest.recipes.importing import UsersCode
from keepbest.recipes.inspection import find_items, items_so_far, weights_of
from keepbest.recipes.loose import LOOSE_ITEM
from keepbest.store import resolution
from keepbest.store.differences import in_brief
from keepbest.store.ownership import check_reachable
from keepbest.store.records import RunState
from keepbest.store.runs import StoredCheckpoint, StoredRun, read_run
from keepbest.training.assignment import Assignment, Ending
from keepbest.training.carried import Carried
from keepbest.training.going_on import changed_since, data_change, with_data_change
from keepbest.training.loop import LOOP_ITEM, TrainingRun
from keepbest.training.settings import keep_new_settings

log = logging.getLogger(__name__)


def train_attempt(
    job: Assignment, code: UsersCode, context: WorkerContext, make_run: Callable[..., TrainingRun] = TrainingRun
) -> Ending:
    peers, settings = context.peers, job.config.checkpoint
    peers.each(lambda: check_reachable(job.folder, job.token, peers.rank))
    found = peers.on_first(lambda: StoredRun(job.folder, _state(job)))
    link = job.start.parent if not found.state.kept else None
    parent = peers.on_first(lambda: resolution.follow(link)) if link else None
    is_fork = bool(job.config.fork_from and parent)
    last = parent if is_fork else found.last_saved
    first = (
        FirstState.of_run([parent], peers.rank) if parent and is_fork else _first_state(job, found, parent, peers.rank)
    )
    run = make_run(job, code, context, first)
    randomness.seed_all(run.seed, context.device)
    for set_up in (run.recipe.setup, run.recipe.setup_training):
        set_up(run)
        first.ready(items_so_far(run.recipe))
    # Before anything is written, so that a run refused here leaves nothing behind.
    _check_items(find_items(run.recipe))
    if not opens_validation_first(find_items(run.recipe)):
        _ = run.feed
    if job.config.validates:
        _check_metric(run, settings.metric)
    _compare_data(run, peers)
    facts = _checked_data(run, last, found.state, None if is_fork else job.config, peers)
    if job.start.fetches_quickly:
        run.feed.fetch_quickly()
    items = find_items(run.recipe)  # By now without the streams that `dataset` returns.
    run.carried = Carried(run.recipe, first, context.device)
    if parent and not is_fork:
        _load_parent(parent, job, items, peers)

    facts |= {"total_steps": run.known_total, "workers": peers.size}
    writer = peers.each(lambda: CheckpointWriter(job.folder, job.token, settings, is_first=not peers.rank, **facts))
    restore_all = functools.partial(_restore_all, run=run, state=found.state.but(changes=facts["changes"]), peers=peers)
    try:
        if parent and is_fork:
            restore_all(parent)
            peers.each(lambda: writer.go_on_from(parent.saved.step))
        else:
            writer.resume(restore_all, peers)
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


def _checked_data(
    run: TrainingRun, last: StoredCheckpoint | None, state: RunState, config: Config | None, peers: Peers
) -> dict[str, Any]:
    """Fields of the run's state. A fork gives no config, since it may have any data."""
    before, place = last.training_data if last else None, dict[str, Any]()
    with contextlib.suppress(DamagedCheckpointError):  # Restoring it will say so.
        place = peers.on_first(lambda: _loop_record(last).get("place", {})) if last else {}
    run.feed.may_differ = config is None or config.accepts("data")
    now = run.feed.sample(before, place)
    what = data_change(str(last and last.run), before, now, config)
    return {"training_data": now, "changes": with_data_change(state, last, what) if last else state.changes}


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
    return {key: decode(state[key], {}) for key in ("settings", "kinds", "place") if key in state}


def _restore_all(checkpoint: StoredCheckpoint, *, run: TrainingRun, state: RunState, peers: Peers) -> None:
    manifest, items = peers.each(lambda: checkpoint.manifest), find_items(run.recipe)
    if manifest.shuffle != SHUFFLE_VERSION:
        raise InputError(f"{checkpoint} was not saved by a recipe's loop, so it cannot be resumed. Use init_from.")
    changed = changed_since(checkpoint, state)
    run.carried.refuse_other_kinds(peers.on_first(lambda: _loop_record(checkpoint)))
    run.carried.expect(changed)
    restore(checkpoint, {**items, LOOP_ITEM: run.loop_state}, peers, grown=True)
    loose = peers.each(lambda: read_own_item(checkpoint, LOOSE_ITEM, peers.rank))
    run.carried.restored(vars(run.loop_state), loose, manifest.step, run.known_total)
    run.go_on_from(manifest, unchanged=not changed)
    if (checkpoint.run.state.metric, checkpoint.run.state.mode) != (state.metric, state.mode):
        run.loop_state.best, run.loop_state.stale = None, 0
    elif changed:  # Patience was spent on other settings.
        run.loop_state.stale = 0
    same = manifest.workers == peers.size
    if not same or "seed" in changed:  # The saved states belong to other ranks; new workers must not share one stream.
        randomness.seed_all(randomness.derive_seed(run.seed, peers.rank, manifest.step), run.device)
        run.loop_state.random = randomness.get_states(run.device)
    if peers.rank == 0:
        how = "Resuming" if checkpoint.run.state.id == state.id else "Forking"
        log.info(
            "%s %s from step %d%s.",
            how,
            checkpoint.run,
            manifest.step,
            f", with changes: {in_brief(changed)}" if changed else "",
        )
        if not same:
            log.warning(
                "It was saved with %d workers and continues with %d: the same examples in the same global batches, "
                "but no longer bit-identical to an unbroken run.",
                manifest.workers,
                peers.size,
            )
