"""One checkpoint's evaluation, on one worker."""

import math
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from keepbest.config.params import settle_params
from keepbest.evaluation.passes import Split
from keepbest.evaluation.restoring import load_weights, set_up
from keepbest.evaluation.scoring import score
from keepbest.evaluation.uncertainty import estimate
from keepbest.jobs.spec import CheckpointJob
from keepbest.recipes.data import Stream
from keepbest.recipes.inspection import take_snapshot
from keepbest.recipes.recipe import Place, Recipe
from keepbest.results.tables import to_parquet
from keepbest.store import resolution
from keepbest.store.evaluations import Evaluation
from keepbest.store.records import Code, Link


@dataclass(frozen=True)
class Task:
    """What to do with a checkpoint."""

    checkpoint: Link
    code: Code
    params: Mapping[str, Any]
    snapshot: Any
    split: str
    batch_size: int  # Over all workers.
    already_scored: frozenset[str] = frozenset()  # Fingerprints of data on which the result is known.

    @classmethod
    def of(cls, job: CheckpointJob, recipe: type[Recipe]) -> "Task":
        foreign = set(job.inherited) - set(recipe.Params.model_fields)
        params = settle_params(recipe.Params, {k: v for k, v in job.params.items() if k not in foreign}, job.origins)
        snapshot = take_snapshot(recipe, params) if job.snapshot is None else job.snapshot
        return cls(
            job.checkpoint, job.bundle.code, params, snapshot, job.resources.split, job.resources.batch_size or 1
        )


@dataclass(frozen=True)
class Scored:
    data: str
    record: Evaluation | None = None  # None if this data was already scored, and on every rank but the first.
    table: bytes = b""


def evaluate_checkpoint(
    recipe_type: type[Recipe], task: Task, place: Place, progress: Callable[..., None], stream: Stream | None = None
) -> Scored:
    peers = place.peers
    checkpoint = peers.each(lambda: resolution.follow(task.checkpoint))
    recipe = set_up(recipe_type, task.params, task.snapshot, checkpoint, place)
    split = Split(recipe, task.split, place, math.ceil(task.batch_size / peers.size), stream)
    if task.already_scored and (data := split.read_fingerprint()) in task.already_scored:
        return Scored(data)
    load_weights(recipe, checkpoint, place)
    scores = score(split, counting(progress, split))
    intervals, resamples = estimate(scores, task.split, peers)
    if peers.rank:
        return Scored(scores.data)
    record = Evaluation(
        id=f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:8]}",
        time=time.time(),
        checkpoint=checkpoint.saved,
        split=task.split,
        examples=scores.examples,
        data=scores.data,
        code=task.code,
        params=dict(task.params),
        snapshot=task.snapshot,
        metrics=scores.metrics,
        intervals=intervals,
        resamples=resamples,
        workers=scores.workers,
    )
    return Scored(scores.data, record, to_parquet(scores.columns))


def counting(progress: Callable[..., None], split: Split) -> Callable[[int], None]:
    """Progress of the whole job, as rank 0 estimates it from its own share."""
    peers = split.place.peers
    reported = -math.inf

    def count(mine: int) -> None:
        nonlocal reported
        done = min(mine * peers.size, split.total or mine * peers.size)
        if peers.rank == 0 and (done == split.total or time.monotonic() - reported > 0.25):
            reported = time.monotonic()
            progress(done=done, total=split.total, unit="example")

    return count
