"""By simulation, two samples of one distribution are called different no more often than the stated level."""

import dataclasses
import random

import pytest
from scipy import stats

from markertrace.chance import Value, share_in, share_of
from markertrace.studies.compare import inference
from markertrace.studies.compare.measures import LEVEL, Basis, measure_all
from markertrace.studies.compare.sides import Observation

FINDING_RATES = {"repeated_close": 0.2, "answer_cut": 0.02, "empty_answer": 0.5}


def side(rng, draws, budgets=(40,), scale=1.0):
    """In each draw the model wants one length, and it is sent under every budget, as a sweep sends one seed."""
    observations = []
    for draw in range(draws):
        wanted = int(scale * rng.lognormvariate(3.5, 0.8))
        findings = frozenset(code for code, rate in FINDING_RATES.items() if rng.random() < rate)
        is_right = rng.random() < 0.7
        for budget in budgets:
            is_known = rng.random() > 0.05
            outcome = "forced" if wanted >= budget else "sampled"
            fields = dict.fromkeys(field.name for field in dataclasses.fields(Observation))
            fields |= {"draw": draw, "findings": findings, "blind_to": frozenset(), "right_answer": is_right}
            fields["outcome"] = outcome if is_known else "unknown"
            fields["reasoning_tokens"] = min(wanted, budget) if is_known else None
            observations.append(Observation(**fields))
    return observations


def share_called_different(make_basis, trials):
    rng = random.Random(0)
    return sum(any(each.differs for each in measure_all(make_basis(rng))) for _ in range(trials)) / trials


SWEEP = (20, 30, 40, 60, 90, 140)
ALIKE = {
    "12 pairs": lambda rng: Basis(side(rng, 12), side(rng, 12), is_paired=True),
    "300 pairs": lambda rng: Basis(side(rng, 300), side(rng, 300), is_paired=True),
    "a sweep of 40 seeds": lambda rng: Basis(side(rng, 40, SWEEP), side(rng, 40, SWEEP), is_paired=True),
    "300 and 300": lambda rng: Basis(side(rng, 300), side(rng, 300), is_paired=False),
    "10 and 500, nearly all forced": lambda rng: Basis(side(rng, 10, (5,)), side(rng, 500, (5,)), is_paired=False),
    "sweeps of 20 and 60 seeds": lambda rng: Basis(side(rng, 20, SWEEP), side(rng, 60, SWEEP), is_paired=False),
}


@pytest.mark.slow
@pytest.mark.parametrize("design", ALIKE)
def test_false_alarms_stay_within_the_level(design):
    share = share_called_different(ALIKE[design], trials=1000)
    print(f"{design}: {share:.1%}")
    assert share <= LEVEL


def test_a_sweep_raises_few_false_alarms_and_would_raise_many_if_its_requests_counted_as_independent():
    def without_draws(rng):
        a, b, _ = ALIKE["a sweep of 40 seeds"](rng)
        return Basis(a, [dataclasses.replace(each, draw=number) for number, each in enumerate(b)], is_paired=True)

    assert share_called_different(ALIKE["a sweep of 40 seeds"], trials=60) <= LEVEL
    assert share_called_different(without_draws, trials=10) > 0.5


@pytest.mark.parametrize("is_paired", [True, False])
def test_twice_the_length_is_found(is_paired):
    def basis(rng):
        return Basis(side(rng, 100), side(rng, 100, scale=2), is_paired)

    assert share_called_different(basis, trials=10) >= 0.9


def independent(values):
    return [Value(draw, value) for draw, value in enumerate(values)]


def test_independent_values_get_the_textbook_figures():
    share, exact = share_in(independent([1] * 7 + [0] * 25)), share_of(7, 32)
    assert (share.low, share.high) == pytest.approx((exact.low, exact.high))
    lengths = range(0, 300, 10)
    median = inference.median_in(independent(lengths))
    assert (median.low, median.high) == tuple(stats.quantile_test(lengths).confidence_interval())
    assert inference.paired_test(independent([1] * 6 + [0] * 9)).p == pytest.approx(2 / 2**6)
    assert inference.unpaired_test(independent([0] * 4), independent([1] * 4)).p == pytest.approx(2 / 70)


def test_sending_the_same_draws_again_narrows_nothing():
    once = independent([1] * 7 + [0] * 25)
    assert share_in(once * 20).low == pytest.approx(share_in(once).low)
    assert inference.paired_test(once * 20) == inference.paired_test(once)
