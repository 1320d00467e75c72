"""One checkpoint's evaluation, on one worker."""

import math
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keepbest.data.splits import Split
from keepbest.evaluation.restoring import restoring
from keepbest.evaluation.scoring import probe, score
from keepbest.evaluation.uncertainty import estimate
from keepbest.recipes.context import WorkerContext
from keepbest.recipes.importing import UsersCode
from keepbest.recipes.opened import unchanged
from keepbest.recipes.traces import Traces
from keepbest.results.tables import to_parquet
from keepbest.store import resolution
from keepbest.store.evaluations import Evaluation
from keepbest.store.records import Link


@dataclass(frozen=True)
class Task:
    """What to do with a checkpoint."""

    checkpoint: Link
    params: Mapping[str, Any]
    snapshot: Any
    split: str
    batch_size: int  # Over all workers.
    known: tuple[Evaluation, ...] = ()  # Earlier results with this code and these parameters, newest first.


@dataclass(frozen=True)
class Scored:
    """Rank 0's result: the id of a known evaluation that still holds, or a new one."""

    reused: str | None = None
    record: Evaluation | None = None
    table: bytes = b""


def evaluate_checkpoint(task: Task, code: UsersCode, context: WorkerContext) -> Scored:
    peers = context.peers
    checkpoint = peers.each(lambda: resolution.follow(task.checkpoint))
    with restoring(code.value, task.params, task.snapshot, checkpoint, context) as recipe:
        split = Split(recipe, task.split, context, math.ceil(task.batch_size / peers.size))
    with Traces(recipe).none_left():
        sums = probe(split)
    if reused := _still_holding(task.known, split, sums, code.root):
        return Scored(reused)
    scores = score(split, counting(split))
    intervals, resamples = estimate(scores, task.split, peers)
    opened = {path: stamp for some in peers.gather(code.opened.stamps(code.root)) for path, stamp in some.items()}
    if peers.rank:
        return Scored()
    record = Evaluation(
        id=f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:8]}",
        time=time.time(),
        checkpoint=checkpoint.saved,
        split=task.split,
        examples=scores.examples,
        data=scores.data,
        content=scores.content,
        opened=opened,
        probe=sums,
        code=code.bundle.code,
        params=dict(task.params),
        snapshot=task.snapshot,
        metrics=scores.metrics,
        intervals=intervals,
        resamples=resamples,
        workers=scores.workers,
    )
    return Scored(None, record, to_parquet(scores.columns))


def _still_holding(
    known: Sequence[Evaluation], split: Split, sums: Mapping[str, float], root: Path | None
) -> str | None:
    """The one whose files, first results and examples are all as they are now. The cheap questions come first."""

    def agrees(record: Evaluation) -> bool:
        alike = record.probe.keys() == sums.keys()
        return alike and all(math.isclose(record.probe[key], sums[key], rel_tol=1e-5, abs_tol=1e-9) for key in sums)

    left = split.context.peers.on_first(
        lambda: [r for r in known if r.content and agrees(r) and unchanged(r.opened, root)]
    )
    now = split.read_content() if left else None
    return next((record.id for record in left if (record.data, record.content) == now), None)


def counting(split: Split) -> Callable[[int], None]:
    """Progress of the whole job, as rank 0 estimates it from its own share."""
    peers = split.context.peers
    reported = -math.inf

    def count(mine: int) -> None:
        nonlocal reported
        done = min(mine * peers.size, split.total or mine * peers.size)
        if peers.rank == 0 and (done == split.total or time.monotonic() - reported > 0.25):
            reported = time.monotonic()
            split.context.progress(done=done, total=split.total, unit="example")

    return count
