"""Averaging checkpoints on a worker, and saving the result as a run's one checkpoint."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from keepbest.checkpoint.average import restore_mean
from keepbest.checkpoint.writer import CheckpointWriter
from keepbest.config.schema import Checkpointing
from keepbest.data.splits import Split
from keepbest.errors import InputError, listing
from keepbest.evaluation import batch_norm
from keepbest.evaluation.restore import Task, restoring
from keepbest.evaluation.score import Scores, score
from keepbest.recipe.context import WorkerContext
from keepbest.recipe.importing import UsersCode
from keepbest.recipe.inspection import find_items, weights_of
from keepbest.results.wording import number
from keepbest.state.traces import Traces
from keepbest.store import resolution
from keepbest.store.curves import Point
from keepbest.store.location import Location
from keepbest.store.manifest import OpenedFile
from keepbest.store.ownership import check_reachable
from keepbest.store.ranking import cost
from keepbest.store.records import Ingredient, Link
from keepbest.store.runs import StoredCheckpoint
from keepbest.training.loop import LOOP_ITEM

log = logging.getLogger(__name__)

_RELATED = 0.5  # The cosine above which two sets of weights evidently have a common start, such as a pretrained model.


@dataclass(frozen=True)
class Averaging:
    task: Task  # With the first ingredient.
    others: Sequence[Link]
    folder: Location
    token: str
    greedy: bool
    is_scored: bool


def average_checkpoints(job: Averaging, code: UsersCode, context: WorkerContext) -> None:
    check_reachable(job.folder, job.token, 0)
    first, *others = map(resolution.follow, (job.task.checkpoint, *job.others))
    mix = _Mix(job, first, code, context)
    kept = mix.choose(others) if job.greedy else [first, *others]
    mix.become(kept)
    scores = mix.score() if job.is_scored else None

    step, state = first.saved.step, first.run.state
    ingredients = tuple(Ingredient(uri=one.uri, id=one.saved.id, run=str(one.run), step=one.saved.step) for one in kept)
    facts = {"ingredients": ingredients, "total_steps": state.total_steps}
    writer = CheckpointWriter(job.folder, job.token, Checkpointing(background=False), is_first=True, workers=1, **facts)
    try:
        writer.go_on_from(0)
        writer.record(
            {name: [Point(step, value, time.time())] for name, value in (scores.metrics if scores else {}).items()}
        )
        writer.note_frozen(*mix.modules.values())
        plain = [name for name, item in first.manifest.items.items() if item.kind in ("state", "files", "loop")]
        writer.save(
            step,
            mix.modules,
            context.peers,
            items=writer.copy_items(first, set(plain) - {LOOP_ITEM}, step),
            opened={path: OpenedFile(checksum=checksum) for path, checksum in code.bundle.opened.items()},
            epoch=first.saved.epoch,
            seed=first.manifest.seed,
            fields=first.manifest.fields,
            recipe=str(code.bundle.code),
            params=dict(job.task.params),
            **({"metrics": scores.metrics, "data": scores.data} if scores else {}),
        )
    except BaseException:
        writer.close(failed=True)
        raise
    writer.close(failed=False)


class _Mix:
    """One live model, whose weights become one mean after another."""

    def __init__(self, job: Averaging, first: StoredCheckpoint, code: UsersCode, context: WorkerContext) -> None:
        task, self._first, self._context = job.task, first, context
        with restoring(code.value, task, first, context) as self._recipe:
            self._split = (
                Split(self._recipe, task.split, context, task.batch_size, purpose="validation", slices=task.unscored)
                if job.is_scored
                else None
            )
        self.modules = weights_of(find_items(self._recipe))
        self._batch_size = first.start.config.get("batch_size") or task.batch_size
        self._statistics = {layer: layer.running_mean.clone() for layer in batch_norm.batch_norms(self._recipe)}
        self._recomputes, self._doubted = True, set[str]()

    def become(self, ingredients: Sequence[StoredCheckpoint]) -> None:
        for other, cosine in zip(
            ingredients, restore_mean(ingredients, self.modules, self._context.device), strict=True
        ):
            if cosine < _RELATED and not _share_a_start(self._first, other) and other.saved.id not in self._doubted:
                self._doubted.add(other.saved.id)
                log.warning(
                    "%s and %s do not seem to start from the same weights, so their average may be worse than either. "
                    "Give the runs one seed, or one init_from.",
                    self._first,
                    other,
                )
        # Statistics that all have in common were frozen in training, and stay.
        layers = [layer for layer, mean in self._statistics.items() if not torch.equal(layer.running_mean, mean)]
        if layers and self._recomputes:
            try:
                batch_norm.recompute(layers, self._recipe, self._context, self._batch_size)
            except Exception as error:
                self._recomputes = False
                log.warning(
                    "BatchNorm's statistics are averaged, not recomputed, since eval_step could not be run on batches "
                    'of dataset("train"): %r',
                    error,
                )

    def score(self) -> Scores:
        assert self._split is not None
        with Traces(self._recipe).none_left():
            scores = score(self._split)
        if (metric := self._first.run.state.metric) and metric not in scores.metrics:
            raise InputError(
                f'{self._first.run} is ranked by "{metric}", and this recipe reports {listing(scores.metrics)}.'
            )
        return scores

    def choose(self, others: Sequence[StoredCheckpoint]) -> list[StoredCheckpoint]:
        state = self._first.run.state
        metric, mode = str(state.metric), state.mode or "min"
        kept, best = [self._first], self.score().metrics[metric]
        log.info("%s alone: %s %s", self._first, metric, number(best))
        for other in others:
            self.become([*kept, other])
            value = self.score().metrics[metric]
            if helps := math.isfinite(value) and not cost(value, mode) >= cost(best, mode):
                kept, best = [*kept, other], value
            log.info("with %s: %s %s, so it is %s", other, metric, number(value), "kept" if helps else "left out")
        return kept


def _share_a_start(a: StoredCheckpoint, b: StoredCheckpoint) -> bool:
    def origins(one: StoredCheckpoint) -> set[object]:
        start = one.start
        return {
            one.run.state.id,
            *(saved.id for saved in one.run.state.kept),
            start.parent.id if start.parent else start.seed,
        }

    return bool(origins(a) & origins(b) - {None})
