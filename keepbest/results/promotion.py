"""Whether a challenger takes an alias: a pure function of scores and a rule."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from keepbest.errors import InputError, did_you_mean, listing
from keepbest.results.comparison import CODE_NAMES, Comparison, Difference
from keepbest.results.wording import interval, number
from keepbest.store.aliases import Verdict
from keepbest.store.ranking import cost
from keepbest.store.records import Mode


@dataclass(frozen=True)
class Rule:
    metric: str
    mode: Mode
    margin: float = 0
    floors: Mapping[str, tuple[float | None, float | None]] = field(default_factory=dict)  # (at least, at most)


def check_floors(rule: Rule, metrics: Mapping[str, float]) -> Verdict | None:
    """A refusal, if the challenger fails on its own scores."""
    for name in (rule.metric, *rule.floors):
        if name not in metrics:
            raise InputError(
                f'The promotion rule names "{name}", which the evaluation does not report.'
                f"{did_you_mean(name, metrics)} Its metrics: {listing(metrics)}."
            )
    if not math.isfinite(metrics[rule.metric]):
        return Verdict(promoted=False, reason=f"Its {rule.metric} is {metrics[rule.metric]}.", metric=rule.metric)
    for name, (least, most) in rule.floors.items():
        if least is not None and not metrics[name] >= least:
            return Verdict(
                promoted=False, reason=f"Its {name} is {number(metrics[name])}, below the floor of {least:g}."
            )
        if most is not None and not metrics[name] <= most:
            return Verdict(
                promoted=False, reason=f"Its {name} is {number(metrics[name])}, above the limit of {most:g}."
            )
    return None


def decide_under_each(rule: Rule, comparisons: Iterable[Comparison]) -> Verdict:
    """The challenger must win them all. The answer is that of the champion's best showing among those that decide."""
    relevant = [found for found in comparisons if rule.metric in found.differences]
    if not relevant:
        raise InputError(f"The champion's recipe does not report {rule.metric}. Score both with one recipe=...")
    judged = [(decide(rule, found.differences[rule.metric]), found) for found in relevant]

    def lead(verdict: Verdict) -> float:
        return -cost(verdict.difference, rule.mode) if verdict.difference is not None else math.inf

    verdict, found = min(judged, key=lambda pair: (pair[0].promoted, lead(pair[0])))
    code = found.code[1]
    if len(judged) == 1 and code == "current":
        return verdict.but(code=code)
    unpaired = "" if found.paired else ", whose examples cannot be paired with the challenger's"
    others = "".join(
        f" With {CODE_NAMES[other.code[1]]}, it scores {number(other.differences[rule.metric].b)}."
        for other in relevant
        if other is not found
    )
    return verdict.but(
        code=code, reason=f"{verdict.reason} That is the champion's score with {CODE_NAMES[code]}{unpaired}.{others}"
    )


def decide(rule: Rule, difference: Difference | None) -> Verdict:
    """For a challenger that has passed the floors. `difference` is None if there is no champion yet."""
    if difference is None:
        return Verdict(promoted=True, reason="It is the first candidate, and meets the floors.", metric=rule.metric)
    sign = -1 if rule.mode == "min" else 1
    found = f"{rule.metric} {number(difference.a)} against the champion's {number(difference.b)}"
    margin = f" by more than the margin of {rule.margin:g}" if rule.margin else ""
    if not math.isfinite(difference.b):
        promoted, reason = True, f"{found}, which is not finite."
    elif difference.interval is not None:
        promoted = min(sign * bound for bound in difference.interval) > rule.margin
        bounds = f"the difference's 95% interval, {interval(difference.interval, signed=True)},"
        reason = f"{found}: {bounds} {'shows' if promoted else 'does not show'} it to be better{margin}."
    elif rule.margin:
        promoted = sign * difference.value > rule.margin
        reason = f"{found}: it is {'' if promoted else 'not '}better{margin}. The score has no interval."
    else:
        promoted, reason = False, f"{found}: the score has no interval, so promoting needs a margin above 0."
    return Verdict(
        promoted=promoted, reason=reason, metric=rule.metric, difference=difference.value, interval=difference.interval
    )
