"""One attempt, on one worker: set up, check, restore, fit."""

import contextlib
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from keepbest.checkpoint.encoding import decode
from keepbest.checkpoint.items import capture
from keepbest.checkpoint.loading import read_own_item, restore
from keepbest.checkpoint.saving import refuse_empty
from keepbest.checkpoint.writer import CheckpointWriter
from keepbest.config.schema import Config
from keepbest.data.fetching import opens_validation_first
from keepbest.data.sampler import SHUFFLE_VERSION
from keepbest.data.samples import overlap
from keepbest.distributed.peers import Peers
from keepbest.errors import DamagedCheckpointError, InputError, listing
from keepbest.recipe.context import WorkerContext
from keepbest.recipe.importing import UsersCode
from keepbest.recipe.inspection import check_items, find_items, weights_of
from keepbest.state import rng
from keepbest.state.authors import OwnCode
from keepbest.state.initial import FirstState
from keepbest.state.loose import LOOSE_ITEM, lost_in
from keepbest.state.snapshot import Snapshot, scope_of
from keepbest.store import resolution
from keepbest.store.differences import in_brief
from keepbest.store.ownership import check_reachable
from keepbest.store.records import RunState
from keepbest.store.runs import StoredCheckpoint, StoredRun, read_run
from keepbest.training.assignment import Assignment, Ending
from keepbest.training.loop import LOOP_ITEM, TrainingRun
from keepbest.training.optimizer_settings import OptimizerSettings
from keepbest.training.recipe_state import RecipeState
from keepbest.training.resume import changed_since, data_change, edited_data_files, state_change, with_change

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
    rng.seed_all(run.seed, context.device)
    own = OwnCode(type(run.recipe))
    run.recipe.setup(run)
    first.ready(find_items(run.recipe), own)
    set_up = Snapshot({"self": run.recipe}, scope_of(run.recipe, hashes=lambda value: False)).release(with_paths=True)
    run.recipe.setup_training(run)
    first.ready(find_items(run.recipe), own)
    run.modes.keep_for(find_items(run.recipe).values())
    # Before anything is written, so that a run refused here leaves nothing behind.
    _refuse_empty(check_items(run.recipe))
    if not opens_validation_first(find_items(run.recipe)):
        _ = run.feed
    is_new = last is None or is_fork or bool(job.config.accept)
    if job.config.validates:
        _open_validation(run, job.config.validated, is_new=is_new)
    edited = peers.on_first(lambda: edited_data_files(last, code.root)) if last else []
    facts = _checked_data(run, last, edited, found.state, job.config, is_fork, peers)
    if job.config.validates and is_new:
        facts["overlap"] = peers.on_first(lambda: overlap(run.feed.marks(), run.validation_splits[0].marks()))
    if run.recipe.fingerprint("train") is None:
        run.data_files = peers.on_first(lambda: run.opened.data_stamps(run.feed.files()))
    run.feed.choose_ways()
    items = find_items(run.recipe)  # By now without the streams that `dataset` returns.
    run.state = RecipeState(run.recipe, first, set_up, run.traces, job.config, peers)
    if parent and not is_fork:
        _load_parent(parent, job, items, run.state.settings, run.device, peers)

    facts |= {"total_steps": run.known_total, "workers": peers.size}
    writer = peers.each(lambda: CheckpointWriter(job.folder, job.token, settings, is_first=not peers.rank, **facts))
    restore_all = functools.partial(
        _restore_all, run=run, state=found.state.but(changes=facts["changes"]), config=job.config, peers=peers
    )
    try:
        if parent and is_fork:
            restore_all(parent)
            peers.each(lambda: writer.go_on_from(parent.saved.step))
        else:
            writer.resume(restore_all, peers)
        writer.note_weights(items, peers)
        with run.rates.watching():  # To the last save, or that would find torch's hooks changed.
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


def _refuse_empty(items: Mapping[str, Any]) -> None:
    if not weights_of(items):
        refuse_empty(capture(items))


def _first_state(job: Assignment, run: StoredRun, parent: StoredCheckpoint | None, rank: int) -> FirstState:
    if parent and job.config.init_from:
        return FirstState.of_parent(parent, job.config.init_from.items or (), rank)
    return FirstState.of_run(
        [*(StoredCheckpoint(run, d.checkpoint) for d in run.state.damaged), *run.checkpoints], rank
    )


