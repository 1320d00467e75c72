"""What one `evaluate` asks for: any number of checkpoints, each on any number of splits."""

import itertools
from dataclasses import dataclass
from typing import Any

from keepbest.config.schema import Resources
from keepbest.errors import InputError
from keepbest.planning.jobs import Overrides, plan_evaluation, splits_of, with_latest_date
from keepbest.planning.outcomes import Runner, evaluation_from, in_use
from keepbest.planning.spec import EvaluateJob, SuiteJob
from keepbest.store.evaluations import StoredEvaluation
from keepbest.store.records import as_json
from keepbest.store.resolution import is_plural
from keepbest.store.runs import StoredCheckpoint

_MOST_EVALUATIONS = 1000


@dataclass(frozen=True)
class Suite:
    checkpoints: list[StoredCheckpoint]
    job: EvaluateJob | SuiteJob
    is_plural: bool  # As it was asked for, though it may come to one.

    def _facts(self, checkpoint_id: str) -> dict[str, Any]:
        """What the job knows, and a stored evaluation that it has reused does not."""
        jobs = self.job.parts if self.job.kind == "suite" else [self.job]
        job = next(job for job in jobs if job.checkpoint.id == checkpoint_id)
        return {"code": job.code_used, "as_of": as_json(job.as_of)}

    def scored(self, run: Runner) -> list[tuple[StoredEvaluation, bool]]:
        """Each evaluation, and whether it is an earlier one that still holds."""
        by_id = {checkpoint.saved.id: checkpoint for checkpoint in self.checkpoints}
        with in_use(*self.checkpoints):
            result = run(self.job)
        pairs = zip(self.job.parts, result["parts"], strict=True) if self.job.kind == "suite" else [(self.job, result)]
        return [(evaluation_from(by_id[job.checkpoint.id], one), one["reused"]) for job, one in pairs]

    def answer(self, results: list[dict[str, Any]]) -> dict[str, Any]:
        """A script that asks for `@all` finds its list even on a day when that is one."""
        results = [result | self._facts(result["checkpoint"]["id"]) for result in results]
        return (results[0] if len(results) == 1 else {}) | ({"evaluations": results} if self.is_plural else {})


def plan_suite(
    ref: str, checkpoints: list[StoredCheckpoint], config: str | None, overrides: Overrides, force: bool
) -> Suite:
    """The first checkpoint decides the splits, the slices and the workers."""
    splits, is_list = splits_of(checkpoints[0], config, overrides)
    if (count := len(checkpoints) * len(splits)) > _MOST_EVALUATIONS:
        raise InputError(f"That would be {count:,} evaluations, and the limit is {_MOST_EVALUATIONS:,}. Ask for fewer.")
    changes = with_latest_date(checkpoints, config, overrides) | {"split": splits[0]}
    first = plan_evaluation(checkpoints[0], config, changes)
    shared = first.resources.model_dump(mode="json", include={*Resources.model_fields, "accept"}) | {
        "slices": list(first.slices),
        "group_by": first.group_by,
        "show_examples": first.show_examples,
    }
    planned = [first, *(plan_evaluation(other, config, shared | changes) for other in checkpoints[1:])]
    jobs = [
        job.but(force=force, resources=job.resources.model_copy(update={"split": split}))
        for job, split in itertools.product(planned, splits)
    ]
    job = jobs[0] if count == 1 else SuiteJob(jobs=jobs, cluster=first.cluster, user=first.user)
    return Suite(checkpoints, job, is_list or count > 1 or is_plural(ref))
