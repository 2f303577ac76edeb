"""Matches responses with a log in the older format. It has no ids, so the third response belongs to request 3."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized

from markertrace.analyzers.facts.anvil import AnvilLog, AnvilRank, AnvilRequest
from markertrace.analyzers.facts.client import Choice
from markertrace.analyzers.verdicts.anvil import incident_reasons, judge_start, trace_of
from markertrace.analyzers.verdicts.codes import Code, Reason
from markertrace.analyzers.verdicts.model import RankTrace, Trace
from markertrace.analyzers.verdicts.ruleset import OrderedMatches, RuleSet, Unmatched, first_reason
from markertrace.format.records import occurrences

_IN_ORDER = (
    "Give responses in the order sent, and only those that were traced: "
    "the published marker-trace/v1 tracer records at most two requests, and only those with a budget of 64."
)
_PAIR_OFF = "Give one response for each request, in the order sent."
#: A refused request never reached a worker, and neither did a file that is no response.
_TAKE_NO_PLACE = (Code.REQUEST_REFUSED, Code.NO_RESPONSE)


class AnvilMatcher:
    """Give it every response, in the order sent."""

    def __init__(self, rule_set: RuleSet, log: AnvilLog, ranks: Sequence[int], signs_of_loss: str) -> None:
        self._rule_set = rule_set
        self._log = log
        self._start = judge_start(rule_set, log, ranks, signs_of_loss)
        self.starts = [self._start]
        self._places_taken = 0
        self._some_were_skipped = False
        self._responses: dict[int, Choice] = {}

    def outputs_behind(self, choice: Choice) -> list[Choice]:
        return [choice]

    def match(self, choice: Choice) -> Trace | Unmatched:
        reason = first_reason(self._rule_set.response, choice)
        if reason is None or reason.code not in _TAKE_NO_PLACE:
            self._places_taken += 1
        if reason:
            self._some_were_skipped = True
            return Unmatched(reason)

        place = self._places_taken
        if place not in self._log.requests:
            return Unmatched(self._why_no_request(place))
        self._responses[place] = choice
        trace = self._trace(place)
        if not trace.reasons:
            reason = first_reason(self._rule_set.anvil_prompt, self._log.requests[place], choice)
            trace.reasons = [reason] if reason else []
        return trace

    def doubts(self, claims: Mapping[str, Sized]) -> Iterator[tuple[str, Reason]]:
        """Order is all that ties a response to its request. Unless they pair off exactly, it may be off by some."""
        if self._places_taken == max(self._log.requests, default=0) and not self._some_were_skipped:
            return
        traces = {place: self._trace(place) for place in self._log.requests}
        matches = OrderedMatches(self._log, traces, self._responses, self._places_taken)
        for rule in self._rule_set.anvil_order:
            for place, reason in rule(matches).items():
                yield traces[place].key, reason

    def all_traces(self, is_wanted: Callable[[str], bool]) -> Iterator[Trace]:
        return (trace for trace in map(self._trace, self._log.requests) if is_wanted(trace.name))

    def _trace(self, place: int) -> Trace:
        return trace_of(self._rule_set, self._log, place, self._start)

    def _why_no_request(self, place: int) -> Reason:
        if incidents := incident_reasons(self._log, place) or incident_reasons(self._log, None):
            return incidents[0]
        message = f"it is response {place}, and the logs hold no request {place}. {_IN_ORDER}"
        return Reason(Code.NO_MATCHING_TRACE, message + self._start.signs_of_loss)


def prompt_has_the_traced_length(request: AnvilRequest, choice: Choice) -> Reason | None:
    for rank in request.ranks.values():
        traced = rank.steps[1].length
        if traced != len(choice.prompt):
            message = f"the traced prompt had {traced} tokens, and the response's has {len(choice.prompt)}"
            return Reason(Code.PROMPT_MISMATCH, f"{message}. {_IN_ORDER}")
    return None


def prompt_has_the_traced_markers(request: AnvilRequest, choice: Choice) -> Reason | None:
    for rank in request.ranks.values():
        step = rank.steps[1]
        for marker, positions in zip(step.constants.marker_ids, step.markers_before, strict=True):
            if list(occurrences(choice.prompt, [marker])) != positions:
                message = f"the traced prompt had token {marker} in other places than the response's"
                return Reason(Code.PROMPT_MISMATCH, f"{message}. {_IN_ORDER}")
    return None


def no_restart_hides_a_request(matches: OrderedMatches) -> dict[int, Reason]:
    """A request that was lost in a restart leaves no gap in the numbers, and shifts every later response."""
    restarted_after = matches.log.restarted_after
    if restarted_after is None or matches.places_taken <= max(matches.log.requests, default=0):
        return {}
    message = "the logs hold several starts and fewer requests than there are responses. Analyze each start alone."
    return {place: Reason(Code.AMBIGUOUS_REQUEST, message) for place in matches.responses if place > restarted_after}


def no_damaged_request_may_be_a_twin(matches: OrderedMatches) -> dict[int, Reason]:
    """A request with no sound rank may be a response's own, unless what is left of it says otherwise."""
    damaged = {place: matches.log.requests[place] for place, trace in matches.traces.items() if not trace.ranks}
    doubts = {}
    for place, choice in matches.responses.items():
        trace = matches.traces[place]
        if not trace.ranks:
            continue
        for other, request in damaged.items():
            if any(_may_fit_with_other_stores(rank, trace.longest, choice) for rank in request.ranks.values()):
                message = f"request {other} may fit it too, and its records are not whole. {_PAIR_OFF}"
                doubts[place] = Reason(Code.AMBIGUOUS_REQUEST, message)
                break
    return doubts


def _may_fit_with_other_stores(rank: AnvilRank, matched: RankTrace, choice: Choice) -> bool:
    prompt_length = len(choice.prompt)
    if rank.start and rank.start.prompt_length != prompt_length:
        return False
    observations: dict[int, str] = {}
    for step in rank.steps.values():
        for index, token in enumerate(step.tokens, start=step.length - prompt_length):
            if index < 0 or (index < len(choice.tokens) and choice.tokens[index] != token):
                return False
        observations.update(enumerate(step.observations[: len(step.tokens)], start=step.length - prompt_length))
    received = matched.observations[: len(choice.tokens)]
    return any(observations.get(index) != letter for index, letter in enumerate(received))


def no_twin_has_other_stores(matches: OrderedMatches) -> dict[int, Reason]:
    """If the order is off, a response may belong to any request with its tokens, whose stores may differ."""
    views = {place: trace.longest for place, trace in matches.traces.items() if trace.ranks}
    # By prompt length and first token, with one request standing for all that are just like it.
    alike: dict[tuple[int, ...], dict[tuple[tuple[int, ...], str], int]] = defaultdict(dict)
    for place, view in views.items():
        group = alike[view.settings.prompt_length, *view.tokens[:1]]
        group.setdefault((tuple(view.tokens), view.observations), place)

    doubts = {}
    for place, choice in matches.responses.items():
        if place not in views:
            continue
        others = alike[views[place].settings.prompt_length, *choice.tokens[:1]].values()
        twin = next((other for other in others if _fits_with_other_stores(views[other], views[place], choice)), None)
        if twin is not None:
            doubts[place] = Reason(
                Code.AMBIGUOUS_REQUEST, f"request {twin} fits it too, with other stores. {_PAIR_OFF}"
            )
    return doubts


def _fits_with_other_stores(other: RankTrace, matched: RankTrace, choice: Choice) -> bool:
    count = len(choice.tokens)
    return other.tokens[:count] == choice.tokens and other.observations[:count] != matched.observations[:count]
