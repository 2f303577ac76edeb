"""Shares and their intervals, for sweeps and comparisons.

SciPy is imported only when an interval is asked for, so a replay and an image never need it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import msgspec

CONFIDENCE = 0.95
TAIL = (1 - CONFIDENCE) / 2


class Value(NamedTuple):
    #: Equal for values that rest on the same luck, such as one prompt and seed under several budgets.
    draw: Hashable
    value: int  # 0 or 1 for a share


Sample = Sequence[Value]


class Share(msgspec.Struct, frozen=True):
    """`count` of `total`, with Clopper and Pearson's interval. All three figures are None if `total` is 0."""

    count: int
    total: int
    share: float | None
    low: float | None
    high: float | None

    def __str__(self) -> str:
        if self.share is None or self.low is None or self.high is None:
            return "-"
        return f"{self.count} of {self.total}, {percent(self.share)} ({percent(self.low)} to {percent(self.high)})"


def share_of(count: int, total: int) -> Share:
    if not total:
        return Share(count, total, None, None, None)
    from scipy.stats import binomtest

    low, high = binomtest(count, total).proportion_ci(CONFIDENCE, method="exact")
    return Share(count, total, count / total, float(low), float(high))


def share_in(sample: Sample) -> Share:
    """As `share_of`, with an interval as wide as if the values of a draw always agreed."""
    count, total = sum(each.value for each in sample), len(sample)
    if not total:
        return Share(0, 0, None, None, None)
    from scipy.stats import beta

    size = effective_size(sample)
    hits = size * count / total
    low = beta.ppf(TAIL, hits, size - hits + 1) if count else 0
    high = beta.isf(TAIL, hits + 1, size - hits) if count < total else 1
    return Share(count, total, count / total, float(low), float(high))


def effective_size(sample: Sample) -> float:
    """Kish's: the number of draws if all are as large, and less if a few hold most values."""
    sizes = Counter(each.draw for each in sample).values()
    return len(sample) ** 2 / sum(size * size for size in sizes)


def rate_ruled_out(total: int) -> float:
    """Any rate above this would very likely have shown at least once in `total` independent tries."""
    from scipy.stats import binomtest

    return float(binomtest(0, total, alternative="less").proportion_ci(CONFIDENCE, method="exact").high)


def percent(share: float) -> str:
    """Never rounds a share to 0% or 100% that is not."""
    for decimals in range(0 if share >= 0.095 or not share else 1, 6):
        text = f"{share:.{decimals}%}"
        if share in (0, 1) or float(text[:-1]) not in (0, 100):
            break
    return text
