"""Intervals: at 95%, and far out in the tail, where a budget or many slices put the question.

An interval describes the luck of which examples are in the split, not the luck of training. Its units are
examples, groups of them, or lots. Each unit has a term, its influence on the score, and their spread gives the error.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import bdtr, expit, logit, ndtri, stdtr, stdtrit

from keepbest.store.evaluations import Interval

Scored = tuple[np.ndarray, np.ndarray | None]  # Each example's value, and what it counts for in a ratio of sums.

# A whole-split metric is computed once for each lot, on half of them. Sums merge quickly, and lists do not.
LOTS_OF_SUMS, LOTS_OF_LISTS, FEWEST_LOTS = 255, 63, 15

_Z = 1.959963984540054


def mean_interval(
    values: np.ndarray, counts: np.ndarray | None = None, groups: np.ndarray | None = None
) -> Interval | None:
    """Wilson's for a proportion; else Student's, with the delta method for a ratio of sums."""
    share, terms = linearised(*by_group((values, counts), groups))
    if counts is not None or not len(values) or not is_binary(values):
        return student(share, terms)
    if len(terms) == len(values):
        return _wilson(share, len(values), _Z)
    if len(terms) < 2:
        return None
    # Korn and Graubard's way: groups count as the number of independent examples that would give their error.
    variance = float(terms.var(ddof=1)) / len(terms)
    size = min(share * (1 - share) / variance, len(values)) if variance > 1e-24 else len(terms)
    return _wilson(share, size, float(stdtrit(len(terms) - 1, 0.975)))


def by_group(scored: Scored, groups: np.ndarray | None) -> Scored:
    """Each group as one example."""
    if groups is None or (codes := np.unique(groups, return_inverse=True)[1]).max() + 1 == len(codes):
        return scored
    return np.bincount(codes, scored[0]), np.bincount(codes, scored[1]).astype(np.float64)


def difference_interval(first: Scored, second: Scored) -> Interval | None:
    """Of the first mean less the second, each given as (values, counts) on the same examples in the same order."""
    if (flipped := flips(first, second)) is not None:
        low, high = flips_interval(*flipped, len(first[0]), _Z)
        return max(-1.0, low), min(1.0, high)
    (mean_a, terms_a), (mean_b, terms_b) = linearised(*first), linearised(*second)
    with np.errstate(all="ignore"):
        return student(mean_a - mean_b, terms_a - terms_b)


def flips(first: Scored, second: Scored) -> tuple[int, int] | None:
    """For scores of 0 or 1: on how many examples only the first has a 1, and on how many only the second."""
    if not all(counts is None and is_binary(values) for values, counts in (first, second)):
        return None
    return int(np.count_nonzero(first[0] > second[0])), int(np.count_nonzero(second[0] > first[0]))


def flips_interval(wins: int, losses: int, examples: int, quantile: float) -> Interval:
    """Bonett and Price's interval. Student's is too bold where two classifiers disagree on only a few examples."""
    size = examples + 2
    gained, lost = (wins + 1) / size, (losses + 1) / size
    half = quantile * math.sqrt((gained + lost - (gained - lost) ** 2) / size)
    return gained - lost - half, gained - lost + half


def unpaired_interval(a: float, of_a: Interval | None, b: float, of_b: Interval | None) -> Interval | None:
    """Of a - b for independent samples, from each one's own interval (Zou and Donner's method)."""
    if of_a is None or of_b is None:
        return None
    return a - b - math.hypot(a - of_a[0], of_b[1] - b), a - b + math.hypot(of_a[1] - a, b - of_b[0])


def halves(lots: int) -> np.ndarray:
    """For each resample, which lots it has. They are rows of a Hadamard matrix, so any two lots meet equally often.

    No example is drawn twice, which would confuse a metric that knows examples or queries by a number.
    """
    numbers = np.arange(1, 1 << lots.bit_length())
    return np.asarray(np.bitwise_count(numbers[:, None] & numbers[:lots]) % 2 == 0)


def terms_from_halves(score: float, resampled: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Each lot's influence, from the scores of the `halves` and the lots' sizes. For a mean it is `linearised`'s."""
    kept = halves(len(sizes))
    shares = kept @ sizes / sizes.sum()
    terms = (2 * kept.T - 1) @ (2 * shares * (resampled - score)) * len(sizes) / (len(kept) + 1)
    return np.asarray(terms - terms.mean())


