"""False promotions over simulated years, and the gain that is still detected."""

from collections.abc import Iterable

import numpy as np

from keepbest.results.promotion import Rule, decide
from tests.support.simulation import KINDS, share_of_years_with_a_promotion

YEARS = 400


def promotions(kinds: Iterable[str] = KINDS) -> None:
    for kind in kinds:
        share = share_of_years_with_a_promotion(kind, YEARS, _examples(kind))
        gains = "; ".join(f"decisions {count}: {_detected(kind, count)}" for count in (None, 365))
        print(f"{kind}: {share:.1%} of {YEARS} years have a promotion. Detected 4 times in 5 with {gains}", flush=True)


def _detected(kind: str, decisions: int | None) -> str:
    low, high = 0.0, 1.5
    for _ in range(8):
        generator, advantage = np.random.default_rng(1), (low + high) / 2
        sets = [KINDS[kind](generator, _examples(kind)) for _ in range(200)]
        found = [examples.challenge(advantage) for examples in sets]
        share = np.mean([decide(Rule("m", sets[0].mode, decisions=decisions), one).promoted for one in found])
        low, high = (low, advantage) if share >= 0.8 else (advantage, high)
    return f"{np.mean([one.b for one in found]):.3f} to {np.mean([one.a for one in found]):.3f}"


def _examples(kind: str) -> int:
    return 300 if "AUROC" in kind or "NDCG" in kind else 1000
