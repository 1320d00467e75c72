"""One checkpoint's evaluation, on one worker."""

import logging
import math
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keepbest.data.splits import Split
from keepbest.distributed.parallel import sharded_modules
from keepbest.evaluation import canary
from keepbest.evaluation.intervals import KeyCheck, estimate, score_slices
from keepbest.evaluation.previews import previews
from keepbest.evaluation.restore import Task, restoring
from keepbest.evaluation.score import Division, Scores, probe, score
from keepbest.evaluation.serve import find_serving
from keepbest.recipe.context import WorkerContext
from keepbest.recipe.importing import UsersCode
from keepbest.recipe.inspection import find_items, modules_of
from keepbest.recipe.opened import unchanged
from keepbest.results.columns import GROUP, ID, Columns
from keepbest.results.comparison import worst_rows
from keepbest.results.tables import to_parquet
from keepbest.state.traces import Traces
from keepbest.store import resolution
from keepbest.store.evaluations import Evaluation, Inputs
from keepbest.store.runs import StoredCheckpoint
from keepbest.system.logs import Pace

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scored:
    """Rank 0's result: the id of a known evaluation that still holds, or a new one."""

    reused: str | None = None
    record: Evaluation | None = None
    table: bytes = b""
    inputs: Inputs | None = None


def recognize(task: Task, code: UsersCode, context: WorkerContext) -> str | None:
    """The id of a known evaluation that still holds."""
    _, split, sums = _probed(task, code, context)
    return _still_holding(task.known, split, sums, code.root)


def evaluate_checkpoint(task: Task, code: UsersCode, context: WorkerContext) -> Scored:
    peers, began = context.peers, time.monotonic()
    checkpoint, split, sums = _probed(task, code, context)
    if reused := _still_holding(task.known, split, sums, code.root):
        return Scored(reused)
    check = KeyCheck(task.slices, task.group_by, are_needed=task.needs_slices)
    scores = score(split, counting(split), Division(task.slices, task.group_by, check))
    whole = estimate(scores, task.split, context)
    opened = {path: stamp for some in peers.gather(code.opened.stamps(code.root)) for path, stamp in some.items()}
    slices = score_slices(scores, task.slices, task.split, context)
    inputs = _inputs(split, scores, checkpoint, task.show_examples)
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
        accepted=("state",) if task.accepts_state else (),
        code=code.bundle.code,
        params=dict(task.params),
        snapshot=task.snapshot,
        as_of=task.as_of,
        metrics=scores.metrics,
        intervals=whole.intervals,
        group_by=task.group_by,
        groups=whole.groups,
        reasons=whole.reasons,
        terms=whole.terms,
        sliced_by=task.slices,
        slices=slices,
        shows_examples=task.show_examples,
        seconds=time.monotonic() - began,
        workers=scores.workers,
    )
    return Scored(None, record, to_parquet(_table(scores)), inputs)


def _table(scores: Scores) -> Columns:
    """The group comes last, so that an output of the same name keeps that."""
    table = {name: values for name, values in scores.columns.items() if name != GROUP and name[1] != "query"}
    for tally in scores.tallies.values():
        table |= tally.inputs()
    return table | ({GROUP: scores.columns[GROUP]} if GROUP in scores.columns else {})


def _probed(task: Task, code: UsersCode, context: WorkerContext) -> tuple[StoredCheckpoint, Split, dict[str, float]]:
    peers = context.peers
    checkpoint = peers.each(lambda: resolution.follow(task.checkpoint))
    with restoring(task.recipe_of(code, task) if task.recipe_of else code.value, task, checkpoint, context) as recipe:
        split = Split(recipe, task.split, context, math.ceil(task.batch_size / peers.size), slices=task.unscored)
    if task.is_as_trained and not task.accepts_state:
        canary.check(checkpoint, split)
    with Traces(recipe).none_left():
        return checkpoint, split, probe(split)


def _inputs(split: Split, scores: Scores, checkpoint: StoredCheckpoint, show_examples: bool) -> Inputs:
    """The worst examples for the report, and the first of the table for a served model's signature."""
    peers, recipe, ids = split.context.peers, split.recipe, scores.columns[ID]
    worst = worst_rows(scores.columns, checkpoint.run)
    shown, (first,) = ids[worst[1]].tolist() if worst and show_examples else [], ids[:1].tolist()
    mine: dict[Any, Any] = {}
    try:
        mine = split.examples({*shown, first})
        seen = {str(name): previews(mine[name], getattr(recipe, "tokenizer", None)) for name in shown if name in mine}
    except Exception as error:
        log.warning("The report will not show its worst examples themselves, which could not be read again: %r", error)
        seen = {}
    is_sharded = sharded_modules(modules_of(find_items(recipe)))  # One worker alone cannot run those.
    own = find_serving(recipe, mine[first], split.context.device) if first in mine and not is_sharded else Inputs()
    found = peers.gather(own.but(previews=seen))
    serving = next((one for one in found if one.serving), found[0])
    if not show_examples:
        return serving.but(example=_blank(serving.example), answer=_blank(serving.answer))
    return serving.but(previews={name: parts for one in found for name, parts in one.previews.items()})


def _blank(value: Any) -> Any:
    """Only the types and the shape, which are all that a signature needs."""
    if isinstance(value, dict):
        return {name: _blank(inner) for name, inner in value.items()}
    return [_blank(inner) for inner in value] if isinstance(value, list) else type(value)()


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
    reported, pace = -math.inf, Pace()

    def count(mine: int) -> None:
        nonlocal reported
        done = min(mine * peers.size, split.total or mine * peers.size)
        if peers.rank == 0 and (done == split.total or time.monotonic() - reported > 0.25):
            reported = time.monotonic()
            split.context.progress(done=done, total=split.total, unit="example", rate=pace.rate(done))

    return count
