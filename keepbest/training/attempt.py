"""One attempt, on one worker: set up, check, restore, fit."""

import contextlib
import logging
from collections.abc import Mapping
from typing import Any

from keepbest.errors import DamagedCheckpointError, InputError, KeepbestError, did_you_mean, listing
from keepbest.evaluation.scoring import metric_names
from keepbest.recipes import randomness
from keepbest.recipes.inspection import find_items, weights_of
from keepbest.recipes.recipe import Place, Recipe
from keepbest.store import resolution
from keepbest.store.manifest import Manifest
from keepbest.store.ownership import check_reachable
from keepbest.store.ranking import Retention
from keepbest.store.records import DataSample, RunState, Saved
from keepbest.store.runs import StoredCheckpoint, StoredRun, read_run
from keepbest.store.writer import AttemptWriter
from keepbest.tensors.items import capture
from keepbest.tensors.loading import restore
from keepbest.tensors.peers import Peers
from keepbest.tensors.saving import Saver, refuse_empty
from keepbest.training.assignment import Assignment, Ending, Surroundings
from keepbest.training.feed import SHUFFLE_VERSION, refuse_changed_data
from keepbest.training.logbook import Logbook
from keepbest.training.loop import LOOP_ITEM, TrainingRun
from keepbest.training.pacing import Pacer, Watcher

log = logging.getLogger(__name__)


def train_attempt(recipe_type: type[Recipe], job: Assignment, place: Place, surroundings: Surroundings) -> Ending:
    peers, settings = place.peers, job.config.checkpoint
    peers.each(lambda: check_reachable(job.folder, job.token, peers.rank))
    run = TrainingRun(recipe_type, job, place, surroundings)
    randomness.seed_all(run.seed, place.device)
    run.recipe.setup(run)
    run.recipe.setup_training(run)
    items = find_items(run.recipe)
    # Before anything is written, so that a run refused here leaves nothing behind.
    _check_items(items)
    if job.config.validates:
        _check_metric(run, settings.metric)
    data = peers.on_first(lambda: _checked_data(run, job))
    if job.start.parent and not peers.on_first(lambda: _state(job).checkpoints):
        _load_parent(job, items, peers)

    first = _FirstRank(job, peers, run.total_steps, data)
    resumed = _resume(first, run, items, peers)
    step = resumed.saved.step if resumed else 0
    peers.on_first(lambda: first.writer.resume_from(step))
    saver = Saver(job.folder, first.state.attempt, first.commit, peers, background=settings.background)
    saver.start_from(items, resumed)
    watcher = Watcher(job.folder, job.token, first.logbook)
    if peers.rank == 0:
        watcher.start()
    try:
        pacer = Pacer(peers, watcher.stop_requested, settings.every_minutes and settings.every_minutes * 60)
        return run.fit(step, saver, pacer, first.logbook if peers.rank == 0 else None)
    finally:
        watcher.close()
        # After an error, the save in flight and the curves up to it are still worth having.
        for finish in (saver.wait, first.logbook.write):
            with contextlib.suppress(KeepbestError, RuntimeError):
                finish()


class _FirstRank:
    """Rank 0 alone writes the journal and the curves. The other ranks learn the state from it."""

    writer: AttemptWriter

    def __init__(self, job: Assignment, peers: Peers, total_steps: int, data: DataSample) -> None:
        def begin() -> RunState:
            retention = Retention(job.config.checkpoint.keep_best, job.config.checkpoint.keep_last)
            self.writer = AttemptWriter(
                job.folder, job.token, retention, peers.size, total_steps=total_steps, training_data=data
            )
            return self.writer.state

        self.state = peers.on_first(begin)
        self.run = StoredRun(job.folder, self.state)
        self.logbook = Logbook(job.folder, self.state.attempt)

    def commit(self, manifest: Manifest, path: str) -> Saved:
        self.logbook.write()  # First, so that the curves are complete up to any step that can be resumed from.
        return self.writer.commit(manifest, path)


def _state(job: Assignment) -> RunState:
    run = read_run(job.folder)
    assert run is not None
    return run.state


def _check_items(items: Mapping[str, Any]) -> None:
    if not weights_of(items):
        refuse_empty(capture(items))


def _check_metric(run: TrainingRun, metric: str | None) -> None:
    names = metric_names(run.validation_split)
    if metric and metric not in names:
        raise InputError(
            f'checkpoint.metric is "{metric}", which validation never reports.{did_you_mean(metric, names)} '
            f"The recipe's metrics: {listing(names)}."
        )


def _checked_data(run: TrainingRun, job: Assignment) -> DataSample:
    state = _state(job)
    before = state.training_data if state.checkpoints else None
    now = run.feed.sample(before)
    refuse_changed_data(str(StoredRun(job.folder, state)), before, now)
    return now


def _load_parent(job: Assignment, items: Mapping[str, Any], peers: Peers) -> None:
    assert job.start.parent is not None and job.config.init_from is not None
    link, weights = job.start.parent, weights_of(items)
    names = job.config.init_from.items or tuple(weights)
    if unknown := [name for name in names if name not in items]:
        raise InputError(f"init_from.items names {listing(unknown)}, and the recipe's items are {listing(items)}.")
    parent = peers.on_first(lambda: resolution.follow(link))
    restore(parent, {name: items[name] for name in names}, peers)
    if peers.rank == 0:
        log.info("Starting from %s of %s.", listing(names), parent)


def _resume(first: _FirstRank, run: TrainingRun, items: Mapping[str, Any], peers: Peers) -> StoredCheckpoint | None:
    """Restore the newest checkpoint that is whole."""
    reasons = [damaged.reason for damaged in first.state.damaged]
    for checkpoint in reversed(first.run.checkpoints):
        try:
            _restore_all(checkpoint, run, items, peers)
        except DamagedCheckpointError as error:
            reasons.append(str(error))
            peers.on_first(lambda saved=checkpoint.saved: first.writer.mark_damaged(saved, reasons[-1]))  # type: ignore[misc]
            if peers.rank == 0:
                log.warning("%s It is marked as damaged and its files are kept. Trying the one before.", error)
        else:
            return checkpoint
    if reasons:
        raise DamagedCheckpointError(
            f"{first.run} has no whole checkpoint left, and will not start over under the same name. {reasons[-1]} "
            "Choose another run name."
        )
    return None


def _restore_all(checkpoint: StoredCheckpoint, run: TrainingRun, items: Mapping[str, Any], peers: Peers) -> None:
    manifest = peers.each(lambda: checkpoint.manifest)
    if manifest.shuffle != SHUFFLE_VERSION:
        raise InputError(f"{checkpoint} was not saved by a recipe's loop, so it cannot be resumed. Use init_from.")
    restore(checkpoint, {**items, LOOP_ITEM: run.loop_state}, peers)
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
