"""Scoring two checkpoints so that an edit to the recipe cannot handicap either of them.

Today's code may wreck the score of weights that were trained with other preprocessing. So where the code differs,
a checkpoint is scored with the copy that its run keeps as well.
"""

import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from keepbest.errors import InputError, KeepbestError, RecipeError
from keepbest.jobs.planning import Overrides, is_own_code, plan_evaluation
from keepbest.jobs.spec import EvaluateJob
from keepbest.results.comparison import CodeUsed
from keepbest.store.evaluations import StoredEvaluation, known_evaluations
from keepbest.store.runs import StoredCheckpoint

log = logging.getLogger(__name__)


class Scored(NamedTuple):
    evaluation: StoredEvaluation
    reused: bool
    snapshot: Any


Score = Callable[[StoredCheckpoint, EvaluateJob], Scored]
Showings = dict[CodeUsed, Scored]


def under_each_code(
    checkpoint: StoredCheckpoint, config: str | None, overrides: Overrides, score: Score, like: Scored | None = None
) -> Showings:
    """Its result under each code that can score it: at least one. With `like`, on that one's snapshot of the data."""
    changes = {**(overrides or {}), **({"split": like.evaluation.record.split} if like else {})}
    snapshot, own = like.snapshot if like else None, checkpoint.run.start.recipe
    found: Showings = {}
    failures: list[KeepbestError] = []
    has_copy = own is not None and bool(own.files)
    if changes.get("recipe") != "stored" or not has_copy:
        try:
            job = plan_evaluation(checkpoint, config, changes).but(snapshot=snapshot)
            has_copy = has_copy and not is_own_code(checkpoint, job.bundle)
            found["current"] = score(checkpoint, job)
        except (InputError, RecipeError) as error:
            failures.append(error)
    if has_copy:
        snapshot = found["current"].snapshot if found else snapshot
        if scored := next(_with_own_copy(checkpoint, config, changes, snapshot, score, failures), None):
            found["stored"] = scored
    if not found:
        raise failures[0]
    if failures and len(found) == 1:
        unable = "The current recipe" if "stored" in found else "The copy of the recipe that its run keeps"
        log.warning("%s cannot score %s, so only the other counts. %s", unable, checkpoint, failures[0])
    return found


def evaluations(showings: Showings) -> dict[CodeUsed, StoredEvaluation]:
    return {code: scored.evaluation for code, scored in showings.items()}


def _with_own_copy(
    checkpoint: StoredCheckpoint,
    config: str | None,
    changes: dict[str, Any],
    snapshot: Any,
    score: Score,
    failures: list[KeepbestError],
) -> Iterator[Scored]:
    """Ways to its own code's score, best first: on the shared snapshot, on one of its own, or as it was once scored."""
    try:
        job = plan_evaluation(checkpoint, config, changes | {"recipe": "stored"})
    except InputError as error:
        failures.append(error)
        return
    job = job.but(inherited=sorted(job.params))  # An override may name a parameter that came later.
    for given in [None] if snapshot is None else [snapshot, None]:
        try:
            yield score(checkpoint, job.but(snapshot=given))
        except (InputError, RecipeError) as error:
            failures.append(error)
    for known in reversed(known_evaluations(checkpoint, job.resources.split)):
        same_files = all(known.record.opened.get(path, was) == was for path, was in job.bundle.opened.items())
        if known.record.code.digest == job.bundle.code.digest and same_files:
            log.warning("The copy of its recipe cannot score %s now, so its earlier score counts.", checkpoint)
            yield Scored(known, True, known.record.snapshot)
