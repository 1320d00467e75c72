"""The budget for false promotions: 5% for each set of examples, divided evenly among a number of decisions."""

import math
from collections.abc import Mapping
from fractions import Fraction

from keepbest.store.aliases import Charge

FALSE_PROMOTIONS = 0.05


def charge_for(charged: Mapping[str, Mapping[str, int]], examples: str, question: str, decisions: int) -> Charge | None:
    """None once it is spent. What was used under another number of `decisions` counts at the rate that it had."""
    asked = {**charged.get(examples, {}), question: decisions}
    rest = 1 - sum(Fraction(1, each) for each in asked.values())
    return (
        None
        if rest < 0
        else Charge(examples=examples, question=question, decisions=decisions, left=math.floor(rest * decisions))
    )


def remark(charged: Mapping[str, Mapping[str, int]], charge: Charge) -> str:
    if charged and charge.examples not in charged:
        return f"These examples are new, so a new budget of {charge.decisions:,} decisions begins."
    return f"{charge.left:,} of {charge.decisions:,} decisions on these examples are left."


def spent(alias: str) -> str:
    return (
        f"The budget of {alias} for decisions on these examples is spent, so no more is promoted by them. "
        "Give the split new examples, which begins a new budget, or decide by hand with --force."
    )