def interval_of_terms(score: float, terms: np.ndarray, resampled: np.ndarray) -> Interval | None:
    """Student's. A score that stays between 0 and 1 in every resample is taken as a logit, as its errors are skewed."""
    plain, every = student(score, terms), np.append(resampled, score)
    if plain is None or every.min() < 0 or every.max() > 1:
        return plain
    if score in (0, 1):
        return _wilson(score, len(terms), _Z)
    half = (plain[1] - score) / (score * (1 - score))
    return min(float(expit(logit(score) - half)), score), max(float(expit(logit(score) + half)), score)


def _wilson(share: float, size: float, quantile: float) -> Interval:
    centre = (share + quantile**2 / (2 * size)) / (1 + quantile**2 / size)
    half = quantile * math.sqrt(share * (1 - share) / size + quantile**2 / (4 * size**2)) / (1 + quantile**2 / size)
    return max(0.0, min(centre - half, share)), min(1.0, max(centre + half, share))


def is_binary(values: np.ndarray) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def linearised(values: np.ndarray, counts: np.ndarray | None) -> tuple[float, np.ndarray]:
    """The mean, and each example's influence on it."""
    weights = np.ones_like(values) if counts is None else counts
    with np.errstate(all="ignore"):
        mean = values.sum() / weights.sum()
        return float(mean), (values - mean * weights) / weights.mean()


def student(centre: float, terms: np.ndarray) -> Interval | None:
    if len(terms) < 2 or not np.isfinite(terms).all():
        return None
    half = float(stdtrit(len(terms) - 1, 0.975) * terms.std(ddof=1) / math.sqrt(len(terms)))
    return (centre - half, centre + half) if math.isfinite(half) else None


@dataclass(frozen=True)
class Evidence:
    centre: float
    error: float  # The standard error.
    examples: int
    freedom: int
    skew: float = 0  # Of the estimate.
    flips: tuple[int, int] | None = None  # Of zeros and ones: how many examples were gained, and how many lost.
    differing: float = math.inf  # How many units differ at all.
    doubt: float = 0  # Two standard errors of the skew. A sample that looks too good has missed some of it.
    parts: np.ndarray | None = field(default=None, compare=False)  # Each unit's part in the difference.

    def bounds(self, chance: float) -> Interval:
        """The truth lies below the first with about this chance at most, and likewise above the second."""
        if self.flips is None:
            quantile = -float(stdtrit(self.freedom, chance))
            low = self.centre - self.error * max(quantile, _unskewed(quantile, self.skew - self.doubt))
            high = self.centre + self.error * max(quantile, _unskewed(quantile, -self.skew - self.doubt))
            # So few examples all fall the same way by luck too often, however alike they are.
            return (low, high) if 0.5**self.differing <= chance else (min(low, 0), max(high, 0))
        wins, losses = self.flips
        low, high = flips_interval(wins, losses, self.examples, -float(ndtri(chance)))
        # The interval is an approximation, so it may leave out 0 only where the exact sign test does too.
        is_sure = wins + losses > 0 and bdtr(min(wins, losses), wins + losses, 0.5) <= chance
        return (low, high) if is_sure else (min(low, 0), max(high, 0))

    def chance_of_such_harm(self, sign: int) -> float:
        """How often luck alone makes the difference times `sign` look this far below zero. More harm never raises it.

        One very bad example widens Student's interval by more than it moves it. So the harms are also tried capped
        at each of their values, and the strongest case counts: no lesser harm can then make a stronger one.
        """
        if self.flips is not None:
            helped, harmed = self.flips if sign > 0 else self.flips[::-1]
            return float(bdtr(helped, helped + harmed, 0.5)) if harmed else 1
        if self.parts is None:
            return float(stdtr(self.freedom, sign * self.centre / self.error)) if self.error else 1
        harms = -sign * self.parts
        score = _best_capped(harms) * math.sqrt(len(harms))
        # So few examples all fall the same way by luck too often, however alike they are.
        return max(float(stdtr(self.freedom, -score)), 0.5 ** int(np.count_nonzero(harms > 0)))

    def examples_to_show(self, gap: float, chance: float) -> int | None:
        """With how many a true gap of this size would show four times in five. Rounded, since it is a guess."""
        if not (gap and self.error):
            return None
        needed = self.examples * ((float(ndtri(0.8) - ndtri(chance)) * self.error) / gap) ** 2
        return int(float(f"{max(needed, 1.2 * self.examples):.2g}")) if needed < 1e12 else None


