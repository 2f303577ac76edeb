"""The curve and its band, against known truths."""

import numpy as np
import pytest
from scipy import stats

from markertrace.chance import share_of
from markertrace.studies.budget.curve import Curve, Estimate, Need, requests_needed

#: Reasoning lengths as a real model might have them: the median is 300, and the tail is long.
LENGTHS = stats.lognorm(0.8, scale=300)


def whole(*tokens, budget=None):
    return [Need(each, False, budget) for each in tokens]


def forced(budget, requests):
    return [Need(budget, True, budget)] * requests


def simulated(chance, requests, budgets):
    """A third also have a cap. A need is rounded up, so the true share at a budget is `LENGTHS.sf` there."""
    needs = np.ceil(LENGTHS.rvs(requests, random_state=chance)).astype(int)
    given = chance.choice(budgets, requests)
    limits = np.where(chance.random(requests) < 1 / 3, np.minimum(given, chance.integers(50, 1500, requests)), given)
    columns = needs.tolist(), limits.tolist(), given.tolist()
    return [Need(min(need, limit), need > limit, budget) for need, limit, budget in zip(*columns, strict=True)]


def test_a_forced_request_counts_up_to_its_budget_and_no_further():
    curve = Curve(whole(2, 6, 9, budget=10) + forced(4, 2) + forced(10, 1))

    shares = [each.forced_share for each in curve.at([1, 2, 4, 5, 6, 9, 10])]

    assert shares == pytest.approx([1, 5 / 6, 5 / 6, 5 / 6, 5 / 6 * 2 / 3, 5 / 6 / 3, 5 / 6 / 3])
    assert curve.at([11]) == [Estimate(11, None, None, None)]


def test_with_no_censoring_the_band_is_clopper_and_pearsons():
    tokens = [0, 3, 3, 3, 5, 8, 8, 13, 21, 21]

    for estimate in Curve(whole(*tokens)).at(range(25)):
        exact = share_of(sum(each > estimate.budget for each in tokens), len(tokens))
        assert (estimate.forced_share, estimate.low, estimate.high) == pytest.approx(
            (exact.share, exact.low, exact.high)
        )


def test_a_million_requests_lose_no_precision():
    (estimate,) = Curve(whole(5) + forced(10, 999_999)).at([10])

    exact = share_of(999_999, 1_000_000)
    assert (1 - estimate.low, 1 - estimate.high) == pytest.approx((1 - exact.low, 1 - exact.high), rel=1e-3)


def test_the_band_keeps_its_width_where_the_curve_is_0_or_1():
    (none_forced,) = Curve(whole(4, 5, 6)).at([100])
    (all_forced,) = Curve(forced(10, 3)).at([10])

    assert (none_forced.forced_share, none_forced.high) == pytest.approx((0, 0.7076), abs=1e-4)
    assert (all_forced.forced_share, all_forced.low) == pytest.approx((1, 0.2924), abs=1e-4)


def test_many_requests_under_a_tight_budget_do_not_vouch_for_a_roomy_one():
    curve = Curve(whole(*[5] * 500, budget=10) + forced(10, 500) + whole(12, 13, budget=100))

    covered, past = curve.at([100, 101])

    assert covered.forced_share == 0
    assert covered.high > 0.4
    assert past.forced_share is None
    assert curve.smallest_budget(0.05) is None


@pytest.mark.parametrize("target", [0.01, 0.05, 0.5])
def test_a_suggestion_takes_as_many_requests_as_is_said(target):
    needed = requests_needed(target)

    assert [Curve(whole(*[7] * count)).smallest_budget(target) for count in (needed - 1, needed)] == [None, 7]


def test_the_suggestion_is_the_first_budget_whose_upper_bound_meets_the_target():
    curve = Curve(simulated(np.random.default_rng(1), 400, [256, 2048]))

    suggested = curve.smallest_budget(0.1)

    *before, at_it = curve.at(range(suggested + 1))
    assert at_it.high <= 0.1 < min(each.high for each in before)
    assert before[-1].forced_share < 0.1


@pytest.mark.parametrize(("requests", "most"), [(30, 1), (400, 0.985)])
def test_the_intervals_cover_the_truth_about_95_times_in_100(requests, most):
    chance, budgets = np.random.default_rng(requests), [100, 256, 260, 500, 1000]
    covered, suggestions = {budget: [] for budget in budgets}, []
    for _ in range(500):
        curve = Curve(simulated(chance, requests, [256, 2048]))
        for each in curve.at(budgets):
            if each.forced_share is not None:
                covered[each.budget].append(each.low <= LENGTHS.sf(each.budget) <= each.high)
        suggestions.append(curve.smallest_budget(0.3))

    coverage = {budget: float(np.mean(hits)) for budget, hits in covered.items()}
    too_small = np.mean([budget is not None and LENGTHS.sf(budget) > 0.3 for budget in suggestions])
    assert all(0.93 <= share <= most for share in coverage.values()), coverage
    assert too_small <= 0.04
