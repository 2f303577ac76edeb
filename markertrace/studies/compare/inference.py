"""Intervals and exact tests, for values that need not be independent.

Values that rest on the same luck belong to one draw: one prompt and seed under several budgets, say, or a greedy
request that was sent twenty times. Tests count draws, and intervals are as wide as if a draw's values always agreed.
"""

from __future__ import annotations

import statistics
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from msgspec import Struct
from scipy import stats

from markertrace.chance import TAIL, Sample, effective_size


class Median(Struct):
    """The interval is None for fewer than six draws, and the median too for none."""

    total: int
    median: float | None
    low: int | None
    high: int | None

    def __str__(self) -> str:
        if self.median is None:
            return "-"
        interval = "" if self.low is None else f" ({self.low:,} to {self.high:,})"
        return f"median {self.median:,.10g}{interval}, n={self.total:,}"


class Test(NamedTuple):
    p: float
    #: The p of the most lopsided result that so many draws could give.
    least_p: float
    b_is_higher: bool
    #: False if the test had nothing to weigh, and so could not have raised a false alarm.
    varies: bool


def median_in(sample: Sample) -> Median:
    """The interval lies between two of the values, and assumes nothing about their distribution."""
    values = sorted(each.value for each in sample)
    if not values:
        return Median(0, None, None, None)
    size = int(effective_size(sample))
    rank = int(stats.binom.ppf(TAIL, size, 0.5))
    if not rank:
        return Median(len(values), statistics.median(values), None, None)
    outside = (rank - 1) * len(values) // size
    return Median(len(values), statistics.median(values), values[outside], values[-1 - outside])


def paired_test(changes: Sample) -> Test:
    """The sign test on each draw's B less A. For a share, with one pair to a draw, that is McNemar's exact test."""
    means = _means_of_draws(changes)
    rises = sum(mean > 0 for mean in means)
    falls = sum(mean < 0 for mean in means)
    p = stats.binomtest(rises, rises + falls).pvalue if rises + falls else 1
    return Test(float(p), least_p=2 * 0.5 ** len(means), b_is_higher=rises > falls, varies=rises + falls > 0)


def unpaired_test(a: Sample, b: Sample) -> Test:
    """Fisher's exact test of how many draws of each side lie above a common cut. For a share, those are its hits.

    A rank test is more powerful, but its p is only approximate with ties, and a budget ties most lengths.
    """
    in_a, in_b = _means_of_draws(a), _means_of_draws(b)
    cut = _most_even_cut(sorted(in_a + in_b))
    upper_a = sum(mean >= cut for mean in in_a)
    upper_b = sum(mean >= cut for mean in in_b)
    return Test(
        p=float(stats.fisher_exact([[upper_a, len(in_a) - upper_a], [upper_b, len(in_b) - upper_b]]).pvalue),
        least_p=float(stats.fisher_exact([[len(in_a), 0], [0, len(in_b)]]).pvalue),
        b_is_higher=upper_b * len(in_a) > upper_a * len(in_b),
        varies=upper_a + upper_b < len(in_a) + len(in_b),
    )


def _most_even_cut(ordered: list[float]) -> float:
    """The value that has most nearly half of them below it. It ignores the sides, which keeps the test exact."""
    return min(dict.fromkeys(ordered), key=lambda value: abs(2 * bisect_left(ordered, value) - len(ordered)))


def _means_of_draws(sample: Sample) -> list[float]:
    draws: defaultdict[Hashable, list[int]] = defaultdict(list)
    for draw, value in sample:
        draws[draw].append(value)
    return [statistics.fmean(values) for values in draws.values()]
