"""The budget for false promotions, and the guard on slices."""

import numpy as np
import pytest
from scipy import stats

from keepbest.results import intervals, promotion
from keepbest.results.comparison import Difference
from keepbest.results.promotion import Rule, check_slices, decide
from keepbest.store.aliases import AliasState, Charge, Verdict
from tests.support import simulation

DAY = 86400


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*list(simulation.KINDS)[:4], *list(simulation.KINDS)[6:]])
def test_at_most_one_year_in_twenty_has_a_false_promotion(kind):
    assert simulation.share_of_years_with_a_promotion(kind, 60, 200) <= 0.05


@pytest.mark.slow
def test_without_a_budget_most_years_have_one():
    assert simulation.share_of_years_with_a_promotion("a skewed loss", 30, 200, decisions=None) > 0.5


@pytest.mark.parametrize("kind", [*list(simulation.KINDS)[:4], *list(simulation.KINDS)[6:]])
def test_a_much_better_model_is_still_promoted_and_a_much_worse_one_called_so(kind):
    examples = simulation.KINDS[kind](np.random.default_rng(0), 1000)
    rule = Rule("m", examples.mode, decisions=365)
    assert [decide(rule, examples.challenge(lead)).reading for lead in (1, 0, -1)] == ["better", "cannot tell", "worse"]


def test_the_examples_that_are_said_to_be_needed_do_tell_about_four_times_in_five():
    generator, rule = np.random.default_rng(0), Rule("m", "min", decisions=365)

    def decided(gaps):
        found = intervals.of_means((gaps, None), (np.zeros_like(gaps), None))
        return decide(rule, Difference(gaps.mean(), 0, None, found))

    needed = decided(stats.zscore(generator.normal(size=200), ddof=1) - 0.1).examples_needed
    assert 0.7 < np.mean([decided(generator.normal(-0.1, size=needed)).promoted for _ in range(300)]) < 0.9


def test_zeros_and_ones_need_the_exact_test_and_a_few_alike_examples_prove_nothing():
    def bounds(ours, chance):
        return intervals.of_means((np.array(ours, float), None), (np.zeros(len(ours)), None)).bounds(chance)

    assert bounds([1] * 12 + [0] * 2, 0.05 / 365)[0] <= 0 < bounds([1] * 14, 0.05 / 365)[0]
    assert bounds([0.5] * 5, 0.025)[0] == 0 < bounds([0.5] * 6, 0.025)[0]


def test_a_budget_is_spent_by_shares_and_a_repeated_question_is_free():
    spent = [Charge(question="a", decisions=2, time=0), Charge(question="b", decisions=4, time=100 * DAY)]
    assert promotion.charge_for(spent, "c", 8, 364 * DAY).left == 1
    assert promotion.charge_for(spent, "c", 2, 364 * DAY) is None
    assert promotion.charge_for(spent, "b", 4, 364 * DAY).left == 1
    assert promotion.charge_for(spent, "c", 2, 365 * DAY).left == 0


def test_a_decision_each_night_never_spends_the_budget_and_one_more_does():
    spent, times = [], np.arange(400) * DAY + np.random.default_rng(0).uniform(7200, 14400, 400)
    for night, time in enumerate(times):
        spent.append(promotion.charge_for(spent, str(night), 365, time))
    assert all(spent) and promotion.charge_for(spent, "by hand", 365, times[-1] + 1) is None


def test_what_format_2_charged_by_examples_still_counts():
    stored = {"charged": {"360-a": {"q1": 365, "q2": 365}, "361-b": {"q3": 2}}}
    holder = {"run": "first", "checkpoint": {"id": "a", "step": 1, "manifest": "m.json", "time": 0, "attempt": 1}}
    decision = {"action": "reject", "time": 9 * DAY, "candidate": holder, "verdict": {"promoted": False, "reason": ""}}
    spent = AliasState.model_validate(stored | {"decision": decision}).spent
    assert [promotion.charge_for(spent, "new", 365, day * DAY).left for day in (373, 374)] == [179, 364]


@pytest.mark.slow
@pytest.mark.parametrize("model", [simulation.accuracy, simulation.loss])
def test_twenty_slices_without_harm_block_at_most_5_in_100(model):
    """The worst case: on none of them is it any better."""
    generator, blocked = np.random.default_rng(0), 0
    for _ in range(300):
        slices = [simulation.Means(generator, size, model) for size in range(5, 205, 10)]
        differences = {str(number): one.challenge() for number, one in enumerate(slices)}
        blocked += not check_slices(Rule("m", slices[0].mode), Verdict(promoted=True, reason=""), differences).promoted
    print(f"{model.__name__}: blocked {blocked / 300:.1%}")
    assert blocked / 300 <= 0.05


def test_holm_steps_down():
    assert intervals.by_holm({"d": 0.02, "a": 0.004, "b": 0.008, "c": 0.013}, 0.025) == ["a", "b"]


def chance_of(harms):
    return intervals.of_means((harms, None), (np.zeros_like(harms), None)).chance_of_such_harm(-1)


def test_more_harm_never_makes_the_guard_on_a_slice_less_likely_to_fire():
    generator = np.random.default_rng(0)
    for _ in range(500):
        harms = generator.normal(generator.uniform(0, 1.5), size=generator.integers(3, 60))
        more = generator.lognormal(0, 3, len(harms)) * (generator.random(len(harms)) < generator.random())
        assert chance_of(harms + more) <= chance_of(harms) * (1 + 1e-6)
    assert chance_of(np.array([0.4, 0.5, -0.01] * 10 + [1e6])) < 1e-4 < chance_of(np.array([0.4, -0.4] * 15 + [1e6]))


def test_a_ratio_that_differs_only_in_its_counts_can_be_told():
    hits = np.tile([1.0, 0], 500)
    assert (
        intervals.of_means((hits, np.maximum(hits, np.arange(1000) < 40)), (hits, np.ones(1000))).bounds(1e-4)[0] > 0.3
    )
