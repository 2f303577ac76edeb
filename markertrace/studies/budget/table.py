"""A study as text for the terminal, with the answer first."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from markertrace.chance import percent
from markertrace.studies.budget import wording
from markertrace.studies.budget.sample import Sample
from markertrace.studies.budget.study import Study
from markertrace.text import printable

WIDTH = 100


def render(study: Study) -> str:
    answer = "\n".join(map(_wrapped, wording.answer(study)))
    parts = [answer, "\n".join(_estimates(study)), "\n".join(_accuracy(study.sample)), render_basis(study.sample)]
    return "\n\n".join(filter(None, parts))


def render_basis(sample: Sample) -> str:
    """What the figures rest on."""
    lines = ["Requests"]
    for total, heading, parts in wording.accounting(sample):
        lines.append(f"{total:>8,}  {heading}")
        lines += [f"{number:>12,}  {label}" for number, label in parts]
    notes = [_wrapped(f"Note: {note}") for note in wording.notes(sample)]
    return "\n".join([*lines, "", *notes]).rstrip()


def _estimates(study: Study) -> Iterator[str]:
    if study.estimates:
        yield f"{'Budget':>8}  {'Forced':>7}  95% interval"
    for estimate in study.estimates:
        share = "-" if estimate.forced_share is None else percent(estimate.forced_share)
        mark = "  (suggested)" if estimate.budget == study.suggested else ""
        yield f"{estimate.budget:>8,}  {share:>7}  {wording.interval(estimate)}{mark}"


def _accuracy(sample: Sample) -> Iterator[str]:
    if sample.accuracy:
        yield f"{'Budget':>8}  Right answers (95% interval)"
    for each in sample.accuracy:
        budget = "none" if each.budget is None else f"{each.budget:,}"
        yield f"{budget:>8}  {each.right}"


def _wrapped(text: str) -> str:
    return textwrap.fill(printable(text), WIDTH, break_long_words=False, break_on_hyphens=False)
