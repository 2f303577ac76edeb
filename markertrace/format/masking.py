"""Which token ids a log may show under MARKERTRACE_TOKENS=markers. Writers and the analyzer all go by this.

A marker of several tokens is made of ordinary words, so those are shown only where the whole marker stands.
The workers also show a token that the budget stored, on the row where it was committed.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from markertrace.format.header import Markers
from markertrace.format.records import occurrences

#: Stands for a token whose id the log does not hold.
HIDDEN = -1

#: A token's place and its id.
Mark = tuple[int, int]


def structural_ids(stop_ids: Iterable[int], roles: Mapping[str, Sequence[int]]) -> frozenset[int]:
    """The ids that are shown wherever they stand."""
    return frozenset(stop_ids).union(*roles.values())


def marks_in(tokens: Sequence[int], markers: Markers, structural: Collection[int]) -> list[Mark]:
    """The index and id of every token that may be shown, in order."""
    places: set[int] = set()
    single_tokens = [(token,) for token in set(structural).intersection(tokens)]
    for shown in {*map(tuple, markers), *single_tokens}:
        for first in occurrences(tokens, shown):
            places.update(range(first, first + len(shown)))
    return [(index, tokens[index]) for index in sorted(places)]


def marker_lead(prompt: Sequence[int], markers: Markers) -> list[int]:
    """The prompt's last ids, as far as they are the unfinished beginning of a marker."""
    for length in reversed(range(1, max(map(len, markers)))):
        last = list(prompt[-length:])
        if any(len(marker) > length and list(marker[:length]) == last for marker in markers):
            return last
    return []
