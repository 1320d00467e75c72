"""One checkpoint scored at two batch sizes, on one worker. A right score is the same at both."""

import math
from dataclasses import dataclass

import numpy as np

from keepbest.data.splits import Split
from keepbest.evaluation.restore import Task, restoring
from keepbest.evaluation.score import Scores, score
from keepbest.recipe.context import WorkerContext
from keepbest.recipe.importing import UsersCode
from keepbest.state.traces import Traces
from keepbest.store import resolution


@dataclass(frozen=True)
class AtTwoSizes:
    sizes: tuple[int, int]  # For each worker.
    metrics: tuple[dict[str, float], dict[str, float]]
    differing: list[str]
    tolerance: float


def score_at_two_sizes(task: Task, limit: int, code: UsersCode, context: WorkerContext) -> AtTwoSizes:
    size = math.ceil(task.batch_size / context.peers.size)
    sizes = (size, max(size // 3, 1) if size > 1 else 2)
    checkpoint = context.peers.each(lambda: resolution.follow(task.checkpoint))
    with restoring(code.value, task, checkpoint, context) as recipe:
        split = Split(recipe, task.split, context, size, limit=limit)
    both = []
    for split.batch_size in sizes:
        with Traces(recipe).none_left():
            both.append(score(split))
    # A GPU chooses its kernels by the shape, and those of low precision round differently.
    tolerance = 1e-4 if context.device.type == "cpu" else 1e-2
    first, second = both
    differing = [name for name in first.metrics if _differs(first, second, name, task.split, tolerance)]
    return AtTwoSizes(sizes, (first.metrics, second.metrics), differing, tolerance)


def is_near(first: float, second: float, tolerance: float) -> bool:
    return math.isclose(first, second, rel_tol=tolerance, abs_tol=1e-7) or (math.isnan(first) and math.isnan(second))


def _differs(first: Scores, second: Scores, name: str, split: str, tolerance: float) -> bool:
    """The examples' own values show what their mean may hide."""
    column = (name.removeprefix(f"{split}_"), "value")
    if column in first.columns and first.examples == second.examples:
        ours, theirs = first.columns[column], second.columns[column]
        if np.nansum(np.abs(ours - theirs)) > 10 * tolerance * np.nansum(np.abs(ours)):
            return True
    return not is_near(first.metrics[name], second.metrics[name], tolerance)
