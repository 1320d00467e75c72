"""Whether a challenger takes an alias, and what the decision costs of the alias's budget: pure functions."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from keepbest.errors import InputError, did_you_mean, listing
from keepbest.results.comparison import Comparison, Difference, by_slice
from keepbest.results.intervals import by_holm
from keepbest.results.wording import CODE_NAMES, interval, number
from keepbest.store.aliases import Charge, Standing, Verdict
from keepbest.store.ranking import cost
from keepbest.store.records import Mode

ONE_SIDE = 0.025  # The chance that a 95% interval lies wholly above the truth.
FALSE_PROMOTIONS = 0.05  # The chance that any decision of a whole budget promotes a model which is no better.


@dataclass(frozen=True)
class Rule:
    metric: str
    mode: Mode
    margin: float = 0
    floors: Mapping[str, tuple[float | None, float | None]] = field(default_factory=dict)  # (at least, at most)
    slices: Sequence[str] = ()
    decisions: int | None = None

    @property
    def sign(self) -> int:
        return -1 if self.mode == "min" else 1

    @property
    def chance(self) -> float:
        """The chance that one decision promotes a model which is no better."""
        return FALSE_PROMOTIONS / self.decisions if self.decisions else ONE_SIDE


def require_metrics(rule: Rule, metrics: Mapping[str, float]) -> None:
    for name in (rule.metric, *rule.floors):
        if name not in metrics:
            raise InputError(
                f'The promotion rule names "{name}", which the evaluation does not report.'
                f"{did_you_mean(name, metrics)} Its metrics: {listing(metrics)}. An alias keeps its rule until "
                "promote is given --config, or overrides such as metric=NAME mode=min or floors.NAME=null."
            )


def missed_floors(rule: Rule, metrics: Mapping[str, float]) -> dict[str, str]:
    """How, by metric. The rule's own metric must at least be finite, and one that is not reported misses nothing."""
    missed = {}
    if not math.isfinite(metrics.get(rule.metric, 0)):
        missed[rule.metric] = f"{rule.metric} is {metrics[rule.metric]}"
    for name, (least, most) in ((name, floor) for name, floor in rule.floors.items() if name in metrics):
        if least is not None and not metrics[name] >= least:
            missed.setdefault(name, f"{name} is {number(metrics[name])}, below the floor of {least:g}")
        elif most is not None and not metrics[name] <= most:
            missed.setdefault(name, f"{name} is {number(metrics[name])}, above the limit of {most:g}")
    return missed


def check_floors(rule: Rule, metrics: Mapping[str, float]) -> Verdict | None:
    """A refusal, if the challenger fails on its own scores."""
    require_metrics(rule, metrics)
    missed = missed_floors(rule, metrics)
    return (
        Verdict(promoted=False, reason=f"Its {'; its '.join(missed.values())}.", metric=rule.metric) if missed else None
    )


def with_champion(rule: Rule, verdict: Verdict, metrics: Mapping[str, float]) -> Verdict:
    """The champion's own scores, which matter most on a night when nothing is good enough to replace it."""
    missed, reason = missed_floors(rule, metrics), verdict.reason
    if missed:
        who = (
            "The former champion missed a floor" if verdict.promoted else "The champion stays, though it misses a floor"
        )
        reason += f" {who}: its {'; its '.join(missed.values())}."
    elif verdict.difference is None and (
        names := [name for name in {rule.metric: 0, **rule.floors} if name in metrics]
    ):
        reason += f" The champion has {' and '.join(f'{name} {number(metrics[name])}' for name in names)}."
    return verdict.but(reason=reason, champion=Standing(metrics=dict(metrics), missed_floors=tuple(missed)))


def decide_under_each(rule: Rule, comparisons: Iterable[Comparison]) -> tuple[Verdict, Comparison]:
    """The challenger must win them all. The answer is that of the champion's best showing among those that decide."""
    relevant = [found for found in comparisons if rule.metric in found.differences]
    if not relevant:
        raise InputError(f"The champion's recipe does not report {rule.metric}. Score both with one recipe=...")
    judged = [(decide(rule, found.differences[rule.metric]), found) for found in relevant]

    def lead(verdict: Verdict) -> float:
        return -cost(verdict.difference, rule.mode) if verdict.difference is not None else math.inf

    verdict, found = min(judged, key=lambda pair: (pair[0].promoted, lead(pair[0])))
    code = found.code[1]
    if verdict.promoted and rule.slices:
        verdict = _unless_a_slice_suffers(rule, verdict, sorted(relevant, key=lambda other: other is not found))
    if len(judged) == 1 and code == "current":
        return verdict.but(code=code), found
    unpaired = "" if found.paired else ", whose examples cannot be paired with the challenger's"
    others = "".join(
        f" With {CODE_NAMES[other.code[1]]}, it scores {number(other.differences[rule.metric].b)}."
        for other in relevant
        if other is not found
    )
    return verdict.but(
        code=code, reason=f"{verdict.reason} That is the champion's score with {CODE_NAMES[code]}{unpaired}.{others}"
    ), found


