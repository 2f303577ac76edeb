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
from markertrace.analyzers.receipts.entries import as_ambiguous, bare_entry, traced_entry
from markertrace.analyzers.receipts.receipt import EncodedEntry, Receipt
from markertrace.analyzers.responses.choices import read_responses
from markertrace.analyzers.responses.requests import Requests
from markertrace.analyzers.verdicts.codes import Reason
from markertrace.analyzers.verdicts.judgement import Matcher, judge, judge_alone, may_belong_to, unknown
from markertrace.analyzers.verdicts.ruleset import RuleSet, Unmatched, first_reason

#: Later requests hold every token and row only where something is wrong, which keeps a fleet's receipt small.
MAX_FULL_ENTRIES = 200


class JudgedChoice(NamedTuple):
    entry: EncodedEntry
    claim: str | None  # the key of the trace that may be its own
    rests_on_trace: bool = False


@dataclass(frozen=True)
class Judge:
    rule_set: RuleSet
    matcher: Matcher
    vocabulary: Vocabulary
    requests: Requests
    #: What keeps every request from being judged, if anything does.
    blocked_by: Reason | None

    def judge_bodies(self, bodies: Iterable[Body], bodies_before: int = 0) -> Iterator[JudgedChoice]:
        for body_number, body in enumerate(bodies, start=bodies_before):
            for place_in_body, response in enumerate(read_responses(body)):
                # Responses are not counted across bodies, as each worker process sees only some of them.
                with_output = body_number + place_in_body < MAX_FULL_ENTRIES
                requested = self.requests.pair_with_next_response(response.custom_id)
                for choice in response.choices:
                    yield self._judge_choice(choice, requested, with_output)

    def collect(self, judged: Iterable[JudgedChoice]) -> Receipt:
        """Some matches prove ambiguous only once all are made, and those entries then lose their verdicts."""
        receipt = Receipt()
        claimants: dict[str, list[int]] = defaultdict(list)
        without_verdicts = set()
        for number, (entry, claim, rests_on_trace) in enumerate(judged):
            receipt.add(entry)
            if claim:
                claimants[claim].append(number)
            if not rests_on_trace:
                without_verdicts.add(number)  # these keep their own reasons
        for claim, reason in self.matcher.doubts(claimants):
            for number in set(claimants.get(claim, ())) - without_verdicts:
                receipt.replace(number, as_ambiguous(receipt.entry(number), reason))
        return receipt

    def judge_traces_alone(self) -> Receipt:
        receipt = Receipt()
        if self.blocked_by:
            return receipt
        for number, trace in enumerate(self.matcher.all_traces()):
            choice, judgement = judge_alone(self.rule_set, trace)
            entry = traced_entry(choice, trace, judgement, self.vocabulary, with_output=number < MAX_FULL_ENTRIES)
            receipt.add(EncodedEntry.of(entry))
        return receipt

    def _judge_choice(self, choice: Choice, requested: SentRequest | None, with_output: bool) -> JudgedChoice:
        if self.blocked_by:
            own_reason = first_reason(self.rule_set.response, choice)
            return self._unmatched(choice, [self.blocked_by, own_reason] if own_reason else [self.blocked_by])
        match = self.matcher.match(choice)
        if isinstance(match, Unmatched):
            return self._unmatched(choice, [match.reason], match.claim)
        judgement = judge(self.rule_set, match, choice)
        entry = traced_entry(choice, match, judgement, self.vocabulary, requested, with_output=with_output)
        claim = match.key if judgement.rests_on_trace or may_belong_to(match, choice) else None
        return JudgedChoice(EncodedEntry.of(entry), claim, judgement.rests_on_trace)

    def _unmatched(self, choice: Choice, reasons: list[Reason], claim: str | None = None) -> JudgedChoice:
        judgement = unknown(reasons, choice, self._common_close())
        return JudgedChoice(EncodedEntry.of(bare_entry(choice, judgement)), claim)

    def _common_close(self) -> Sequence[int]:
        """The close marker if all servers have the same one, so that an unmatched response's closes can be listed."""
        closes = {start.markers.natural_end for start in self.matcher.starts if start.markers}
        return closes.pop() if len(closes) == 1 else ()
