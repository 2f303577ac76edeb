"""Where reasoning was open in an output."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from markertrace.analyzers.findings.prompts import PromptEnd
from markertrace.format.header import Markers
from markertrace.format.records import occurrences


class Span(NamedTuple):
    """Rows `first` up to `until` were sampled with this span open. `first` is negative if the prompt opened it."""

    first: int
    until: int
    close: int | None  # the index of the close that ended it
    reopened: int | None = None  # the index of the open marker that ended it instead


class _Marker(NamedTuple):
    end: int  # the index after its last token, from where it takes effect
    opens: bool
    begin: int


def find_spans(
    tokens: list[int], closes: Sequence[int], markers: Markers, prompt: PromptEnd
) -> tuple[list[Span], list[int]]:
    """The spans, and the indices of the closes that came with no span open."""
    first = None if prompt.since_open is None else -prompt.since_open  # of the span that is open
    spans, stray_closes = [], []
    for marker in _markers_in(tokens, closes, markers, prompt):
        if first is None:
            if not marker.opens:
                stray_closes.append(marker.begin)
        elif marker.opens:
            spans.append(Span(first, marker.end, None, reopened=marker.begin))
        else:
            spans.append(Span(first, marker.end, marker.begin))
        first = marker.end if marker.opens else None
    if first is not None:
        spans.append(Span(first, len(tokens), None))
    return spans, stray_closes


def _markers_in(output: list[int], closes: Sequence[int], markers: Markers, prompt: PromptEnd) -> list[_Marker]:
    """Those that end in the output, in order. One of several tokens can begin in the prompt."""
    reach = max(len(markers.start), len(markers.natural_end)) - 1
    lead = list(prompt.last_ids[-reach:]) if reach else []
    tokens = lead + output if lead else output
    opens = [at - len(lead) for at in occurrences(tokens, markers.start)]
    early_closes = [at - len(lead) for at in occurrences(tokens[: 2 * reach], markers.natural_end) if at < len(lead)]

    found = [_Marker(begin + len(markers.start), True, begin) for begin in opens]
    found += [_Marker(begin + len(markers.natural_end), False, begin) for begin in (*early_closes, *closes)]
    return sorted(marker for marker in found if marker.end > 0)
