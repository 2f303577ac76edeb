"""The forced share as a function of the budget, with its band.

The curve is Kaplan and Meier's. Greenwood's band, which comes with it, has no width where the curve is 0 or 1, so three
short requests would seem to prove a budget safe. The band here is the beta product interval, with each product
matched to one beta distribution by its mean and variance. With no censoring, it is Clopper and Pearson's.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from scipy import stats

from markertrace.chance import TAIL

Numbers = NDArray[np.float64]


class Need(NamedTuple):
    """What one request shows of the smallest budget that would not have forced it."""

    tokens: int
    #: The reasoning was cut short, so the request needed more than `tokens`.
    is_censored: bool
    #: The budget that it ran under.
    budget: int | None = None


class Estimate(msgspec.Struct, frozen=True):
    """All three figures are None for a budget that the data does not cover."""

    budget: int
    forced_share: float | None
    low: float | None
    high: float | None


class Curve:
    def __init__(self, needs: Sequence[Need]) -> None:
        """There must be at least one."""
        whole = np.sort([need.tokens for need in needs if not need.is_censored])
        censored = np.sort([need.tokens for need in needs if need.is_censored])
        self._whole, self._censored = whole, censored
        self._survival = stats.ecdf(stats.CensoredData(uncensored=whole, right=censored)).sf
        self.longest = max(need.tokens for need in needs)
        #: The largest budget that the data covers, or None if it covers all.
        self.reach = self._reach(needs)

        # Each step down multiplies the upper bound's distribution by Beta(went_on + 1, ended).
        self._steps, ended = np.unique(whole, return_counts=True)
        went_on = self._known_to_exceed(self._steps)
        mean, spread = _beta_moments(went_on + 1, ended)
        self._mean = np.concatenate([[1.0], np.cumprod(mean)])
        self._spread = np.concatenate([[0.0], np.cumsum(spread)])

    def at(self, budgets: Sequence[int]) -> list[Estimate]:
        points = np.array(budgets, dtype=float)
        columns = self._survival.evaluate(points).tolist(), self._low(points).tolist(), self._high(points).tolist()
        return [
            Estimate(budget, share, low, high) if self._covers(budget) else Estimate(budget, None, None, None)
            for budget, share, low, high in zip(budgets, *columns, strict=True)
        ]

    def smallest_budget(self, forced_share: float) -> int | None:
        """The first whose upper bound is at most `forced_share`. That bound moves only where the curve steps."""
        good_enough = self._steps[self._high(self._steps) <= forced_share]
        return int(good_enough[0]) if len(good_enough) else None

    def _covers(self, budget: int) -> bool:
        return self.reach is None or budget <= self.reach

    def _reach(self, needs: Sequence[Need]) -> int | None:
        if not len(self._censored):
            return None
        if self._censored[-1] == self.longest:
            return self.longest
        # The longest reasoning ended by itself, which speaks for all the room that such requests were given.
        budgets = {need.budget for need in needs if not need.is_censored and need.tokens > self._censored[-1]}
        return None if None in budgets else max(budget for budget in budgets if budget is not None)

    def _known_to_exceed(self, budgets: Numbers) -> Numbers:
        whole = len(self._whole) - np.searchsorted(self._whole, budgets, side="right")
        censored = len(self._censored) - np.searchsorted(self._censored, budgets, side="left")
        return np.asarray(whole + censored, dtype=float)

    def _high(self, budgets: Numbers) -> Numbers:
        steps_passed = np.searchsorted(self._steps, budgets, side="right")
        high, known = np.ones(len(budgets)), steps_passed > 0
        high[known] = _quantile(1 - TAIL, self._mean[steps_passed[known]], self._spread[steps_passed[known]])
        return high

    def _low(self, budgets: Numbers) -> Numbers:
        """It allows for one more step than was seen."""
        went_on = self._known_to_exceed(budgets)
        low, known = np.zeros(len(budgets)), went_on > 0
        steps_passed = np.searchsorted(self._steps, budgets[known], side="right")
        mean, spread = _beta_moments(went_on[known], 1)
        low[known] = _quantile(TAIL, self._mean[steps_passed] * mean, self._spread[steps_passed] + spread)
        return low


def requests_needed(forced_share: float) -> int:
    """The fewest that can bring the upper bound down to `forced_share`, which takes none of them forced."""
    return math.ceil(math.log(TAIL) / math.log1p(-forced_share))


def _beta_moments(a: Numbers, b: NDArray[np.intp] | int) -> tuple[Numbers, Numbers]:
    """The mean, and log(1 + variance / mean²). In a product of independent factors, the latter adds up."""
    return a / (a + b), np.log1p(b / (a * (a + b + 1)))


def _quantile(level: float, mean: Numbers, spread: Numbers) -> Numbers:
    """Of the beta distribution with these moments."""
    size = (1 - mean) / (mean * np.expm1(spread)) - 1
    return np.asarray(stats.beta.ppf(level, mean * size, (1 - mean) * size))