def _open_validation(run: TrainingRun, names: Sequence[str], *, is_new: bool) -> None:
    """A new run builds each split twice. The first is undone, so that a saved generator draws the same for both."""
    trials = {}
    if is_new and (unnamed := [name for name in names if run.recipe.fingerprint(name) is None]):
        with run.traces.none_left(in_data=True):
            trials = {trial.name: trial for trial in run.open_validation() if trial.name in unnamed}
    for split in run.validation_splits:
        if is_new and split.is_unknowable:
            raise InputError(
                f'The examples of "{split.name}" differ each time that they are fetched, by a generator or a counter '
                "that keepbest cannot seed, so any data of the same length would pass for the same. Draw from the "
                "generators of Python, NumPy or torch, or define fingerprint(split)."
            )
        if split.name in trials and not split.has_the_examples_of(trials[split.name]):
            raise InputError(
                f'dataset("{split.name}") has other examples each time that it is called, so they may be in the '
                "training data, and no two runs' scores could be compared. Cut the splits with the global generators, "
                "which are seeded there, or with a seed of your own. If they are held out all the same, define "
                f'fingerprint("{split.name}").'
            )
        split.check_shares()
    run.check_metric(may_wait=True)


def _checked_data(
    run: TrainingRun,
    last: StoredCheckpoint | None,
    edited: list[str],
    state: RunState,
    config: Config,
    is_fork: bool,
    peers: Peers,
) -> dict[str, Any]:
    """Fields of the run's state. A fork may have any data."""
    before, place, lost = last.training_data if last else None, dict[str, Any](), list[str]()
    with contextlib.suppress(DamagedCheckpointError):  # Restoring it will say so.
        place = peers.on_first(lambda: _loop_record(last).get("place", {})) if last else {}
        lost = peers.on_first(lambda: lost_in(last)) if last else []
    what = state_change(str(last), lost, config)
    run.feed.may_differ = is_fork or config.accepts("data")
    now = run.feed.sample(before, place)
    what |= data_change(str(last and last.run), before, now, None if is_fork else config, edited)
    return {"training_data": now, "changes": with_change(state, last, what) if last else state.changes}


def _load_parent(
    parent: StoredCheckpoint,
    job: Assignment,
    items: Mapping[str, Any],
    settings: OptimizerSettings,
    device: torch.device,
    peers: Peers,
) -> None:
    assert job.config.init_from is not None
    names = job.config.init_from.items or tuple(weights_of(items))
    if unknown := [name for name in names if name not in items]:
        raise InputError(f"init_from.items names {listing(unknown)}, and the recipe's items are {listing(items)}.")
    first = peers.on_first(lambda: _loop_record(parent).get("settings"))
    restore(parent, {name: items[name] for name in names}, peers, device=device)
    settings.after_restore(first, restored=names, changed=True, new_params=False, step=0, total=None)
    if peers.rank == 0:
        log.info("Starting from %s of %s.", listing(names), parent)


def _loop_record(checkpoint: StoredCheckpoint) -> dict[str, Any]:
    """Its plain values, without reading any tensor."""
    state = checkpoint.index(LOOP_ITEM).parts[0].state if LOOP_ITEM in checkpoint.manifest.items else {}
    return {key: decode(state[key], {}) for key in ("settings", "kinds", "place") if key in state}


def _restore_all(
    checkpoint: StoredCheckpoint, *, run: TrainingRun, state: RunState, config: Config, peers: Peers
) -> None:
    manifest, items = peers.each(lambda: checkpoint.manifest), find_items(run.recipe)
    if manifest.shuffle != SHUFFLE_VERSION:
        raise InputError(f"{checkpoint} was not saved by a recipe's loop, so it cannot be resumed. Use init_from.")
    changed = changed_since(checkpoint, state)
    run.state.refuse_other_kinds(peers.on_first(lambda: _loop_record(checkpoint)))
    restore(checkpoint, {**items, LOOP_ITEM: run.loop_state}, peers, grown=True, device=run.device)
    loose = peers.each(lambda: read_own_item(checkpoint, LOOSE_ITEM, peers.rank, run.device))
    # An older checkpoint than the last one is resumed only where that is damaged, and may have lost more.
    state_change(str(checkpoint), peers.on_first(lambda: lost_in(checkpoint)), config)
    run.state.restored(vars(run.loop_state), loose, changed, manifest.step, run.known_total, manifest.workers)
    run.go_on_from(manifest, unchanged=not changed)
    if (checkpoint.run.state.metric, checkpoint.run.state.mode) != (state.metric, state.mode):
        run.loop_state.best, run.loop_state.stale = None, 0
    elif changed:  # Patience was spent on other settings.
        run.loop_state.stale = 0
    same = manifest.workers == peers.size
    if not same or "seed" in changed:  # The saved states belong to other ranks; new workers must not share one stream.
        rng.seed_all(rng.derive_seed(run.seed, peers.rank, manifest.step), run.device)
        run.loop_state.random = rng.get_states(run.device)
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
