"""Where reasoning was open in an output."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from markertrace.analyzers.facts.client import Choice
from markertrace.format.bodies import Settings
from markertrace.format.header import Markers
from markertrace.format.records import occurrences


class Span(NamedTuple):
    """Rows `first` up to `until` were sampled with this span open. `first` is negative if the prompt opened it."""

    first: int
    until: int
    close: int | None  # the index of the close that ended it

    @property
    def reasoning_tokens(self) -> int:
        """Those in the output, without the close."""
        end = self.until if self.close is None else self.close
        return max(end - max(self.first, 0), 0)


class _Marker(NamedTuple):
    end: int  # the index after its last token, from where it takes effect
    opens: bool
    begin: int


def find_spans(
    choice: Choice, closes: Sequence[int], markers: Markers, settings: Settings
) -> tuple[list[Span], list[int]]:
    """The spans, and the indices of the closes that came with no span open."""
    first = None  # of the span that is open
    if settings.last_open > settings.last_close:
        first = settings.last_open + len(markers.start) - settings.prompt_length

    spans, stray_closes = [], []
    for marker in _markers_in(choice, closes, markers):
        if first is not None:
            spans.append(Span(first, marker.end, None if marker.opens else marker.begin))
        elif not marker.opens:
            stray_closes.append(marker.begin)
        first = marker.end if marker.opens else None
    if first is not None:
        spans.append(Span(first, len(choice.tokens), None))
    return spans, stray_closes


def _markers_in(choice: Choice, closes: Sequence[int], markers: Markers) -> list[_Marker]:
    """Those that end in the output, in order. One of several tokens can begin in the prompt."""
    reach = max(len(markers.start), len(markers.natural_end)) - 1
    lead = choice.prompt[-reach:] if reach else []
    tokens = lead + choice.tokens if lead else choice.tokens
    opens = [at - len(lead) for at in occurrences(tokens, markers.start)]
    early_closes = [at - len(lead) for at in occurrences(tokens[: 2 * reach], markers.natural_end) if at < len(lead)]

    found = [_Marker(begin + len(markers.start), True, begin) for begin in opens]
    found += [_Marker(begin + len(markers.natural_end), False, begin) for begin in (*early_closes, *closes)]
    return sorted(marker for marker in found if marker.end > 0)
