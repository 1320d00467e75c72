"""Scoring two checkpoints so that an edit to the recipe cannot handicap either of them.

Today's code may wreck the score of weights that were trained with other preprocessing. So where the code differs,
a checkpoint is scored with the copy that its run keeps as well.
"""

from collections.abc import Sequence

from keepbest.config.schema import Resources
from keepbest.errors import InputError
from keepbest.planning.jobs import Overrides, is_own_code, plan_evaluation
from keepbest.planning.outcomes import Runner, evaluation_from, in_use
from keepbest.planning.spec import CompareJob, EvaluateJob, Side
from keepbest.recipe.source import WithheldFileError
from keepbest.results.wording import CodeUsed
from keepbest.store.evaluations import StoredEvaluation
from keepbest.store.runs import StoredCheckpoint

Showings = dict[CodeUsed, StoredEvaluation]


def plan_comparison(
    checkpoints: Sequence[StoredCheckpoint], config: str | None, overrides: Overrides, *, challenge: bool = False
) -> CompareJob:
    """The first decides the split and the workers. In a `challenge` it is scored only as it was asked to be."""
    changes = dict(overrides or {})
    if challenge:
        sides = [Side(name=str(checkpoints[0]), current=plan_evaluation(checkpoints[0], config, changes))]
    else:
        sides = [_side(checkpoints[0], config, changes)]
    first = CompareJob(sides=sides).first
    shared = first.resources.model_dump(mode="json", include={*Resources.model_fields, "split", "accept"})
    shared |= {"slices": list(first.slices), "show_examples": first.show_examples}
    sides += [_side(other, config, shared | changes, needs_own_code=challenge) for other in checkpoints[1:]]
    sides[1:] = [
        side.but(**{code: job.but(needs_slices=False) for code, job in side if isinstance(job, EvaluateJob)})
        for side in sides[1:]
    ]
    return CompareJob(sides=sides, cluster=first.cluster, user=first.user)


def score_side_by_side(checkpoints: Sequence[StoredCheckpoint], job: CompareJob, run: Runner) -> list[Showings]:
    with in_use(*checkpoints):
        sides = run(job)["sides"]
    return [
        {code: evaluation_from(checkpoint, result) for code, result in side.items()}
        for checkpoint, side in zip(checkpoints, sides, strict=True)
    ]


def _side(
    checkpoint: StoredCheckpoint, config: str | None, changes: dict[str, object], *, needs_own_code: bool = False
) -> Side:
    own, current, stored, troubles = checkpoint.start.recipe, None, None, []
    has_copy = own is not None and bool(own.files)
    if changes.get("recipe") != "stored" or not has_copy:
        try:
            current = plan_evaluation(checkpoint, config, changes)
        except InputError as error:
            troubles.append(error)
    if has_copy and not (current and is_own_code(checkpoint, current.bundle)):
        try:
            stored = plan_evaluation(checkpoint, config, changes | {"recipe": "stored"}, needs_data=False)
            stored = stored.but(inherited=sorted(stored.params))  # An override may name a parameter that came later.
        except InputError as error:
            if needs_own_code and isinstance(error, WithheldFileError):
                raise InputError(
                    f"The champion, {checkpoint}, cannot be scored with its own code, so nothing is promoted without "
                    f"--force. {error}"
                ) from None
            troubles.append(error)
    if not (current or stored):
        raise troubles[0]
    return Side(name=str(checkpoint), current=current, stored=stored, trouble=str(troubles[0]) if troubles else None)
