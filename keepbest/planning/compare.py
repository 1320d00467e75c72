"""Scoring two checkpoints so that an edit to the recipe cannot handicap either of them.

Each is scored by its own code. An edit may also change what a metric means or what an example is, so the second
is scored by the first one's code as well, which puts the two on one footing.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from keepbest.config.schema import Resources
from keepbest.errors import InputError
from keepbest.planning.code import is_own_code
from keepbest.planning.jobs import Overrides, plan_evaluation, with_latest_date
from keepbest.planning.outcomes import Runner, evaluation_from, in_use
from keepbest.planning.spec import CompareJob, EvaluateJob, Side
from keepbest.recipe.source import as_they_are_now
from keepbest.results.wording import CodeUsed
from keepbest.store.evaluations import StoredEvaluation
from keepbest.store.runs import StoredCheckpoint

Showings = dict[CodeUsed, StoredEvaluation]  # The first is the one that was asked for.
Round = list[Showings]  # Of each checkpoint, on one snapshot of the data.


def plan_comparison(
    checkpoints: Sequence[StoredCheckpoint], config: str | None, overrides: Overrides, *, challenge: bool = False
) -> CompareJob:
    """The first decides the split and the workers. In a `challenge` the second is the champion."""
    changes = with_latest_date(checkpoints, config, overrides)
    first = plan_evaluation(checkpoints[0], config, changes)
    shared = first.resources.model_dump(mode="json", include={*Resources.model_fields, "split", "accept"})
    shared |= {"slices": list(first.slices), "group_by": first.group_by, "show_examples": first.show_examples}
    jobs = {first.code_used: first} | ({} if challenge else _as_it_was(checkpoints[0], first, config, changes))
    sides = [Side(name=str(checkpoints[0]), jobs=jobs)]
    sides += [_rival(other, first, config, shared | changes, challenge) for other in checkpoints[1:]]
    is_dated = all(checkpoint.start.as_of for checkpoint in checkpoints)
    return CompareJob(sides=sides, on_both=challenge and not is_dated, cluster=first.cluster, user=first.user)


def score_side_by_side(checkpoints: Sequence[StoredCheckpoint], job: CompareJob, run: Runner) -> list[Round]:
    with in_use(*checkpoints):
        rounds = run(job)["rounds"]
    return [
        [
            {code: evaluation_from(checkpoint, result) for code, result in side.items()}
            for checkpoint, side in zip(checkpoints, sides, strict=True)
        ]
        for sides in rounds
    ]


def _rival(
    checkpoint: StoredCheckpoint, first: EvaluateJob, config: str | None, changes: dict[str, Any], is_champion: bool
) -> Side:
    is_named = first.resources.recipe not in (None, "stored", "current")
    # A script scores itself only where nobody has named a recipe for that.
    recorded, name = checkpoint.start.recipe if is_named else checkpoint.recipe, str(checkpoint)
    if is_champion and recorded:
        try:
            main = _own(checkpoint, config, changes, "stored" if changes.get("recipe") == "stored" else None)
        except InputError as error:
            raise InputError(Side(name=name, jobs={}, is_champion=True).unscored(error)) from None
    else:
        main = plan_evaluation(checkpoint, config, changes, needs_data=False)
    jobs: dict[CodeUsed, EvaluateJob] = {main.code_used: main}
    if (
        first.resources.recipe != "stored"
        and (is_named or first.bundle.code.name == main.bundle.code.name)
        and _identity(first) != _identity(main)
    ):
        bundle = (
            first.bundle
            if first.bundle.is_copy
            else as_they_are_now(first.bundle, [*first.bundle.opened, *checkpoint.manifest.opened])
        )
        code: CodeUsed = "current" if first.code_used == "current" and "current" not in jobs else "challenger"
        jobs[code] = main.but(bundle=bundle, inherited=sorted(main.params))
    jobs |= _as_it_was(checkpoint, main, config, changes)
    jobs = {code: job.but(needs_slices=False) for code, job in jobs.items()}
    return Side(name=name, jobs=jobs, is_champion=is_champion)


def _own(checkpoint: StoredCheckpoint, config: str | None, changes: dict[str, Any], recipe: str | None) -> EvaluateJob:
    job = plan_evaluation(checkpoint, config, changes | {"recipe": recipe}, needs_data=False)
    return job.but(inherited=sorted(job.params))  # An override may name a parameter that came later.


def _as_it_was(
    checkpoint: StoredCheckpoint, main: EvaluateJob, config: str | None, changes: dict[str, Any]
) -> dict[CodeUsed, EvaluateJob]:
    """A file that only `dataset` reads may still be preprocessing, so a checkpoint has its old one as well."""
    if main.resources.recipe is None and not is_own_code(checkpoint, main.bundle):
        with contextlib.suppress(InputError):
            if (original := _own(checkpoint, config, changes, "stored")).bundle.opened != main.bundle.opened:
                return {"original" if main.code_used == "stored" else "stored": original}
    return {}


def _identity(job: EvaluateJob) -> object:
    return job.bundle.code.meaning or job.bundle.code.digest, job.bundle.opened
