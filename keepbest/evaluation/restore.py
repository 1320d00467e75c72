"""A recipe with a checkpoint's weights, ready to score or predict."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from torch import nn

from keepbest.checkpoint.items import kind_of
from keepbest.checkpoint.loading import read_own_item, restore
from keepbest.checkpoint.stateful import GENERATORS
from keepbest.errors import InputError, listing
from keepbest.internals.torch import buffer_table
from keepbest.recipe.base import Recipe, Run
from keepbest.recipe.context import WorkerContext
from keepbest.recipe.importing import UsersCode
from keepbest.recipe.inspection import build, check_items, weights_of
from keepbest.state import rng
from keepbest.state.authors import OwnCode
from keepbest.state.initial import FirstState
from keepbest.state.loose import LOOSE_ITEM, LooseState
from keepbest.state.snapshot import scope_of
from keepbest.store.evaluations import Evaluation
from keepbest.store.records import Link
from keepbest.store.runs import StoredCheckpoint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    """What to do with a checkpoint."""

    checkpoint: Link
    params: Mapping[str, Any]
    snapshot: Any
    as_of: datetime | None
    split: str = ""
    batch_size: int = 1  # Over all workers.
    has_own_params: bool = True
    known: tuple[Evaluation, ...] = ()  # Earlier results with this code and these parameters, newest first.
    slices: tuple[str, ...] = ()
    group_by: str | None = None
    needs_slices: bool = True
    show_examples: bool = False
    accepts_state: bool = False  # The loaded model may differ from the saved one.
    is_as_trained: bool = False  # The code and the parameters are the run's own, so the canary must hold.
    is_served: bool = False
    recipe_of: Callable[[UsersCode, "Task"], type[Recipe]] | None = None  # Where the code may name a function.

    @property
    def unscored(self) -> tuple[str, ...]:
        """The keys of `eval_step` that name slices or groups."""
        return (*self.slices, self.group_by) if self.group_by else self.slices


@contextlib.contextmanager
def restoring(
    recipe_type: type[Recipe], task: Task, checkpoint: StoredCheckpoint, context: WorkerContext
) -> Iterator[Recipe]:
    """The recipe with its modules and its plain state. Optimizers and schedulers are never read.

    Open the data inside the block. Generators and loose state come back after it, since in training too the
    data was opened before they had moved.
    """
    saved, peers = checkpoint.saved, context.peers
    total_steps = checkpoint.run.state.total_steps or max(saved.step, 1)
    run = Run(context, task.snapshot, saved.step, saved.epoch or 0, total_steps, task.as_of)
    run._first_state = FirstState.of_run([checkpoint], peers.rank)
    recipe = build(recipe_type, task.params, run, is_served=task.is_served)
    rng.seed_all(checkpoint.manifest.seed or 0, context.device)
    recipe.setup(run)
    items = check_items(recipe)
    run._first_state.ready(items, OwnCode(recipe_type))
    weights = weights_of(items)
    if not weights:
        raise InputError(
            f"{type(recipe).__name__}.setup makes no module with weights, so nothing of {checkpoint} would be used. "
            f"Give it an attribute for each item that it needs, from: {listing(checkpoint.item_names)}."
        )
    # A module whose buffers are all None until the first step has no state yet.
    stored = {name: item for name, item in items.items() if name in checkpoint.item_names}
    weights |= {
        name: item
        for name, item in stored.items()
        if isinstance(item, nn.Module) and any(map(buffer_table, item.modules()))
    }
    state = {name: item for name, item in stored.items() if kind_of(name, item) == "state"}
    generators = {name: state.pop(name) for name in list(state) if isinstance(state[name], GENERATORS)}
    restore(checkpoint, weights | state, peers, grown=task.has_own_params, device=context.device)
    yield recipe
    restore(checkpoint, generators, peers)
    loose, nowhere = peers.each(lambda: read_own_item(checkpoint, LOOSE_ITEM, peers.rank, context.device)), []
    if loose:
        result = LooseState({"self": recipe}, lambda: items, scope_of(recipe)).restore(
            loose, context.device, to_score=True
        )
        run._left_by_scoring = result.left_by_scoring
        nowhere = result.nowhere if peers.rank < checkpoint.manifest.workers else []
    if not task.accepts_state and (paths := sorted({path for some in peers.gather(nowhere) for path in some})):
        raise InputError(
            f"{checkpoint} holds state for {listing(paths, 6)}, and {type(recipe).__name__}.setup makes nothing there "
            "that could take it. Use the code that it was trained with, or add accept=state to do without that state."
        )
    if peers.rank == 0 and (lost := [path for path in loose.get("lost", ()) if "self." in path]):
        log.warning("%s could not be saved, so results differ from training's if they depend on that.", listing(lost))
