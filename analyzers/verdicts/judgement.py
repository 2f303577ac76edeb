"""Gives the verdicts. A close is forced if the budget stored its token on the very row that it was committed from."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Protocol

from markertrace.analyzers.facts.client import Choice
from markertrace.analyzers.verdicts.codes import (
    CLIENT,
    FORCED,
    RECONCILED,
    SAMPLED,
    UNKNOWN,
    Reason,
    ResponseFrom,
    Status,
    Verdict,
)
from markertrace.analyzers.verdicts.contents import begin_alike
from markertrace.analyzers.verdicts.endings import ending_of
from markertrace.analyzers.verdicts.model import ServerStart, Trace
from markertrace.analyzers.verdicts.ruleset import CloseVerdict, RuleSet, Unmatched, Untraced, first_reason
from markertrace.format.records import occurrences


class Matcher(Protocol):
    """Finds the trace of a response, in the way that the logs' format allows."""

    starts: list[ServerStart]

    def outputs_behind(self, choice: Choice) -> list[Choice]:
        """Nearly always the choice itself."""

    def match(self, choice: Choice) -> Trace | Unmatched: ...

    def doubts(self, claims: Mapping[str, Sized]) -> Iterator[tuple[str, Reason]]:
        """The keys of traces whose match proves ambiguous once all are made. `claims` has each one's responses."""

    def all_traces(self, is_wanted: Callable[[str], bool]) -> Iterator[Trace | Untraced]:
        """Every request in the logs whose name is wanted."""


@dataclass(slots=True)
class Judgement:
    status: Status
    reasons: list[Reason]
    closes: list[CloseVerdict]
    #: The trace tells this output's story, so findings can be drawn from it.
    describes_output: bool = False
    #: The closes were judged by the trace, and lose their verdicts if it may be another response's.
    rests_on_trace: bool = False
    #: Every token that the budget wrote. None unless the request is reconciled.
    forced_indices: list[int] | None = None
    #: Whose account of the output it was reconciled with.
    response_from: ResponseFrom | None = None
    ending: str | None = None
    #: False where the records stop before the request did.
    is_finished: bool = True


def judge(rule_set: RuleSet, trace: Trace, choice: Choice) -> Judgement:
    """Any reason makes every close unknown, except for one about a single close, which leaves the others alone."""
    marker = trace.start.markers.natural_end if trace.start.markers else ()
    if unsound := [*trace.start.reasons, *trace.reasons]:
        return unknown(unsound, choice, marker)
    if reason := first_reason(rule_set.agreement, trace, choice):
        return unknown([reason], choice, marker)

    ending = ending_of(trace.longest.settings, choice)
    if reason := first_reason(rule_set.proof, trace, choice):
        return replace(unknown([reason], choice, marker), describes_output=True, ending=ending)

    origins = stored_origins(trace, choice)
    closes = [_judge_close(index, len(marker), origins) for index in close_indices(choice.tokens, marker)]
    reasons = [reason for close in closes if (reason := first_reason(rule_set.close, close))]
    judgement = Judgement(UNKNOWN, reasons, closes, describes_output=True, rests_on_trace=True, ending=ending)
    if not reasons:
        judgement.status, judgement.response_from = RECONCILED, CLIENT
        judgement.forced_indices = [index for index, origin in origins.items() if origin == FORCED]
    return judgement


def may_belong_to(trace: Trace, choice: Choice) -> bool:
    """Whether a matched trace can be this response's own, even if it gives no verdict. Each that can, claims it."""
    if not trace.ranks:
        return True
    view = trace.longest
    is_too_short = view.ended and len(view.tokens) < len(choice.tokens)
    return begin_alike(view.tokens, choice.tokens) and not is_too_short


def unknown(reasons: list[Reason], choice: Choice, marker: Sequence[int]) -> Judgement:
    """`marker` is the close, or empty if the logs leave it in doubt."""
    closes = [unknown_close(index, len(marker)) for index in close_indices(choice.tokens, marker)]
    return Judgement(UNKNOWN, reasons, closes)


def unknown_close(index: int, length: int) -> CloseVerdict:
    return CloseVerdict(index, UNKNOWN, [UNKNOWN] * length)


def origin_on_stored_row(committed: int, stored: int) -> Verdict:
    """If another token came out than was stored, neither the budget nor the model chose it."""
    return FORCED if committed == stored else UNKNOWN


def stored_origins(trace: Trace, choice: Choice) -> dict[int, Verdict]:
    """The origin of each received token whose row was stored to, by index and in order."""
    return {
        index: origin_on_stored_row(choice.tokens[index], store.token)
        for index, store in sorted(trace.kept_stores().items())
        if index < len(choice.tokens)
    }


def _judge_close(index: int, length: int, stored: Mapping[int, Verdict]) -> CloseVerdict:
    """Every row is known to have been observed by now, so one without a store was sampled."""
    origins = [stored.get(at, SAMPLED) for at in range(index, index + length)]
    if FORCED in origins:
        return CloseVerdict(index, FORCED, origins)
    if UNKNOWN in origins:
        return CloseVerdict(index, UNKNOWN, origins)
    return CloseVerdict(index, SAMPLED, origins)


def close_indices(tokens: Sequence[int], marker: Sequence[int]) -> list[int]:
    """Where each close begins. Closes do not overlap."""
    if not marker:
        return []
    found: list[int] = []
    for index in occurrences(tokens, marker):
        if not found or index >= found[-1] + len(marker):
            found.append(index)
    return found