def of_means(first: Scored, second: Scored, examples: int | None = None) -> Evidence | None:
    """Each is (values, counts) on the same units in the same order. Groups need the number of their `examples`."""
    (mean_a, terms_a), (mean_b, terms_b) = linearised(*first), linearised(*second)
    with np.errstate(all="ignore"):
        if (found := of_terms(mean_a - mean_b, terms_a - terms_b, examples or len(terms_a))) is None:
            return None
    counts = [np.ones(len(terms_a)) if side[1] is None else side[1] for side in (first, second)]
    differing = int(np.count_nonzero((first[0] != second[0]) | (counts[0] != counts[1])))
    # With equal counts the plain differences have the sign of the ratios', and each depends on one unit alone.
    parts = first[0] - second[0] if np.array_equal(counts[0], counts[1]) else found.parts
    return replace(found, flips=flips(first, second), differing=differing, parts=parts)


def of_terms(centre: float, terms: np.ndarray, examples: int) -> Evidence | None:
    """Of a difference, from each unit's influence on it."""
    size = len(terms)
    if size < 2 or not math.isfinite(centre + (spread := float(terms.std(ddof=1)))):
        return None
    root, cubes = math.sqrt(size), _cubes(terms)
    skew, doubt = float(cubes.mean()) / root, 2 * float(cubes.std()) / size
    return Evidence(centre, spread / root, examples, size - 1, skew, None, size, doubt, terms + centre)


def of_interval(centre: float, interval: Interval | None, examples: int, units: int) -> Evidence | None:
    """Where only a 95% interval is known. Its longer side counts."""
    if interval is None or units < 2:
        return None
    return Evidence(centre, max(centre - interval[0], interval[1] - centre) / _Z, examples, units - 1)


def by_holm(chances: Mapping[str, float], chance: float) -> list[str]:
    """Those that are too unlikely to be luck, such that all are right but with this chance."""
    ordered = enumerate(sorted(chances, key=chances.__getitem__))
    return [
        name
        for _, name in itertools.takewhile(lambda one: chances[one[1]] <= chance / (len(chances) - one[0]), ordered)
    ]


def _best_capped(values: np.ndarray) -> float:
    """The greatest ratio of mean to spread that capping the values at any height gives, or 0."""
    ordered = np.sort(values.astype(np.float64))
    if ordered[0] > 0:
        return math.inf
    size, above = len(ordered), np.arange(len(ordered) - 1, 0, -1)
    with np.errstate(all="ignore"):
        sums, squares = np.cumsum(ordered)[:-1], np.cumsum(ordered**2)[:-1]
        # Between two neighbours, the best cap is the lower values' sum of squares over their sum.
        caps = np.clip(np.where(sums > 0, squares / sums, np.inf), ordered[:-1], ordered[1:])
        means = (sums + above * caps) / size
        spreads = np.sqrt(np.maximum(squares + above * caps**2 - size * means**2, 0) / (size - 1))
        return float(np.max(means / spreads, initial=0, where=means > 0))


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
