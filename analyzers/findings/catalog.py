"""Runs every finding that the evidence allows. Causes come first, as the advice for a symptom depends on them."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice

from markertrace.analyzers.facts.request import SentRequest
from markertrace.analyzers.findings import answers, budget, request_fields, stores, text_only, turns
from markertrace.analyzers.findings.finding import CODES, Finding
from markertrace.analyzers.findings.output import Output, TracedOutput
from markertrace.analyzers.findings.text_only import Reply
from markertrace.analyzers.findings.text_split import has_split_text, text_split_mismatch
from markertrace.analyzers.findings.untraced import UntracedOutput
from markertrace.analyzers.findings.vocabulary import Vocabulary

MAX_OF_A_KIND = 20


class _Faults:
    def __init__(self) -> None:
        self._faults: list[Finding] = []
        self.codes: set[str] = set()

    def add(self, kind: Iterable[Finding]) -> None:
        for fault in islice(kind, MAX_OF_A_KIND):
            self._faults.append(fault)
            self.codes.add(fault.code)

    def in_order(self) -> list[Finding]:
        return sorted(self._faults, key=lambda fault: (fault.index or 0, CODES.index(fault.code)))


def find(output: TracedOutput, requested: SentRequest | None, vocabulary: Vocabulary) -> list[Finding]:
    """The faults of a traced output, and then its tail."""
    faults, choice = _Faults(), output.choice
    if requested:
        faults.add(request_fields.budget_not_received(requested, choice, output.budget))
        faults.add(request_fields.format_not_enforced(requested, choice, "grammar" in output.shaping))
    if output.budget is not None:
        faults.add(stores.budget_not_applied(output))
    if output.stores:
        faults.add(stores.force_lost(output))
        faults.add(stores.force_not_due(output))
        faults.add(stores.force_against_grammar(output))
        faults.add(stores.forced_end_lacks_close(output))
        faults.add(stores.forced_sequence_broken(output))
        faults.add(stores.forced_in_tool_call(output))
    if has_split_text(choice):
        faults.add(text_split_mismatch(output, requested, vocabulary, vocabulary.of_trace(output.trace.start)))
    if not output.settings.prefill_only:  # its one token is no reply
        _add_structure(faults, output, requested, vocabulary)
    return [*faults.in_order(), *stores.post_stop_tail(output)]


def find_without_trace(output: UntracedOutput, requested: SentRequest | None, vocabulary: Vocabulary) -> list[Finding]:
    faults, choice = _Faults(), output.choice
    if requested:
        longest = max((len(output.reasoning_in(span)) for span in output.spans), default=output.reasoning_tokens)
        faults.add(request_fields.budget_out_of_place(requested, choice, longest))
        faults.add(request_fields.format_not_enforced(requested, choice, had_grammar=None))
    faults.add(budget.budget_overrun(output))
    if has_split_text(choice):
        faults.add(text_split_mismatch(output, requested, vocabulary, output.conventions))
    _add_structure(faults, output, requested, vocabulary)
    return faults.in_order()


def _add_structure(faults: _Faults, output: Output, requested: SentRequest | None, vocabulary: Vocabulary) -> None:
    if requested:
        faults.add(request_fields.thinking_switch_ignored(requested, output.choice, output.has_reasoned))
    if output.budget is not None:
        faults.add(budget.span_never_opened(output, requested, vocabulary))
        faults.add(budget.budget_spent_by_prompt(output))
    faults.add(turns.another_turn(output))
    faults.add(turns.repeated_close(output, faults.codes))
    if output.quotes_the_open_marker:  # what follows it is the answer
        return
    faults.add(answers.reasoning_exhausted(output, faults.codes))
    faults.add(answers.answer_cut(output, faults.codes))
    faults.add(answers.stopped_in_reasoning(output, faults.codes))
    faults.add(answers.empty_answer(output, requested, vocabulary, faults.codes))


def find_in_text(reply: Reply) -> list[Finding]:
    """The faults of a response that has no trace, and no token ids that can be read."""
    faults, choice, requested = _Faults(), reply.choice, reply.request
    faults.add(text_only.text_split_mismatch(reply))
    if requested:
        faults.add(request_fields.budget_out_of_place(requested, choice, reply.least_reasoning_tokens))
        faults.add(request_fields.format_not_enforced(requested, choice, had_grammar=None))
        faults.add(request_fields.thinking_switch_ignored(requested, choice, reply.has_reasoned))
    faults.add(text_only.budget_not_applied(reply))
    faults.add(text_only.another_turn(reply))
    faults.add(text_only.repeated_close(reply, faults.codes))
    faults.add(text_only.cut_by_the_cap(reply, faults.codes))
    faults.add(text_only.no_answer(reply, faults.codes))
    return faults.in_order()
