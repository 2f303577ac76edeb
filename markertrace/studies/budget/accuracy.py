"""Right answers at each budget that was run. They are counted, and never estimated."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from markertrace.chance import Share, share_of
from markertrace.studies.budget.inputs import BundledRequest, Record
from markertrace.studies.budget.needs import is_unknown


class Accuracy(NamedTuple):
    budget: int | None
    right: Share
    questions: frozenset[bytes]


def accuracy_by_budget(records: Iterable[Record]) -> list[Accuracy]:
    """An answer needs no verdict, so requests that the curve leaves out count here. No budget comes last."""
    groups: defaultdict[int | None, dict[object, BundledRequest]] = defaultdict(dict)
    roomiest_first = sorted(records, key=lambda record: record.room, reverse=True)
    for number, record in enumerate(roomiest_first):
        asked = record.asked
        if asked and asked.right_answer is not None:
            budget = asked.budget if is_unknown(record.row) else record.row.budget
            groups[budget].setdefault(asked.draw or number, asked)
    budgets = sorted(groups, key=lambda budget: (budget is None, budget))
    return [_accuracy(budget, list(groups[budget].values())) for budget in budgets]


def _accuracy(budget: int | None, group: list[BundledRequest]) -> Accuracy:
    right = sum(bool(asked.right_answer) for asked in group)
    return Accuracy(budget, share_of(right, len(group)), frozenset(asked.question for asked in group))
