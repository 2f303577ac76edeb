"""A study as one HTML page. Places in a plot are percentages from its top left, so that it fits any width."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from markupsafe import Markup

from markertrace.studies import pages
from markertrace.studies.budget import wording
from markertrace.studies.budget.accuracy import Accuracy
from markertrace.studies.budget.curve import Curve
from markertrace.studies.budget.study import Study, round_numbers

MAX_POINTS = 500
MAX_TICKS = 6


class Tick(NamedTuple):
    x: float
    label: str


class CurvePlot(NamedTuple):
    ticks: list[Tick]
    line: Markup
    band: Markup
    target_y: float
    suggested_x: float | None
    uncovered_x: float | None  # where the data ends, if that is inside the plot


class AccuracyPoint(NamedTuple):
    x: float
    y: float
    low_y: float
    high_y: float


class AccuracyPlot(NamedTuple):
    ticks: list[Tick]
    points: list[AccuracyPoint]


def render(study: Study) -> bytes:
    return pages.render(
        "budget/page.html.jinja",
        study=study,
        answer=wording.answer(study),
        interval=wording.interval,
        accounting=wording.accounting(study.sample),
        notes=list(wording.notes(study.sample)),
        curve=study.curve and _curve_plot(study, study.curve),
        accuracy=_accuracy_plot(study.sample.accuracy),
    )


def _curve_plot(study: Study, curve: Curve) -> CurvePlot:
    ticks = round_numbers(math.ceil(curve.longest * 1.1), MAX_TICKS)
    width = ticks[-1]
    end = width if curve.reach is None else min(curve.reach, width)

    def x_of(budget: int) -> float:
        return round(100 * budget / width, 2)

    budgets = sorted({*range(0, end, width // MAX_POINTS + 1), end, study.suggested or 0})
    estimates = curve.at(budgets)
    xs = list(map(x_of, budgets))
    shares = _stairs(xs, [each.forced_share for each in estimates])
    highs = _stairs(xs, [each.high for each in estimates])
    lows = _stairs(xs, [each.low for each in estimates])
    return CurvePlot(
        ticks=[Tick(x_of(budget), f"{budget:,}") for budget in ticks],
        line=_points(shares),
        band=_points([*highs, *reversed(lows)]),
        target_y=_y_of(study.target),
        suggested_x=None if study.suggested is None else x_of(study.suggested),
        uncovered_x=x_of(end) if end < width else None,
    )


def _accuracy_plot(accuracy: Sequence[Accuracy]) -> AccuracyPlot:
    """Budgets are evenly spaced, as a sweep's usually double, and as "none" has no place on a scale."""
    plot = AccuracyPlot([], [])
    labelled_every = math.ceil(len(accuracy) / MAX_TICKS)
    for number, each in enumerate(accuracy):
        x = round(100 * (number + 0.5) / len(accuracy), 2)
        plot.points.append(AccuracyPoint(x, _y_of(each.right.share), _y_of(each.right.low), _y_of(each.right.high)))
        if number % labelled_every == 0:
            plot.ticks.append(Tick(x, "none" if each.budget is None else f"{each.budget:,}"))
    return plot


def _y_of(share: float | None) -> float:
    assert share is not None, "only what the data covers is drawn"
    return round(100 * (1 - share), 2)


def _stairs(xs: Sequence[float], shares: Sequence[float | None]) -> list[tuple[float, float]]:
    """Each share holds until the next budget."""
    corners = []
    for x, next_x, share in zip(xs, [*xs[1:], xs[-1]], shares, strict=True):
        corners += [(x, _y_of(share)), (next_x, _y_of(share))]
    return corners


def _points(corners: Sequence[tuple[float, float]]) -> Markup:
    """Markup, as the frame shortens any other long text."""
    return Markup(" ".join(f"{x:g},{y:g}" for x, y in corners))
