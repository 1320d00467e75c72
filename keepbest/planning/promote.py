"""Moving an alias: by a comparison, by force, or back."""

import logging
from collections.abc import Callable
from typing import Any

from keepbest.errors import InputError
from keepbest.planning.compare import Showings, plan_comparison, score_side_by_side
from keepbest.planning.jobs import Overrides, find_checkpoint, plan_promotion, storage_of
from keepbest.planning.outcomes import Runner
from keepbest.planning.spec import CompareJob
from keepbest.results import promotion
from keepbest.results.comparison import compare_each
from keepbest.results.promotion import Rule, check_floors, decide, decide_under_each
from keepbest.store.aliases import Alias, AliasMovedError, AliasState, Decision, Verdict
from keepbest.store.documents import checksum
from keepbest.store.evaluations import StoredEvaluation
from keepbest.store.location import open_storage
from keepbest.store.pins import pinned
from keepbest.store.records import FlowRun
from keepbest.store.references import Reference, parse_reference
from keepbest.store.runs import StoredCheckpoint
from keepbest.system.provenance import user_name

log = logging.getLogger(__name__)


def plan_challenge(
    challenger: StoredCheckpoint, alias: Alias, seen: AliasState, config: str | None, overrides: Overrides
) -> tuple[list[StoredCheckpoint], CompareJob | None]:
    """The checkpoints to score, and the job that does so. None where the answer needs no score."""
    _, scoring = plan_promotion(challenger, config, overrides)
    if _without_scores(challenger, alias, seen):
        return [], None
    checkpoints = [challenger, *([alias.checkpoint_of(seen.current)] if seen.current else [])]
    return checkpoints, plan_comparison(checkpoints, config, scoring, challenge=True)


def challenge(
    challenger: StoredCheckpoint,
    alias: Alias,
    config: str | None,
    overrides: Overrides,
    run: Runner,
    report: Callable[[StoredEvaluation], object],
    flow_run: FlowRun | None = None,
) -> Decision:
    """Score challenger and champion on the same examples, and record the verdict."""
    settings, _ = plan_promotion(challenger, config, overrides)
    floors = {metric: (floor.at_least, floor.at_most) for metric, floor in settings.floors.items()}
    rule = Rule(
        str(settings.metric), settings.mode or "min", settings.margin, floors, settings.slices, settings.decisions
    )

    def judge(seen: AliasState) -> tuple[Verdict, list[StoredEvaluation]]:
        checkpoints, job = plan_challenge(challenger, alias, seen, config, overrides)
        if job is None:
            return Verdict(promoted=False, reason=_without_scores(challenger, alias, seen)), []
        ours, *theirs = sides = score_side_by_side(checkpoints, job, run)
        verdict = check_floors(rule, ours["current"].record.metrics) or (
            _against_the_champion(rule, alias, seen, ours, theirs[0]) if theirs else decide(rule, None)
        )
        used = [evaluation for side in sides for evaluation in side.values()]
        for evaluation in reversed(used):  # Before the alias moves, so that the report compares with the old champion.
            report(evaluation)
        return verdict, used

    with pinned(challenger):
        return _settle(alias, challenger, judge, flow_run, forced=False)


def force(checkpoint: StoredCheckpoint, alias: Alias, flow_run: FlowRun | None = None) -> Decision:
    def judge(seen: AliasState) -> tuple[Verdict, list[StoredEvaluation]]:
        held = _holds(checkpoint, seen) and seen.current is not None and seen.current.run == checkpoint.run.name
        return Verdict(promoted=not held, reason=f"It already is {alias}." if held else "Forced."), []

    return _settle(alias, checkpoint, judge, flow_run, forced=True)


def alias_to_roll_back(ref: str, storage: str | None, config: str | None, name: str, forced: bool) -> Alias:
    if forced:
        raise InputError("Give --force or --rollback, not both.")
    reference = parse_reference(ref)
    if isinstance(reference, Reference):
        return Alias(open_storage(storage_of(storage, config)), reference.experiment, reference.alias or name)
    return Alias.beside(find_checkpoint(ref, storage), name)


def decision_json(alias: Alias, decision: Decision) -> dict[str, Any]:
    return decision.to_json() | {"alias": alias.name, "checkpoint": alias.checkpoint_of(decision.candidate).to_json()}


def _against_the_champion(rule: Rule, alias: Alias, seen: AliasState, ours: Showings, theirs: Showings) -> Verdict:
    verdict = decide_under_each(rule, compare_each(ours, theirs).values())
    if rule.decisions is None:
        return verdict
    asked = [
        (one.record.checkpoint.id, one.record.metrics.get(rule.metric)) for one in (*ours.values(), *theirs.values())
    ]
    rounded = [(checkpoint, f"{score:.5g}" if score else score) for checkpoint, score in asked]
    question = checksum([repr((rounded, rule.metric, rule.mode, rule.decisions)).encode()])[:10]
    if (charge := promotion.charge_for(seen.charged, ours["current"].record.data, question, rule.decisions)) is None:
        return Verdict(
            promoted=False,
            reason=promotion.spent(str(alias)),
            metric=rule.metric,
            difference=verdict.difference,
            reading="cannot tell",
        )
    return verdict.but(charge=charge, reason=f"{verdict.reason} {promotion.remark(seen.charged, charge)}")


def _holds(checkpoint: StoredCheckpoint, seen: AliasState) -> bool:
    return seen.current is not None and seen.current.checkpoint.id == checkpoint.saved.id


def _without_scores(challenger: StoredCheckpoint, alias: Alias, seen: AliasState) -> str:
    """The reason for a refusal that no score could change."""
    if seen.current and _holds(challenger, seen):
        alias.checkpoint_of(seen.current)  # If its run was renamed, this says how to mend the alias.
        return f"It already is {alias}."
    return "It was rolled back, so only --force promotes it again." if challenger.saved.id in seen.rolled_back else ""


def _settle(
    alias: Alias,
    candidate: StoredCheckpoint,
    judge: Callable[[AliasState], tuple[Verdict, list[StoredEvaluation]]],
    flow_run: FlowRun | None,
    *,
    forced: bool,
) -> Decision:
    """Of two promotions at once, the loser judges again, against the new champion."""
    while True:
        verdict, used = judge(seen := alias.state())
        facts = {"evaluations": tuple(found.record.id for found in used), "user": user_name(), "flow_run": flow_run}
        try:
            return alias.record(seen, candidate, verdict, forced=forced, **facts)
        except AliasMovedError as error:
            log.info("%s Judging again.", error)
