"""How sure a difference is, far out in the tail, where a budget or many slices put the question."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr, ndtri, stdtrit

from keepbest.results.intervals import Scored, is_binary, linearised
from keepbest.store.evaluations import Interval


@dataclass(frozen=True)
class Evidence:
    centre: float
    error: float  # The standard error.
    examples: int
    freedom: int
    skew: float = 0  # Of the estimate.
    flips: tuple[int, int] | None = None  # Of zeros and ones: how many examples were gained, and how many lost.
    differing: float = math.inf  # How many examples differ at all.
    doubt: float = 0  # Two standard errors of the skew. A sample that looks too good has missed some of it.

    def bounds(self, chance: float) -> Interval:
        """The truth lies below the first with about this chance at most, and likewise above the second."""
        if self.flips is None:
            quantile = -float(stdtrit(self.freedom, chance))
            low = self.centre - self.error * max(quantile, _unskewed(quantile, self.skew - self.doubt))
            high = self.centre + self.error * max(quantile, _unskewed(quantile, -self.skew - self.doubt))
            # So few examples all fall the same way by luck too often, however alike they are.
            return (low, high) if 0.5**self.differing <= chance else (min(low, 0), max(high, 0))
        # Bonett and Price's interval, which may leave out 0 only where the exact sign test does.
        size, (wins, losses) = self.examples + 2, self.flips
        gained, lost = (wins + 1) / size, (losses + 1) / size
        half = -float(ndtri(chance)) * math.sqrt((gained + lost - (gained - lost) ** 2) / size)
        low, high = gained - lost - half, gained - lost + half
        is_sure = wins + losses > 0 and bdtr(min(wins, losses), wins + losses, 0.5) <= chance
        return (low, high) if is_sure else (min(low, 0), max(high, 0))

    def examples_to_show(self, gap: float, chance: float) -> int | None:
        """With how many a true gap of this size would show four times in five. Rounded, since it is a guess."""
        if not (gap and self.error):
            return None
        needed = self.examples * ((float(ndtri(0.8) - ndtri(chance)) * self.error) / gap) ** 2
        return int(float(f"{max(needed, 1.2 * self.examples):.2g}")) if needed < 1e12 else None


def of_means(first: Scored, second: Scored) -> Evidence | None:
    """Each is (values, counts) on the same examples in the same order."""
    (mean_a, terms_a), (mean_b, terms_b) = linearised(*first), linearised(*second)
    with np.errstate(all="ignore"):
        terms, size = terms_a - terms_b, len(terms_a)
        spread = float(terms.std(ddof=1)) if size > 1 else math.nan
    if not math.isfinite(spread):
        return None
    wins, losses = (int(np.count_nonzero(a > b)) for a, b in ((first[0], second[0]), (second[0], first[0])))
    are_flips = first[1] is None and second[1] is None and is_binary(first[0]) and is_binary(second[0])
    counts = [np.ones(size) if side[1] is None else side[1] for side in (first, second)]
    differing = int(np.count_nonzero((first[0] != second[0]) | (counts[0] != counts[1])))
    root, flips = math.sqrt(size), (wins, losses) if are_flips else None
    cubes = _cubes(terms)
    skew, doubt = float(cubes.mean()) / root, 2 * float(cubes.std()) / size
    return Evidence(mean_a - mean_b, spread / root, size, size - 1, skew, flips, differing, doubt)


def of_resamples(centre: float, resampled: np.ndarray, examples: int) -> Evidence | None:
    """The bootstrap gives the spread and the skew, which a few hundred resamples do well. Its tail is never read."""
    if min(len(resampled), examples) < 2 or not (np.isfinite(resampled).all() and math.isfinite(centre)):
        return None
    freedom = min(len(resampled), examples) - 1
    return Evidence(
        centre, float(resampled.std(ddof=1)), examples, freedom, float(_cubes(resampled).mean()), differing=examples
    )


def of_interval(centre: float, interval: Interval | None, examples: int) -> Evidence | None:
    """Where only a 95% interval is known. Its longer side counts."""
    if interval is None or examples < 2:
        return None
    return Evidence(
        centre, max(centre - interval[0], interval[1] - centre) / float(ndtri(0.975)), examples, examples - 1
    )


def surely_below_zero(evidence: dict[str, Evidence], sign: int, chance: float) -> list[str]:
    """Those whose difference times `sign` is, by Holm's method: all are right but with this chance."""
    found: list[str] = []
    while len(found) < len(evidence):
        each = chance / (len(evidence) - len(found))
        more = [name for name, one in evidence.items() if max(sign * bound for bound in one.bounds(each)) < 0]
        if len(more) <= len(found):
            break
        found = more
    return found


def _unskewed(quantile: float, skew: float) -> float:
    """The inverse of Hall's (1992) transformation, which takes the skew out of a studentised mean."""
    if abs(skew) < 1e-9:
        return quantile
    return 3 / skew * (math.cbrt(1 + skew * (quantile - skew / 6)) - 1)


def _cubes(values: np.ndarray) -> np.ndarray:
    """Each one's part in the skewness, which is their mean."""
    centred = values - values.mean()
    scaled = centred / (math.sqrt(float(np.mean(centred * centred))) or 1)
    return np.asarray(scaled * (scaled * scaled - 3))
