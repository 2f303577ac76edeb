"""The estimates and the suggestion, which the table, the JSON and the page all show."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from markertrace.studies.budget.curve import Curve, Estimate
from markertrace.studies.budget.sample import Sample

MAX_BUDGETS_RUN_SHOWN = 6


@dataclass(frozen=True)
class Study:
    sample: Sample
    curve: Curve | None  # None if no request can be used
    target: float
    suggested: int | None
    estimates: list[Estimate]

    def document(self) -> dict[str, object]:
        return {"estimates": msgspec.to_builtins(self.estimates), "suggested": self.suggested}


def study(sample: Sample, budgets: Sequence[int], target: float) -> Study:
    """With no `budgets`, some are chosen to show the whole curve."""
    if not sample.needs:
        return Study(sample, None, target, None, [Estimate(budget, None, None, None) for budget in budgets])
    curve = Curve(sample.needs)
    suggested = curve.smallest_budget(target)
    return Study(sample, curve, target, suggested, curve.at(budgets or _telling_budgets(sample, curve, suggested)))


def round_numbers(until: int, most: int) -> range:
    """From 0, in at most `most` steps of 1, 2 or 5 times a power of ten, up to the first that is at least `until`."""
    until = max(until, 1)
    power = 10 ** max(math.floor(math.log10(until / most)), 0)
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power * most >= until)
    return range(0, until + step, step)


def _telling_budgets(sample: Sample, curve: Curve, suggested: int | None) -> list[int]:
    rows = (record.row for each in sample.inputs for record in each.records)
    budgets_run = Counter(row.budget for row in rows if row.budget is not None)
    budgets = {budget for budget, _ in budgets_run.most_common(MAX_BUDGETS_RUN_SHOWN)}
    budgets |= {budget for budget in round_numbers(curve.longest, most=8) if 0 < budget < curve.longest}
    budgets.add(curve.longest)
    if suggested is not None:
        budgets.add(suggested)
    return sorted(budgets)
