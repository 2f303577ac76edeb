"""Reasoning length against budget. Each row is scaled to its budget, so all rows share one budget line."""

from __future__ import annotations

import math
from collections import Counter
from itertools import accumulate
from typing import NamedTuple

from markertrace.report.schema import Outcome

#: Budget, reasoning tokens and outcome -> requests.
Lengths = Counter[tuple[int | None, int, Outcome]]
MOST_ROWS = 6
_BINS_TO_THE_BUDGET, _BINS = 20, 30
BUDGET_PERCENT = round(100 * _BINS_TO_THE_BUDGET / _BINS, 1)


class Mark(NamedTuple):
    outcome: Outcome
    percent: float  # along the axis
    size: float
    crowded: bool  # another outcome has a mark at the same place
    requests: int


class Row(NamedTuple):
    budgets: tuple[int, int] | None  # the least and the greatest
    requests: int
    median: int
    longest: int
    marks: list[Mark]


def rows(lengths: Lengths) -> list[Row]:
    budgets = sorted({budget for budget, _, _ in lengths if budget is not None})
    row_of = {budget: place * MOST_ROWS // len(budgets) for place, budget in enumerate(budgets)}
    groups: dict[int, Lengths] = {}
    for key, count in lengths.items():
        groups.setdefault(MOST_ROWS if key[0] is None else row_of[key[0]], Counter())[key] = count
    return [_row(groups[place]) for place in sorted(groups)]


def _row(lengths: Lengths) -> Row:
    bins: Counter[tuple[int, Outcome]] = Counter()
    for (budget, length, outcome), count in lengths.items():
        if budget is not None:
            bins[_bin(length, budget), outcome] += count
    outcomes = Counter(place for place, _ in bins)
    marks = [
        Mark(outcome, round(100 * place / _BINS, 1), _size(count, max(bins.values())), outcomes[place] > 1, count)
        for (place, outcome), count in bins.most_common()
    ]
    ordered = sorted((length, count) for (_, length, _), count in lengths.items())
    total = lengths.total()
    so_far = accumulate(count for _, count in ordered)
    median = next(length for (length, _), seen in zip(ordered, so_far, strict=True) if 2 * seen >= total)
    budgets = [budget for budget, _, _ in lengths if budget is not None]
    return Row((min(budgets), max(budgets)) if budgets else None, total, median, ordered[-1][0], marks)


def _size(count: int, most: int) -> float:
    """Area follows the count within a row, but one request in thousands still shows."""
    largest = min(1 + 0.25 * math.log10(most), 1.8)
    return round(max(largest * math.sqrt(count / most), 0.5), 2)


def _bin(length: int, budget: int) -> int:
    """Rounded away from the line, so that only a length equal to its budget lies on it."""
    if length == budget:
        return _BINS_TO_THE_BUDGET
    if length < budget:
        return length * _BINS_TO_THE_BUDGET // budget
    return min(-(-length * _BINS_TO_THE_BUDGET // budget), _BINS) if budget > 0 else _BINS
