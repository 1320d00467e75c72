"""The tasks of the promotion flow."""

import logging
from collections.abc import Callable
from typing import Any

from prefect.artifacts import create_markdown_artifact

from keepbest.errors import InputError
from keepbest.jobs.comparing import Scored, evaluations
from keepbest.jobs.planning import find_checkpoint, plan_promotion, storage_of
from keepbest.results.comparison import compare_each
from keepbest.results.promotion import Rule, check_floors, decide, decide_under_each
from keepbest.store.aliases import Alias, AliasMovedError, AliasState, Decision, Verdict
from keepbest.store.evaluations import StoredEvaluation
from keepbest.store.location import open_storage
from keepbest.store.pins import pinned
from keepbest.store.references import Reference, parse_reference
from keepbest.store.runs import StoredCheckpoint
from keepbest.system.provenance import user_name
from keepbest.tasks.evaluation import evaluate_on_ray, evaluate_under_each_code, record_evaluation
from keepbest.tracking import markdown
from keepbest.tracking.mlflow.publisher import Publisher
from keepbest.tracking.prefect import artifacts
from keepbest.tracking.prefect.runtime import current_flow_run, task

log = logging.getLogger(__name__)


@task
def challenge(
    challenger: StoredCheckpoint, name: str, config: str | None, overrides: dict[str, Any] | None, mlflow: Publisher
) -> tuple[Alias, Decision]:
    """Score challenger and champion on the same examples, and record the verdict."""
    alias = Alias.beside(challenger, name)
    settings, scoring = plan_promotion(challenger, config, overrides)
    floors = {metric: (floor.at_least, floor.at_most) for metric, floor in settings.floors.items()}
    rule = Rule(str(settings.metric), settings.mode or "min", settings.margin, floors)
    ours: Scored | None = None
    used: dict[str, StoredEvaluation] = {}

    def judge(seen: AliasState) -> Verdict:
        nonlocal ours
        if challenger.saved.id in seen.rolled_back:
            return Verdict(promoted=False, reason="It was rolled back, so only --force promotes it again.")
        used.clear()
        ours = ours or evaluate_on_ray(challenger, config, scoring)
        used["challenger"] = ours.evaluation
        if (refusal := check_floors(rule, ours.evaluation.record.metrics)) or seen.current is None:
            return refusal or decide(rule, None)
        champion = evaluations(evaluate_under_each_code(alias.checkpoint_of(seen.current), config, scoring, ours))
        used.update({f"champion, {code}": evaluation for code, evaluation in champion.items()})
        return decide_under_each(rule, compare_each({"current": ours.evaluation}, champion).values())

    def judge_and_report(seen: AliasState) -> Verdict:
        verdict = judge(seen)
        # Before the alias moves, so that the report compares with the old champion.
        for evaluation in reversed(used.values()):
            record_evaluation(evaluation, mlflow)
        return verdict

    with pinned(challenger):
        return alias, _settle(alias, challenger, judge_and_report, used)


@task
def force_alias(checkpoint: StoredCheckpoint, name: str) -> tuple[Alias, Decision]:
    """Move the alias with no comparison."""
    alias = Alias.beside(checkpoint, name)
    return alias, _settle(alias, checkpoint, lambda seen: Verdict(promoted=True, reason="Forced."), None)


@task
def roll_back(ref: str, storage: str | None, config: str | None, name: str, force: bool) -> tuple[Alias, Decision]:
    """Move the alias back to its previous holder."""
    if force:
        raise InputError("Give --force or --rollback, not both.")
    reference = parse_reference(ref)
    if isinstance(reference, Reference):
        alias = Alias(open_storage(storage_of(storage, config)), reference.experiment, reference.alias or name)
    else:
        alias = Alias.beside(find_checkpoint(ref, storage), name)
    return alias, alias.roll_back(user=user_name(), flow_run=current_flow_run())


@task
def record_decision(alias: Alias, decision: Decision, mlflow: Publisher) -> dict[str, Any]:
    """Show the decision in Prefect, and bring MLflow's registry level with the alias."""
    verdict, checkpoint = decision.verdict, alias.checkpoint_of(decision.candidate)
    version = mlflow.publish_alias(alias).get("version")
    headline = f"{checkpoint} {'is now' if verdict.promoted else 'did not become'} {alias}."
    paragraphs = [f"**{markdown.text(headline)}**", markdown.text(verdict.reason)]
    with artifacts.best_effort():
        text = "\n\n".join(paragraphs + ([markdown.link("The alias in MLflow's registry", version)] if version else []))
        create_markdown_artifact(text, key=artifacts.artifact_key("promotion", alias.experiment))
    return decision.to_json() | {"alias": alias.name, "checkpoint": checkpoint.to_json(), "links": {"mlflow": version}}


def _settle(
    alias: Alias,
    candidate: StoredCheckpoint,
    judge: Callable[[AliasState], Verdict],
    used: dict[str, StoredEvaluation] | None,
) -> Decision:
    """Of two promotions at once, the loser judges again, against the new champion. Forced ones have no evaluations."""
    while True:
        seen = alias.state()
        holds_it = seen.current is not None and seen.current.checkpoint.id == candidate.saved.id
        verdict = Verdict(promoted=False, reason=f"It already is {alias}.") if holds_it else judge(seen)
        ids = tuple(found.record.id for found in (used or {}).values())
        facts = {"evaluations": ids, "user": user_name(), "flow_run": current_flow_run()}
        try:
            return alias.record(seen, candidate, verdict, forced=used is None, **facts)
        except AliasMovedError as error:
            log.info("%s Comparing with that.", error)
