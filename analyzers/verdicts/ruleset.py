"""The shape of a rule set: its stages, the facts that each stage's rules take, and how they are applied."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVarTuple

from markertrace.analyzers.facts.anvil import AnvilLog, AnvilRank, AnvilRequest
from markertrace.analyzers.facts.client import Choice
from markertrace.analyzers.facts.native import ProcessRecords, RankRecords
from markertrace.analyzers.facts.survey import ClientSurvey, LogSurvey
from markertrace.analyzers.verdicts.codes import Reason, Verdict
from markertrace.analyzers.verdicts.model import RankTrace, ServerStart, Trace
from markertrace.format.served import ServedOutput

Facts = TypeVarTuple("Facts")


class Search(NamedTuple):
    """What a search of the logs for one response found."""

    fits: list[Trace]
    #: Only for a response without an id: requests that seem to have other tokens, where that is not certain.
    not_ruled_out: Sequence[Trace] = ()
    tracer_dropped_records: bool = False
    has_other_prompt: bool = False  # a request has its id, and another prompt
    has_only_a_prefill: bool = False
    fit_may_be_a_sibling: bool = False  # another choice of the same response
    #: The server's records that may be of this response, and have no trace.
    untraced: Sequence[ServedOutput] = ()
    is_beam_search: bool = False
    failed_start: Reason | None = None  # a selftest failed, and the logs hold no request at all
    signs_of_loss: str = ""


class Unmatched(NamedTuple):
    """Why a response has no trace to be judged by."""

    reason: Reason
    #: The key of the one trace that may be its own all the same, as when only the response is cut short.
    claim: str | None = None


class Untraced(NamedTuple):
    """A request that only the server recorded."""

    name: str
    served: ServedOutput
    reason: Reason

    @property
    def time(self) -> int | None:
        return self.served.time


class OrderedMatches(NamedTuple):
    """How responses were matched with a log in the older format, once all have been."""

    log: AnvilLog
    traces: Mapping[int, Trace]  # by place
    responses: Mapping[int, Choice]  # those that were given a trace, by its place
    places_taken: int


@dataclass(slots=True)
class CloseVerdict:
    index: int
    verdict: Verdict
    origins: list[Verdict]  # one for each token of the marker


@dataclass(frozen=True, kw_only=True)
class RuleSet:
    """Within a stage, the first reason ends it and a rule may rely on those before it, unless it says "all apply"."""

    name: str
    #: Whether responses are matched by id alone, and traces joined with the server's records. See `id_matching.py`.
    matches_by_id: bool = False

    logs: Sequence[Callable[[LogSurvey], Reason | None]]
    client_files: Sequence[Callable[[ClientSurvey], Reason | None]]  # all apply
    #: A response that one of these objects to skips the next stage, and is still shown its trace.
    delivery: Sequence[Callable[[Choice], Reason | None]] = ()
    response: Sequence[Callable[[Choice], Reason | None]]

    # Our own format.
    process: Sequence[Callable[[ProcessRecords], Reason | None]]
    start: Sequence[Callable[[ServerStart], Reason | None]]  # all apply
    records: Sequence[Callable[[RankRecords], Reason | None]]
    rank: Sequence[Callable[[RankTrace], Reason | None]]
    search: Sequence[Callable[[Search, Choice], Reason | None]]
    claims: Sequence[Callable[[int], Reason | None]]

    # The older format.
    anvil_start: Sequence[Callable[[AnvilLog], list[Reason]]]  # all apply
    anvil_request: Sequence[Callable[[AnvilLog, AnvilRequest], list[Reason]]]  # all apply
    anvil_rank: Sequence[Callable[[AnvilRank], Reason | None]]
    anvil_sound_ranks: Sequence[Callable[[Sequence[AnvilRank]], Reason | None]]
    anvil_prompt: Sequence[Callable[[AnvilRequest, Choice], Reason | None]]
    anvil_order: Sequence[Callable[[OrderedMatches], Mapping[int, Reason]]]  # all apply

    # A trace against its response. Once `agreement` holds, findings are given even if a later rule objects.
    agreement: Sequence[Callable[[Trace, Choice], Reason | None]]
    proof: Sequence[Callable[[Trace, Choice], Reason | None]]
    close: Sequence[Callable[[CloseVerdict], Reason | None]]
    # A response without token ids, against the output that the log gives it.
    stated: Sequence[Callable[[Choice, Choice], Reason | None]] = ()
    # The same response, against the server's record if there is one.
    recorded: Sequence[Callable[[Choice, ServedOutput], Reason | None]] = ()
    # A trace that only the workers vouch for: whether it is finished, and what else it lacks. Its closes keep verdicts.
    alone: Sequence[Callable[[Trace], Reason | None]]
    lacking: Sequence[Callable[[Trace], Reason | None]] = ()


def first_reason(rules: Iterable[Callable[[*Facts], Reason | None]], *facts: *Facts) -> Reason | None:
    for rule in rules:
        if reason := rule(*facts):
            return reason
    return None


def all_reasons(rules: Iterable[Callable[[*Facts], Reason | None]], *facts: *Facts) -> list[Reason]:
    return [reason for rule in rules if (reason := rule(*facts))]
