"""Moving an alias: by a comparison, by force, or back."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from keepbest.errors import InputError
from keepbest.planning import outcomes
from keepbest.planning.compare import Round, plan_comparison, score_side_by_side
from keepbest.planning.jobs import Overrides, find_checkpoint, storage_of
from keepbest.planning.rule import Terms, terms_for
from keepbest.planning.spec import CompareJob
from keepbest.results import promotion
from keepbest.results.comparison import Comparison, compare_each
from keepbest.results.promotion import Rule, check_floors, decide, decide_under_each
from keepbest.store.aliases import Alias, AliasMovedError, AliasState, Decision, Verdict
from keepbest.store.documents import checksum
from keepbest.store.evaluations import StoredEvaluation
from keepbest.store.location import open_storage
from keepbest.store.pins import pinned
from keepbest.store.records import FlowRun, shown
from keepbest.store.references import Reference, parse_reference
from keepbest.store.runs import StoredCheckpoint
from keepbest.system.provenance import user_name

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Challenge:
    """What deciding on one challenger takes, against an alias as it was `seen`."""

    terms: Terms
    checkpoints: list[StoredCheckpoint] = field(default_factory=list)
    job: CompareJob | None = None  # None where the answer needs no score.


def plan_challenge(
    challenger: StoredCheckpoint, alias: Alias, seen: AliasState, config: str | None, overrides: Overrides
) -> Challenge:
    terms = terms_for(challenger, alias, seen, config, overrides)
    if _without_scores(challenger, alias, seen):
        return Challenge(terms)
    checkpoints = [challenger, *([alias.checkpoint_of(seen.current)] if seen.current else [])]
    job = plan_comparison(checkpoints, config, terms.scoring, challenge=True)
    if seen.current and (reigning := checkpoints[1].start.as_of) and job.first.as_of and job.first.as_of < reigning:
        raise InputError(
            f"{alias} was trained on the data as of {shown(reigning)}, and a decision is never made on earlier data. "
            "Leave as_of out, or give a later one."
        )
    return Challenge(terms, checkpoints, job)


def challenge(
    challenger: StoredCheckpoint,
    alias: Alias,
    config: str | None,
    overrides: Overrides,
    run: outcomes.Runner,
    report: Callable[[StoredEvaluation], object],
    flow_run: FlowRun | None = None,
    *,
    dry_run: bool = False,
) -> Decision:
    """Score challenger and champion on the same examples, and record the verdict."""

    def judge(seen: AliasState) -> Decision:
        plan = plan_challenge(challenger, alias, seen, config, overrides)
        terms, facts = plan.terms, dict[str, Any]()
        if terms.note:
            log.warning("%s", terms.note)
        if plan.job is None:
            verdict = Verdict(promoted=False, reason=_without_scores(challenger, alias, seen))
        else:
            rounds = score_side_by_side(plan.checkpoints, plan.job, run)
            verdict, deciding = _verdict(terms.rule, alias, seen, rounds)
            used = {one.record.id: one for sides in rounds for side in sides for one in side.values()}
            facts = {"evaluations": tuple(used), "as_of": plan.job.first.as_of}
            if not dry_run:
                outcomes.report_decision(deciding.a if deciding else _main(rounds[0], 0), alias, verdict, deciding)
                for evaluation in reversed(used.values()):
                    report(evaluation)
        # An alias that nobody holds keeps no rule of a challenger that it has turned away.
        is_kept = terms.is_asked_for or verdict.promoted or seen.current is not None
        facts |= {"keeps_rule": is_kept, "user": user_name(), "flow_run": flow_run}
        return alias.decision(seen, challenger, verdict, rule=terms.block, **facts)

    with pinned(challenger):
        return judge(alias.state()) if dry_run else _settle(alias, challenger, judge)


def force(
    checkpoint: StoredCheckpoint, alias: Alias, flow_run: FlowRun | None = None, *, dry_run: bool = False
) -> Decision:
    def judge(seen: AliasState) -> Decision:
        held = _holds(checkpoint, seen) and seen.current is not None and seen.current.run == checkpoint.run.name
        verdict = Verdict(promoted=not held, reason=f"It already is {alias}." if held else "Forced.")
        return alias.decision(seen, checkpoint, verdict, forced=True, user=user_name(), flow_run=flow_run)

    return judge(alias.state()) if dry_run else _settle(alias, checkpoint, judge)


def alias_to_roll_back(ref: str, storage: str | None, config: str | None, name: str, forced: bool) -> Alias:
    if forced:
        raise InputError("Give --force or --rollback, not both.")
    reference = parse_reference(ref)
    if isinstance(reference, Reference):
        return Alias(open_storage(storage_of(storage, config)), reference.experiment, reference.alias or name)
    return Alias.beside(find_checkpoint(ref, storage), name)


def decision_json(alias: Alias, decision: Decision, *, dry_run: bool = False) -> dict[str, Any]:
    """`message` is what a notification says."""
    checkpoint, verdict = alias.checkpoint_of(decision.candidate), decision.verdict
    outcome = ("would become", "would not become") if dry_run else ("is now", "did not become")
    headline = f"{checkpoint} {outcome[not verdict.promoted]} {alias}."
    return decision.to_json() | {
        "alias": alias.name,
        "checkpoint": checkpoint.to_json(),
        "servable": checkpoint.start.recipe is not None,
        "dry_run": dry_run,
        "headline": headline,
        "message": f"{headline} {decision.explanation}",
    }


def _main(sides: Round, which: int) -> StoredEvaluation:
    return next(iter(sides[which].values()))


def _verdict(rule: Rule, alias: Alias, seen: AliasState, rounds: list[Round]) -> tuple[Verdict, Comparison | None]:
    """With the comparison that decided, if there is a champion. The challenger must win every round."""
    refusals = [check_floors(rule, _main(sides, 0).record.metrics) for sides in rounds]
    if seen.current is None:
        return refusals[0] or decide(rule, None), None
    if refusal := next(filter(None, refusals), None):
        verdict, which = refusal, refusals.index(refusal)
        try:
            deciding: Comparison | None = next(iter(compare_each(*rounds[which]).values()), None)
        except InputError:  # The floor has decided, whether or not the examples can be paired.
            deciding = None
    else:
        judged = [decide_under_each(rule, compare_each(*sides).values()) for sides in rounds]
        which = next((number for number, (one, _) in enumerate(judged) if not one.promoted), 0)
        verdict, deciding = judged[which]
    if len(rounds) > 1:
        whose = (
            "and it wins on both" if verdict.promoted else f"and that is on the {('challenger', 'champion')[which]}'s"
        )
        verdict = verdict.but(reason=f"{verdict.reason} The two runs choose other data, {whose}.")
    if not refusal:
        verdict = _charged(rule, alias, seen, verdict, rounds)
    return promotion.with_champion(rule, verdict, _main(rounds[-1], 1).record.metrics), deciding


def _charged(rule: Rule, alias: Alias, seen: AliasState, verdict: Verdict, rounds: list[Round]) -> Verdict:
    """Winning several rounds is no likelier by luck than winning one, so they are one decision."""
    if rule.decisions is None:
        return verdict
    records = [one.record for sides in rounds for side in sides for one in side.values()]
    scores = [(one.checkpoint.id, one.metrics.get(rule.metric)) for one in records]
    rounded = [(checkpoint, f"{score:.5g}" if score else score) for checkpoint, score in scores]
    question = checksum([repr((rounded, rule.metric, rule.mode, rule.decisions)).encode()])[:10]
    if (charge := promotion.charge_for(seen.spent, question, rule.decisions, time.time())) is None:
        reason = f"{promotion.spent(str(alias))} {verdict.reason}"
        return verdict.but(promoted=False, reason=reason, reading="cannot tell")
    left = f"{charge.left:,} of the year's {charge.decisions:,} decisions are left."
    return verdict.but(charge=charge, reason=f"{verdict.reason} {left}")


def _holds(checkpoint: StoredCheckpoint, seen: AliasState) -> bool:
    return seen.current is not None and seen.current.checkpoint.id == checkpoint.saved.id


def _without_scores(challenger: StoredCheckpoint, alias: Alias, seen: AliasState) -> str:
    """The reason for a refusal that no score could change."""
    if seen.current and _holds(challenger, seen):
        alias.checkpoint_of(seen.current)  # If its run was renamed, this says how to mend the alias.
        return f"It already is {alias}."
    return "It was rolled back, so only --force promotes it again." if challenger.saved.id in seen.rolled_back else ""


def _settle(alias: Alias, candidate: StoredCheckpoint, judge: Callable[[AliasState], Decision]) -> Decision:
    """Of two promotions at once, the loser judges again, against the new champion."""
    while True:
        decision = judge(seen := alias.state())
        try:
            return alias.record(seen, candidate, decision)
        except AliasMovedError as error:
            log.info("%s Judging again.", error)
