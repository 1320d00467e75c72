"""Years of nightly decisions between simulated models, through the rule that `promote` uses."""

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


class Halved:
    """A whole-split metric of units that are dealt into lots by chance, as by their hashes."""

    mode = "max"

    def __init__(self, generator, size):
        self._generator, self._size = generator, size
        _, lots, self._sizes = np.unique(
            generator.integers(intervals.LOTS_OF_LISTS, size=size), return_inverse=True, return_counts=True
        )
        self._weights = np.vstack([np.ones(size), intervals.halves(len(self._sizes))[:, lots]]).T.astype(np.float32)
        self._theirs = self.estimate(0)

    def estimate(self, advantage=0):
        """The score, the lots' terms, and the scores of the halves."""
        score, *resampled = self._scores(advantage)
        return score, intervals.terms_from_halves(score, np.array(resampled), self._sizes), np.array(resampled)

    def challenge(self, advantage=0):
        (ours, our_terms, _), (theirs, their_terms, _) = self.estimate(advantage), self._theirs
        apart = our_terms - their_terms
        return Difference(
            ours, theirs, intervals.student(ours - theirs, apart), intervals.of_terms(ours - theirs, apart, self._size)
        )


class Auroc(Halved):
    def __init__(self, generator, size, positives=0.5):
        self._labels = np.arange(size) < positives * size
        self._shared = self._labels + 0.8 * generator.normal(size=size)
        super().__init__(generator, size)

    def _scores(self, advantage):
        order = np.argsort(
            self._shared + advantage * self._labels + 0.6 * self._generator.normal(size=len(self._labels))
        )
        positive, negative = self._weights[order[self._labels[order]]], self._weights[order[~self._labels[order]]]
        below = np.concatenate([np.zeros_like(negative[:1]), negative.cumsum(0)])
        pairs = (positive * below[np.cumsum(~self._labels[order])[self._labels[order]]]).sum(0)
        return pairs.astype(float) / (positive.sum(0) * below[-1])


class Ndcg(Halved):
    """Each query has one good document in ten, and some queries are harder than others."""

    def __init__(self, generator, size):
        self._shared = 0.8 * generator.normal(size=(size, 10))
        self._shared[:, 0] += 1.5 + generator.normal(size=size)
        super().__init__(generator, size)

    def by_query(self, advantage=0):
        scores = self._shared + 0.6 * self._generator.normal(size=self._shared.shape)
        return 1 / np.log2(2 + (scores[:, 1:] > scores[:, :1] + advantage).sum(1))

    def _scores(self, advantage):
        return self.by_query(advantage) @ self._weights / self._weights.sum(0, dtype=float)


class Patients:
    """Accuracy on ten rows a patient. Each model has its own luck with each patient."""

    mode = "max"

    def __init__(self, generator, size):
        self._generator, self.groups = generator, np.repeat(np.arange(size // 10), 10)
        self._difficulty = generator.normal(size=size // 10)
        self._theirs = intervals.by_group(self.rows(), self.groups)

    def rows(self, advantage=0):
        own = self._difficulty + 0.7 * self._generator.normal(size=len(self._difficulty))
        return accuracy(self._generator, own[self.groups] + advantage - 0.5)

    def challenge(self, advantage=0):
        ours = intervals.by_group(self.rows(advantage), self.groups)
        return Difference(
            mean(*ours),
            mean(*self._theirs),
            intervals.difference_interval(ours, self._theirs),
            intervals.of_means(ours, self._theirs, len(self.groups)),
        )


KINDS = {
    "accuracy": lambda generator, size: Means(generator, size, accuracy),
    "a skewed loss": lambda generator, size: Means(generator, size, loss),
    "loss per token": lambda generator, size: Means(generator, size, token_loss),
    "AUROC": Auroc,
    "a loss whose differences are skewed": lambda generator, size: Means(generator, size, loss, erratic_loss),
    "AUROC, with one positive in ten": lambda generator, size: Auroc(generator, size, 0.1),
    "NDCG by query": Ndcg,
    "accuracy with ten rows a patient": Patients,
}


def share_of_years_with_a_promotion(kind, years, size, decisions=365):
    generator, count = np.random.default_rng(0), 0
    for _ in range(years):
        examples = KINDS[kind](generator, size)
        rule = Rule("m", examples.mode, decisions=decisions)
        count += any(decide(rule, examples.challenge()).promoted for _ in range(365))
    return count / years
