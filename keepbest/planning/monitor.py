"""Watching an alias's holder: its scores on the newest data, against the floors of the alias's rule."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from keepbest.errors import InputError
from keepbest.planning.jobs import Overrides, plan_evaluation, storage_of
from keepbest.planning.outcomes import Runner, evaluation_from, in_use
from keepbest.planning.rule import terms_for
from keepbest.planning.spec import EvaluateJob
from keepbest.results import promotion
from keepbest.results.promotion import Rule
from keepbest.results.wording import number
from keepbest.store.aliases import Alias, Holder
from keepbest.store.evaluations import StoredEvaluation
from keepbest.store.health import Health, health_history, keep_health
from keepbest.store.location import open_storage
from keepbest.store.records import shown
from keepbest.store.references import Reference, parse_reference
from keepbest.store.runs import StoredCheckpoint


@dataclass(frozen=True)
class Watch:
    alias: Alias
    holder: StoredCheckpoint
    rule: Rule
    job: EvaluateJob


def plan_watch(ref: str, storage: str | None, config: str | None, overrides: Overrides) -> Watch:
    reference = parse_reference(ref)
    if not isinstance(reference, Reference) or reference.alias is None:
        raise InputError(f'monitor watches an alias, such as digits@champion, and "{ref[:200]}" is none.')
    alias = Alias(open_storage(storage_of(storage, config)), reference.experiment, reference.alias)
    holder = alias.resolve()
    terms = terms_for(holder, alias, alias.state(), config, overrides, config_sets_rule=False)
    return Watch(alias, holder, terms.rule, plan_evaluation(holder, config, {"as_of": "now"} | terms.scoring))


def watch(plan: Watch, run: Runner, report: Callable[[StoredEvaluation], object]) -> dict[str, Any]:
    """Score the holder, and keep the result as that day's. `message` is what a notification says."""
    alias, holder, rule, as_of = plan.alias, plan.holder, plan.rule, plan.job.as_of
    assert as_of is not None
    with in_use(holder):
        evaluation = evaluation_from(holder, run(plan.job))
    report(evaluation)
    metrics = evaluation.record.metrics
    promotion.require_metrics(rule, metrics)
    missed = promotion.missed_floors(rule, metrics)
    health = Health(
        as_of=as_of,
        holder=Holder(run=holder.run.name, checkpoint=holder.saved),
        evaluation=evaluation.record.id,
        metrics=metrics,
        missed_floors=tuple(missed),
    )
    keep_health(alias, health)
    state = (
        f"is unhealthy: {'; '.join(missed.values())}" if missed else f"has {rule.metric} {number(metrics[rule.metric])}"
    )
    floors = "" if missed else ", and meets its floors" if rule.floors else ". Its rule has no floors to miss"
    return health.to_json() | {
        "alias": alias.name,
        "checkpoint": holder.to_json(),
        "history": [day.to_json() for day in health_history(alias)],
        "message": f"As of {shown(as_of)}, {alias} ({health.holder}) {state}{floors}.",
    }
