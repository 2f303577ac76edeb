"""Sorts the lines of a log in the older format by server start, request and rank."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from markertrace.analyzers.facts.anvil import (
    AnvilEnd,
    AnvilLog,
    AnvilRank,
    AnvilRequest,
    AnvilSelftest,
    AnvilStart,
    AnvilStep,
    FlawedLine,
    GaveUp,
    Incident,
)
from markertrace.analyzers.facts.flaws import Flaw, FlawKind
from markertrace.analyzers.traces.anvil_lines import AnvilLine

#: The records of one start of the server, by request, rank, kind and step.
_Epoch = dict[tuple[int, int, str, int], AnvilLine]


def read_anvil_log(lines: Sequence[AnvilLine]) -> AnvilLog:
    selftests = []
    incidents: dict[int | None, list[Incident]] = defaultdict(list)
    stretches: list[list[AnvilLine]] = [[]]  # requests' records, from one selftest to the next
    for line in lines:
        if isinstance(line.content, AnvilSelftest):
            selftests.append(line.content)
            stretches.append([])
        elif isinstance(line.content, GaveUp | FlawedLine):
            incidents[line.request or None].append(line.content)
        else:
            stretches[-1].append(line)
    stretches = [stretch for stretch in stretches if stretch]

    epochs: list[_Epoch] = [{}]
    for stretch in stretches:
        if _is_a_new_start(stretch, epochs[-1]):
            epochs.append({})
        for line in stretch:
            known = epochs[-1].setdefault(_place_of(line), line)
            if known.content != line.content:
                incidents[line.request].append(_conflict(known, line))

    steps = (line.content for line in lines if isinstance(line.content, AnvilStep))
    return AnvilLog(
        selftests=selftests,
        requests=_requests_in_order(epochs),
        incidents=incidents,
        marker_ids=next((step.constants.marker_ids for step in steps), None),
        restarted_after=max(line.request for line in stretches[0]) if len(stretches) > 1 else None,
    )


def _place_of(line: AnvilLine) -> tuple[int, int, str, int]:
    return line.request, line.rank, line.kind, line.step


def _is_a_new_start(stretch: list[AnvilLine], epoch: _Epoch) -> bool:
    """Whether the server started again, and the log was not merely given twice.

    Both begin with a selftest and then request 1. Only a new start has a record that differs from the one in its place.
    """
    first = stretch[0]
    if first.kind != "request_start" or first.request != 1:
        return False
    return any(epoch.get(_place_of(line), line).content != line.content for line in stretch)


def _conflict(known: AnvilLine, line: AnvilLine) -> FlawedLine:
    description = (
        f"{known.where} and {line.where} are different records for the same {line.kind} of rank {line.rank}. "
        "If they are from two server starts, analyze each start alone."
    )
    return FlawedLine(Flaw(FlawKind.CONFLICT, description))


def _requests_in_order(epochs: list[_Epoch]) -> dict[int, AnvilRequest]:
    """Each start numbers its requests from 1, so places go on from where the start before ended."""
    requests: dict[int, AnvilRequest] = {}
    for epoch in epochs:
        places_before = max(requests, default=0)
        for line in epoch.values():
            request = requests.setdefault(places_before + line.request, AnvilRequest(line.request, {}))
            rank = request.ranks.setdefault(line.rank, AnvilRank())
            match line.content:
                case AnvilStart():
                    rank.start = line.content
                case AnvilStep():
                    rank.steps[line.step] = line.content
                case AnvilEnd():
                    rank.end = line.content
    return dict(sorted(requests.items()))
