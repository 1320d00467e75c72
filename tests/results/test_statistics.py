"""Seeded simulations: intervals cover the truth, and noise is seldom promoted."""

import math

import numpy as np
import pytest
from scipy import stats

from keepbest.errors import InputError
from keepbest.results import intervals
from keepbest.results.comparison import Difference
from keepbest.results.promotion import Rule, check_floors, decide
from tests.support.simulation import Auroc, Ndcg, Patients, accuracy, loss, mean, token_loss

EXAMPLES = 360


@pytest.mark.parametrize("model", [accuracy, loss, token_loss])
def test_intervals_cover_the_truth_about_95_times_in_100(model):
    generator = np.random.default_rng(0)
    truth = mean(*model(generator, generator.normal(size=2_000_000)))
    found = [intervals.mean_interval(*model(generator, generator.normal(size=EXAMPLES))) for _ in range(3000)]
    print(f"{model.__name__}: covered {(share := np.mean([low <= truth <= high for low, high in found])):.1%}")
    assert 0.93 <= share <= 0.97


def promoted_share(model, mode, advantage, trials):
    generator, count = np.random.default_rng(1), 0
    for _ in range(trials):
        difficulty = generator.normal(size=EXAMPLES)
        ours, theirs = model(generator, difficulty + advantage), model(generator, difficulty)
        count += decide(
            Rule("m", mode), Difference(mean(*ours), mean(*theirs), intervals.difference_interval(ours, theirs))
        ).promoted
    return count / trials


@pytest.mark.parametrize(
    ("model", "mode", "better"), [(accuracy, "max", 0.8), (loss, "min", -0.4), (token_loss, "min", -0.6)]
)
def test_an_equally_good_model_is_promoted_at_most_5_times_in_100_and_a_better_one_mostly(model, mode, better):
    print(f"{model.__name__}: promoted {(share := promoted_share(model, mode, 0, 3000)):.1%}")
    assert share <= 0.05
    assert promoted_share(model, mode, better, 200) > 0.8


def covered(name, found, truth):
    print(f"{name}: covered {(share := np.mean([low <= truth <= high for low, high in found])):.1%}")
    return share


def test_intervals_by_patient_cover_the_truth_where_those_by_row_do_not():
    generator = np.random.default_rng(0)
    truth = Patients(generator, 3_000_000).rows()[0].mean()
    splits = [(one.rows()[0], one.groups) for one in (Patients(generator, 1000) for _ in range(3000))]
    assert 0.93 <= covered("by patient", [intervals.mean_interval(x, None, by) for x, by in splits], truth) <= 0.97
    assert covered("by row", [intervals.mean_interval(x) for x, _ in splits], truth) < 0.8


@pytest.mark.parametrize(("kind", "size"), [(Auroc, 150), (Ndcg, 100)])
def test_intervals_from_halves_cover_the_truth_and_seldom_promote_noise(kind, size):
    generator = np.random.default_rng(2)
    truth = stats.norm.cdf(1 / math.sqrt(2)) if kind is Auroc else Ndcg(generator, 200_000).by_query().mean()
    splits = [kind(generator, size) for _ in range(3000)]
    assert (
        0.93 <= covered(kind.__name__, [intervals.interval_of_terms(*one.estimate()) for one in splits], truth) <= 0.97
    )
    print(f"promoted {(share := np.mean([decide(Rule('m', 'max'), one.challenge()).promoted for one in splits])):.1%}")
    assert share <= 0.04


@pytest.mark.parametrize("lots", [2, 3, 16, 40, 63])
def test_the_halves_of_a_mean_give_exactly_the_terms_of_its_lots(lots):
    generator = np.random.default_rng(lots)
    sizes = generator.integers(1, 9, lots).astype(float)
    sums, kept = generator.normal(size=lots) * sizes, intervals.halves(lots)
    score, expected = intervals.linearised(sums, sizes)
    resampled = kept @ sums / np.maximum(kept @ sizes, 1)
    assert intervals.terms_from_halves(score, resampled, sizes) == pytest.approx(expected)


def test_intervals_agree_with_scipy_and_are_absent_where_they_would_mean_nothing():
    values = np.random.default_rng(3).random(40)
    wilson = stats.binomtest(int((values > 0.3).sum()), 40).proportion_ci(method="wilson")
    assert intervals.mean_interval(values) == pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()))
    assert intervals.mean_interval((values > 0.3).astype(float)) == pytest.approx(tuple(wilson))
    assert intervals.mean_interval(values[:1]) is intervals.mean_interval(np.array([0.5, math.nan])) is None


@pytest.mark.parametrize(
    ("rule", "difference", "promoted", "reason"),
    [
        (Rule("m", "min"), None, True, "first candidate"),
        (Rule("m", "min"), Difference(1, 2, (-1.5, -0.5)), True, "shows it to be better"),
        (Rule("m", "max"), Difference(1, 2, (-1.5, -0.5)), False, "does not show"),
        (Rule("m", "min"), Difference(1, 2, (-2.1, 0.1)), False, "does not show"),
        (Rule("m", "min"), Difference(1, 1, (0, 0)), False, "does not show"),
        (Rule("m", "min", 0.6), Difference(1, 2, (-1.5, -0.5)), False, "margin of 0.6"),
        (Rule("m", "min"), Difference(1, 2, None), False, "needs a margin"),
        (Rule("m", "min", 0.5), Difference(1, 2, None), True, "has no interval"),
        (Rule("m", "min", 1.5), Difference(1, 2, None), False, "not better"),
        (Rule("m", "min"), Difference(1, math.nan, None), True, "not finite"),
    ],
)
def test_the_rule(rule, difference, promoted, reason):
    verdict = decide(rule, difference)
    assert verdict.promoted == promoted and reason in verdict.reason


def test_floors():
    rule = Rule("m", "min", floors={"f1": (0.9, None), "bias": (None, 0.1)})
    good = {"m": 1.0, "f1": 0.9, "bias": 0.1}
    assert check_floors(rule, good) is None
    for name, value in [("m", math.nan), ("f1", 0.89), ("f1", math.nan), ("bias", 0.2)]:
        assert name in check_floors(rule, good | {name: value}).reason
    with pytest.raises(InputError, match=r'names "f1".*Its metrics: m, bias'):
        check_floors(rule, {"m": 1, "bias": 0})
