"""Takes each response to its trace and its entry."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from markertrace.analyzers.findings.vocabulary import Vocabulary
from markertrace.analyzers.inputs.bodies import Body
from markertrace.analyzers.model import Choice, Reason, Trace, Unreadable
from markertrace.analyzers.receipts import entries
from markertrace.analyzers.receipts.receipt import NOT_RECONCILED, Encoded, encode
from markertrace.analyzers.responses.choices import read_responses
from markertrace.analyzers.responses.requests import Asked
from markertrace.analyzers.verdicts import rules
from markertrace.format.anvil import ANVIL
from markertrace.format.records import occurrences

if TYPE_CHECKING:
    from markertrace.analyzers.traces.anvil import V1Traces
    from markertrace.analyzers.traces.match import NativeTraces

#: Later requests hold every token and row only where something is wrong, which keeps a fleet's receipt small.
FULL_ENTRIES = 200


class Outcome(NamedTuple):
    entry: Encoded
    claim: str | None  # the trace that its verdicts rest on


class Judge:
    def __init__(
        self,
        traces: NativeTraces | V1Traces,
        rule_set: rules.RuleSet,
        vocabulary: Vocabulary,
        asked: Sequence[Asked],
        blocked: Reason | None,
    ) -> None:
        self._traces, self._rule_set, self._vocabulary, self._blocked = traces, rule_set, vocabulary, blocked
        self._asked = asked
        self._asked_by_id = {request.custom_id: request for request in asked if request.custom_id}
        self._responses = self._paired = 0
        markers = {tuple(start.markers.natural_end) for start in traces.starts if start.markers}
        self._only_close = list(markers.pop()) if len(markers) == 1 else []

    def bodies(self, bodies: Sequence[Body], before: int) -> list[Outcome]:
        """`before` counts the bodies that came earlier."""
        outcomes = []
        for number, body in enumerate(bodies, start=before):
            for place, response in enumerate(read_responses(body)):
                asked = self._next_request(response.custom_id)
                outcomes += [self._choice(choice, asked, number + place < FULL_ENTRIES) for choice in response.choices]
        return outcomes

    def _next_request(self, custom_id: str | None) -> Asked | None:
        self._responses += 1
        if custom_id and self._asked_by_id:
            asked = self._asked_by_id.get(custom_id)
        else:
            asked = self._asked[self._responses - 1] if self._responses <= len(self._asked) else None
        self._paired += asked is not None
        return asked

    def request_mismatch(self) -> Reason | None:
        """Ask once every response has been judged."""
        if not self._asked or self._paired == self._responses == len(self._asked):
            return None
        counts = f"{len(self._asked)} requests and {self._responses} responses were read, and {self._paired} pair off"
        return Reason("malformed_request", f"{counts}. Give one --request for each response, in order.")

    def _choice(self, choice: Choice, asked: Asked | None, full: bool) -> Outcome:
        try:
            if problem := self._blocked or choice.problem:
                self._traces.skip(choice)
                raise Unreadable(*problem)
            trace = self._traces.match(choice)
        except Unreadable as error:
            entry = entries.unmatched(choice, error.reason, self._only_close)
            if self._blocked and choice.problem:
                entry["reasons"].append(choice.problem._asdict())
            return Outcome(encode(entry), None)
        entry = entries.judged(self._rule_set, trace, choice, asked, self._vocabulary, full)
        return Outcome(encode(entry), None if entry["forced_indices"] is None else trace.name)

    def without_responses(self) -> Iterator[Encoded]:
        """Each trace, judged as if the client had received its commits up to the first stop or cap."""
        for number, trace in enumerate(self._traces.every_trace()):
            choice = _as_if_received(trace)
            entry = entries.judged(self._rule_set, trace, choice, None, self._vocabulary, number < FULL_ENTRIES)
            entry["status"] = entries.UNKNOWN if entry["reasons"] else NOT_RECONCILED
            if entry["ended"] and entry["ended"]["by"] == "abort":
                entry["ended"] = None
            yield encode(entry)


def _as_if_received(trace: Trace) -> Choice:
    name = trace.name if trace.start.format == ANVIL else trace.name.split()[0]
    if not trace.ranks:
        return Choice("", name)
    view = min(trace.ranks.values(), key=lambda rank: len(rank.tokens))
    settings, tokens = view.settings, view.tokens
    caps = [settings.max_tokens, settings.max_length and settings.max_length - settings.prompt_length]
    ends = [(cap, 1, "length") for cap in caps if cap and cap <= len(tokens)]
    ends += [(at + 1, 0, "stop") for stop in settings.stop_ids for at in occurrences(tokens, [stop])]
    count, _, finish_reason = min(ends, default=(len(tokens), 0, "abort"))
    return Choice("", name, chat=False, tokens=tokens[:count], finish_reason=finish_reason)
