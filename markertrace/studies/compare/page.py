"""A comparison as one page that has no script and loads nothing."""

from __future__ import annotations

from typing import NamedTuple

from markertrace.chance import Share
from markertrace.studies import pages
from markertrace.studies.compare import wording
from markertrace.studies.compare.comparison import Comparison
from markertrace.studies.compare.measures import Measure
from markertrace.studies.compare.pairs import worth_showing

MAX_PAIRS = 40


class Whisker(NamedTuple):
    """A figure and its interval, in percent of the axis."""

    at: float
    low: float
    high: float


def render(comparison: Comparison) -> bytes:
    unlike = worth_showing(comparison.pairs)
    return pages.render(
        "compare/comparison.html.jinja",
        comparison=comparison,
        shown_pairs=unlike[:MAX_PAIRS],
        unlike_pairs=len(unlike),
        whiskers=_whiskers,
        wording=wording,
    )


def _whiskers(measure: Measure) -> list[Whisker | None]:
    """A's and B's, on an axis from 0 to 100%, or for lengths to the highest figure."""
    figures = [
        (each.share if isinstance(each, Share) else each.median, each.low, each.high) for each in (measure.a, measure.b)
    ]
    end = max(1, *(value or 0 for figure in figures for value in figure))
    whiskers: list[Whisker | None] = []
    for at, low, high in figures:
        if at is None:
            whiskers.append(None)
        else:
            values = (at, at, at) if low is None or high is None else (at, low, high)
            whiskers.append(Whisker(*(round(100 * value / end, 1) for value in values)))
    return whiskers
