"""95% intervals. They describe the luck of which examples are in the split, not the luck of training."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

from keepbest.store.evaluations import Interval

Scored = tuple[np.ndarray, np.ndarray | None]  # Each example's value, and what it counts for in a ratio of sums.

_Z = 1.959963984540054


def mean_interval(values: np.ndarray, counts: np.ndarray | None = None) -> Interval | None:
    """Wilson's for a proportion; else Student's, with the delta method for a ratio of sums."""
    size = len(values)
    if counts is None and size and is_binary(values):
        share = float(values.mean())
        centre = (share + _Z**2 / (2 * size)) / (1 + _Z**2 / size)
        half = _Z * math.sqrt(share * (1 - share) / size + _Z**2 / (4 * size**2)) / (1 + _Z**2 / size)
        return max(0.0, min(centre - half, share)), min(1.0, max(centre + half, share))
    return _student(*linearised(values, counts))


def difference_interval(first: Scored, second: Scored) -> Interval | None:
    """Of the first mean less the second, each given as (values, counts) on the same examples in the same order."""
    if first[1] is None and second[1] is None and is_binary(first[0]) and is_binary(second[0]):
        # Bonett and Price's: Student's is too bold where two classifiers disagree on only a few examples.
        size = len(first[0]) + 2
        gained, lost = ((np.count_nonzero(a > b) + 1) / size for a, b in ((first[0], second[0]), (second[0], first[0])))
        half = _Z * math.sqrt((gained + lost - (gained - lost) ** 2) / size)
        return max(-1.0, float(gained - lost - half)), min(1.0, float(gained - lost + half))
    (mean_a, terms_a), (mean_b, terms_b) = linearised(*first), linearised(*second)
    with np.errstate(all="ignore"):
        return _student(mean_a - mean_b, terms_a - terms_b)


def unpaired_interval(a: float, of_a: Interval | None, b: float, of_b: Interval | None) -> Interval | None:
    """Of a - b for independent samples, from each one's own interval (Zou and Donner's method)."""
    if of_a is None or of_b is None:
        return None
    return a - b - math.hypot(a - of_a[0], of_b[1] - b), a - b + math.hypot(of_a[1] - a, b - of_b[0])


def resample_count(examples: int) -> int:
    return 1000 if examples <= 10_000 else 200


def resample(examples: int, number: int) -> np.ndarray:
    """The rows of one bootstrap resample. They depend on nothing else, which is what pairs two evaluations."""
    return np.random.RandomState([examples, number]).randint(examples, size=examples)  # A stream that NumPy has frozen.


def percentile_interval(resampled: Sequence[float] | np.ndarray) -> Interval | None:
    values = np.asarray(resampled, np.float64)
    if not len(values) or not np.isfinite(values).all():
        return None
    low, high = np.quantile(values, [0.025, 0.975], method="weibull")
    return float(low), float(high)


def is_binary(values: np.ndarray) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def linearised(values: np.ndarray, counts: np.ndarray | None) -> tuple[float, np.ndarray]:
    """The mean, and each example's influence on it."""
    weights = np.ones_like(values) if counts is None else counts
    with np.errstate(all="ignore"):
        mean = values.sum() / weights.sum()
        return float(mean), (values - mean * weights) / weights.mean()


def _student(centre: float, terms: np.ndarray) -> Interval | None:
    if len(terms) < 2 or not np.isfinite(terms).all():
        return None
    half = float(stdtrit(len(terms) - 1, 0.975) * terms.std(ddof=1) / math.sqrt(len(terms)))
    return (centre - half, centre + half) if math.isfinite(half) else None
