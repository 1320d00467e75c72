"""Years of nightly decisions between simulated models, through the rule that `promote` uses."""

import functools

import numpy as np
from scipy.special import ndtr

from keepbest.results import intervals
from keepbest.results.comparison import Difference
from keepbest.results.promotion import Rule, decide


def accuracy(generator, difficulty):
    return (generator.random(len(difficulty)) < ndtr(2 + difficulty)).astype(float), None


def loss(generator, difficulty):
    return np.exp(0.5 * difficulty) * generator.gamma(4, 0.25, len(difficulty)), None


def token_loss(generator, difficulty, advantage=0):
    tokens = 1 + np.floor(60 * ndtr(difficulty))  # The longer examples are also the harder.
    return tokens * loss(generator, difficulty + advantage)[0], tokens


def erratic_loss(generator, difficulty):
    """As good as `loss` on average: better on most examples, and much worse on a few."""
    return np.exp(0.5 * difficulty) * generator.gamma(0.5, 2, len(difficulty)), None


def mean(values, counts):
    return values.sum() / (len(values) if counts is None else counts.sum())


class Means:
    """One set of examples, and a champion's scores on them."""

    def __init__(self, generator, size, champion, challenger=None):
        self._generator, self._difficulty = generator, generator.normal(size=size)
        self._challenger, self._theirs = challenger or champion, champion(generator, self._difficulty)
        self.mode = "max" if champion is accuracy else "min"

    def challenge(self, advantage=0):
        if self._challenger is token_loss:
            ours = token_loss(self._generator, self._difficulty, -advantage)
        else:
            ours = self._challenger(self._generator, self._difficulty + advantage * (1 if self.mode == "max" else -1))
        return Difference(
            mean(*ours),
            mean(*self._theirs),
            intervals.difference_interval(ours, self._theirs),
            intervals.of_means(ours, self._theirs),
        )


@functools.cache
def _weights(size):
    """How often each example counts: once, and then as in each resample."""
    counts = [np.bincount(intervals.resample(size, number), minlength=size) for number in range(200)]
    return np.stack([np.ones(size), *counts], 1).astype(np.float32)


class Auroc:
    mode = "max"

    def __init__(self, generator, size, positives=0.5):
        self._generator, self._labels = generator, np.arange(size) < positives * size
        self._shared = self._labels + 0.8 * generator.normal(size=size)
        self._weights = _weights(size)
        self._theirs = self._scores(0)

    def _scores(self, advantage):
        order = np.argsort(
            self._shared + advantage * self._labels + 0.6 * self._generator.normal(size=len(self._labels))
        )
        positive, negative = self._weights[order[self._labels[order]]], self._weights[order[~self._labels[order]]]
        below = np.concatenate([np.zeros((1, 201), np.float32), negative.cumsum(0)])
        pairs = (positive * below[np.cumsum(~self._labels[order])[self._labels[order]]]).sum(0)
        return pairs.astype(float) / (positive.sum(0) * below[-1])

    def challenge(self, advantage=0):
        gap = (ours := self._scores(advantage)) - self._theirs
        return Difference(
            ours[0],
            self._theirs[0],
            intervals.percentile_interval(gap[1:]) if advantage else None,
            intervals.of_resamples(gap[0], gap[1:], len(self._labels)),
        )


KINDS = {
    "accuracy": lambda generator, size: Means(generator, size, accuracy),
    "a skewed loss": lambda generator, size: Means(generator, size, loss),
    "loss per token": lambda generator, size: Means(generator, size, token_loss),
    "AUROC": Auroc,
    "a loss whose differences are skewed": lambda generator, size: Means(generator, size, loss, erratic_loss),
    "AUROC, with one positive in ten": lambda generator, size: Auroc(generator, size, 0.1),
}


def share_of_years_with_a_promotion(kind, years, size, decisions=365):
    generator, count = np.random.default_rng(0), 0
    for _ in range(years):
        examples = KINDS[kind](generator, size)
        rule = Rule("m", examples.mode, decisions=decisions)
        count += any(decide(rule, examples.challenge()).promoted for _ in range(365))
    return count / years
