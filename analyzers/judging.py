"""Takes each response to its trace, its judgement and its entry."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from markertrace.analyzers.facts.client import Choice
from markertrace.analyzers.facts.request import SentRequest
from markertrace.analyzers.findings.vocabulary import Vocabulary
from markertrace.analyzers.inputs.bodies import Body
from markertrace.analyzers.receipts.entries import as_ambiguous, bare_entry, traced_entry, untraced_entry
from markertrace.analyzers.receipts.no_trace import entry_without_trace
from markertrace.analyzers.receipts.receipt import EncodedEntry, Receipt
from markertrace.analyzers.responses.choices import read_responses
from markertrace.analyzers.responses.requests import Requests
from markertrace.analyzers.selection import Selection
from markertrace.analyzers.verdicts.admission import NO_LOGS
from markertrace.analyzers.verdicts.codes import Code, Reason
from markertrace.analyzers.verdicts.judgement import Matcher, may_belong_to, unknown
from markertrace.analyzers.verdicts.ruleset import RuleSet, Unmatched, Untraced, first_reason
from markertrace.analyzers.verdicts.witnesses import judge_alone, judge_response

#: Later requests hold every token and row only where something is wrong, which keeps a fleet's receipt small.
MAX_FULL_ENTRIES = 200


class JudgedChoice(NamedTuple):
    entry: EncodedEntry
    claim: str | None  # the key of the trace that may be its own
    rests_on_trace: bool = False
    id: str | None = None
    time: int | None = None


@dataclass(frozen=True)
class Judge:
    rule_set: RuleSet
    matcher: Matcher
    vocabulary: Vocabulary
    requests: Requests
    selection: Selection
    #: What keeps every request from being judged, if anything does.
    blocked_by: Reason | None

    def judge_bodies(self, bodies: Iterable[Body], bodies_before: int = 0) -> Iterator[JudgedChoice]:
        for body_number, body in enumerate(bodies, start=bodies_before):
            for place_in_body, response in enumerate(read_responses(body)):
                # Responses are not counted across bodies, as each worker process sees only some of them.
                with_output = body_number + place_in_body < MAX_FULL_ENTRIES
                requested = self.requests.pair_with_next_response(response.custom_id)
                for choice in response.choices:
                    for output in self.matcher.outputs_behind(choice):
                        yield self._judge_choice(output, requested, with_output or self.selection.names(output.id))

    def collect(self, judged: Iterable[JudgedChoice]) -> Receipt:
        """Some matches prove ambiguous only once all are made, and those entries then lose their verdicts."""
        receipt = Receipt()
        #: For each trace, the number of each entry that claims it. None is for one with no verdict to lose.
        claimants: dict[str, list[int | None]] = defaultdict(list)
        for choice in judged:
            is_selected = self.selection.has_response(choice.id) and self.selection.has_time(choice.time)
            if choice.claim:
                claimants[choice.claim].append(len(receipt) if is_selected and choice.rests_on_trace else None)
            if is_selected:
                receipt.add(choice.entry)
        for claim, reason in self.matcher.doubts(claimants):
            for number in claimants.get(claim, ()):
                if number is not None:
                    receipt.replace(number, as_ambiguous(receipt.entry(number), reason))
        return receipt

    def judge_traces_alone(self) -> Receipt:
        receipt = Receipt()
        if self.blocked_by:
            return receipt
        for request in self.matcher.all_traces(self.selection.has_name):
            if not self.selection.has_time(request.time):
                continue
            if isinstance(request, Untraced):
                entry = untraced_entry(request)
            else:
                judged = judge_alone(self.rule_set, request)
                entry = traced_entry(judged, self.vocabulary, with_output=len(receipt) < MAX_FULL_ENTRIES)
            receipt.add(EncodedEntry.of(entry))
        return receipt

    def _judge_choice(self, choice: Choice, requested: SentRequest | None, with_output: bool) -> JudgedChoice:
        if self.blocked_by:
            return self._blocked(self.blocked_by, choice, requested, with_output)
        match = self.matcher.match(choice)
        if isinstance(match, Unmatched):
            return self._unmatched(choice, [match.reason], match.claim)
        judged = judge_response(self.rule_set, match, choice)
        entry = traced_entry(judged, self.vocabulary, requested, with_output=with_output)
        rests_on_trace = judged.judgement.rests_on_trace
        claim = match.key if rests_on_trace or may_belong_to(judged.trace, choice) else None
        return JudgedChoice(EncodedEntry.of(entry), claim, rests_on_trace, choice.id, match.time)

    def _blocked(self, cause: Reason, choice: Choice, requested: SentRequest | None, with_output: bool) -> JudgedChoice:
        reasons = [cause]
        own_reason = first_reason([*self.rule_set.delivery, *self.rule_set.response], choice)
        # With no logs to match, a response needs none of the fields that a match does.
        if own_reason and not (cause is NO_LOGS and own_reason.code == Code.MISSING_FIELD):
            reasons.append(own_reason)
        if cause.code != Code.NO_TRACE:
            return self._unmatched(choice, reasons)
        entry = entry_without_trace(choice, reasons, self.vocabulary, requested, with_output=with_output)
        return JudgedChoice(EncodedEntry.of(entry), None, id=choice.id)

    def _unmatched(self, choice: Choice, reasons: list[Reason], claim: str | None = None) -> JudgedChoice:
        judgement = unknown(reasons, choice, self._common_close())
        return JudgedChoice(EncodedEntry.of(bare_entry(choice, judgement)), claim, id=choice.id)

    def _common_close(self) -> Sequence[int]:
        """The close marker if all servers have the same one, so that an unmatched response's closes can be listed."""
        closes = {start.markers.natural_end for start in self.matcher.starts if start.markers}
        return closes.pop() if len(closes) == 1 else ()