def decide(rule: Rule, difference: Difference | None) -> Verdict:
    """For a challenger that has passed the floors. `difference` is None if there is no champion yet."""
    if difference is None:
        return Verdict(promoted=True, reason="It is the first candidate, and meets the floors.", metric=rule.metric)
    found = f"{rule.metric} {number(difference.a)} against the champion's {number(difference.b)}"
    margin = f" by more than the margin of {rule.margin:g}" if rule.margin else ""
    bounds, evidence, gain = difference.interval, difference.evidence, rule.sign * difference.value
    if rule.decisions:
        bounds = evidence.bounds(rule.chance) if evidence else None
    is_worse, needed = False, None
    if not math.isfinite(difference.b):
        promoted, reason = True, f"{found}, which is not finite."
    elif bounds is not None:
        least, most = sorted(rule.sign * bound for bound in bounds)
        promoted, is_worse = least > rule.margin, most < 0
        named = f"the difference's {100 - 200 * rule.chance:.6g}% interval, {interval(bounds, signed=True)},"
        reason = f"{found}: {named} {'shows' if promoted else 'does not show'} it to be better{margin}."
        if evidence and not (promoted or is_worse or most < rule.margin):
            needed = evidence.examples_to_show(gain - rule.margin, rule.chance)
        reason += (
            " It is worse." if is_worse else f" It would take about {needed:,} examples to tell." if needed else ""
        )
    elif rule.decisions:
        promoted, reason = (
            False,
            f"{found}: the score has no interval, which promote.decisions needs. Give decisions=false and a margin.",
        )
    elif rule.margin:
        promoted = gain > rule.margin
        reason = f"{found}: it is {'' if promoted else 'not '}better{margin}. The score has no interval."
    else:
        promoted, reason = False, f"{found}: the score has no interval, so promoting needs a margin above 0."
    return Verdict(
        promoted=promoted,
        reason=reason,
        metric=rule.metric,
        difference=difference.value,
        interval=bounds,
        reading="better" if promoted else "worse" if is_worse else "cannot tell",
        examples_needed=needed,
    )


def check_slices(rule: Rule, verdict: Verdict, differences: Mapping[str, Difference]) -> Verdict:
    """For a challenger that has won overall. `differences` are by slice, over all the keys together."""
    chances = {
        name: one.evidence.chance_of_such_harm(rule.sign) if one.evidence else 1 for name, one in differences.items()
    }
    if not (worse := by_holm(chances, ONE_SIDE)):
        return verdict.but(reason=f"{verdict.reason} It is not surely worse on any of {len(differences)} slices.")
    worse.sort(key=lambda name: rule.sign * differences[name].value)
    named = (f"{name} ({number(differences[name].a)} against {number(differences[name].b)})" for name in worse)
    reason = f"It is surely worse on the slice {listing(named, 5)}. Overall, {verdict.reason}"
    return verdict.but(promoted=False, reason=reason, worse_slices=tuple(worse))


def _unless_a_slice_suffers(rule: Rule, verdict: Verdict, comparisons: Iterable[Comparison]) -> Verdict:
    for comparison in (one for one in comparisons if one.paired):
        found = {key: by_slice(comparison, key, rule.metric) for key in rule.slices}
        if None not in found.values():
            return check_slices(
                rule, verdict, {f"{key}={label}": one for key in found for label, one in (found[key] or {}).items()}
            )
    reason = (
        f"Its slices cannot be compared with the champion's by {rule.metric}. That takes the same examples, and a "
        f"metric whose inputs eval_step returns. Overall, {verdict.reason}"
    )
    return verdict.but(promoted=False, reason=reason)


def charge_for(charges: Sequence[Charge], question: str, decisions: int, now: float) -> Charge | None:
    """None once the year's budget is spent. A decision under another number of `decisions` counts at its own rate."""
    asked = {one.question: one.decisions for one in charges if one.counts_at(now)} | {question: decisions}
    rest = 1 - sum(Fraction(1, each) for each in asked.values())
    return (
        None
        if rest < 0
        else Charge(question=question, decisions=decisions, left=math.floor(rest * decisions), time=now)
    )


def spent(alias: str) -> str:
    """The reason for a rejection once the budget is spent."""
    return (
        f"The budget of {alias} for decisions is spent, so nothing is promoted until some are a year old. "
        "Decide by hand with --force, or do without a budget: decisions=false."
    )
