"""Reasoning length against budget. Each row is scaled to its budget, so all rows share one budget line."""

from __future__ import annotations

import math
import statistics
from collections import Counter, defaultdict
from typing import NamedTuple

from markertrace.report.outcomes import RequestOutcome

#: How many requests had each budget, number of reasoning tokens and outcome.
Lengths = Counter[tuple[int | None, int, RequestOutcome]]
MAX_BUDGET_ROWS = 6
_BINS_TO_THE_BUDGET = 20
_BINS = 30
BUDGET_PERCENT = round(100 * _BINS_TO_THE_BUDGET / _BINS, 1)


class Mark(NamedTuple):
    outcome: RequestOutcome
    percent: float  # along the axis
    size: float
    crowded: bool  # another outcome has a mark at the same place
    requests: int


class BudgetRow(NamedTuple):
    budgets: tuple[int, int] | None  # the least and the greatest
    requests: int
    median: int
    longest: int
    marks: list[Mark]


def rows(lengths: Lengths) -> list[BudgetRow]:
    """Neighbouring budgets share a row where there are many. Requests with no budget come last."""
    budgets = sorted({budget for budget, _, _ in lengths if budget is not None})
    row_of: dict[int | None, int] = {None: MAX_BUDGET_ROWS}
    for place, budget in enumerate(budgets):
        row_of[budget] = place * MAX_BUDGET_ROWS // len(budgets)
    groups: defaultdict[int, Lengths] = defaultdict(Counter)
    for (their_budget, length, outcome), count in lengths.items():
        groups[row_of[their_budget]][their_budget, length, outcome] = count
    return [_row(groups[row]) for row in sorted(groups)]


def _row(lengths: Lengths) -> BudgetRow:
    budgets = [budget for budget, _, _ in lengths if budget is not None]
    return BudgetRow(
        budgets=(min(budgets), max(budgets)) if budgets else None,
        requests=lengths.total(),
        median=_median(lengths),
        longest=max(length for _, length, _ in lengths),
        marks=_marks(lengths),
    )


def _median(lengths: Lengths) -> int:
    by_length = Counter[int]()
    for (_, length, _), count in lengths.items():
        by_length[length] += count
    return statistics.median_low(by_length.elements())


def _marks(lengths: Lengths) -> list[Mark]:
    """The largest come first, so that they are drawn under the others."""
    bins: Counter[tuple[int, RequestOutcome]] = Counter()
    for (budget, length, outcome), count in lengths.items():
        if budget is not None:
            bins[_bin(length, budget), outcome] += count
    outcomes_at = Counter(place for place, _ in bins)
    most = max(bins.values(), default=0)
    marks = []
    for (place, outcome), count in bins.most_common():
        percent = round(100 * place / _BINS, 1)
        marks.append(Mark(outcome, percent, _size(count, most), crowded=outcomes_at[place] > 1, requests=count))
    return marks


def _size(count: int, most: int) -> float:
    """A mark's scale. Area follows the count within a row, but one request in thousands still shows."""
    largest = min(1 + 0.25 * math.log10(most), 1.8)
    return round(max(largest * math.sqrt(count / most), 0.5), 2)


def _bin(length: int, budget: int) -> int:
    """Where a length lies on the axis. It is rounded away from the line, so only the budget itself lies on it."""
    if length == budget:
        return _BINS_TO_THE_BUDGET
    if length < budget:
        return length * _BINS_TO_THE_BUDGET // budget
    if budget <= 0:
        return _BINS
    rounded_up = (length * _BINS_TO_THE_BUDGET + budget - 1) // budget
    return min(rounded_up, _BINS)
