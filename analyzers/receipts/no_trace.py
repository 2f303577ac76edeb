"""What a receipt says where there is no trace at all: findings and hints, and how to get verdicts."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from markertrace.analyzers.facts.client import Choice
from markertrace.analyzers.facts.request import SentRequest
from markertrace.analyzers.findings.catalog import find_in_text, find_without_trace
from markertrace.analyzers.findings.finding import in_tokens
from markertrace.analyzers.findings.text_only import Reply
from markertrace.analyzers.findings.untraced import UntracedOutput
from markertrace.analyzers.findings.vocabulary import Vocabulary
from markertrace.analyzers.receipts.entries import bare_entry, output_of
from markertrace.analyzers.receipts.entry import Close, Ending, Entry, HintedClose, Output
from markertrace.analyzers.receipts.receipt import Tally
from markertrace.analyzers.verdicts.codes import UNKNOWN, Code, Reason
from markertrace.analyzers.verdicts.judgement import unknown
from markertrace.format.records import UNSEEN

_NO_VERDICTS = "With no trace, every verdict is unknown. Findings rest on the response alone, and a hint is no verdict."
_NO_FINDINGS = "This evidence shows no fault."
_NO_FINDINGS_IN_THE_TEXT = "The text shows no fault, but some, such as a second close, may show only in token ids."
_ADD_THE_REQUEST = "With --request, the budget, the thinking switch and the format are checked too."
_ADD_THE_IDS = (
    'Closes are found only in token ids ("return_token_ids": true, in a chat or completion request), and only with '
    "the served model's own --tokenizer or --family."
)
_GET_PROOF = "For proof, serve with `markertrace serve`, send the request again, and pass the server's log with --logs."
#: Other servers' finish reasons, in vLLM's words.
_FINISH_REASONS = {
    "eos": "stop",
    "eos_token": "stop",
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "model_length": "length",
}


def entry_without_trace(
    choice: Choice, reasons: list[Reason], vocabulary: Vocabulary, requested: SentRequest | None, *, with_output: bool
) -> Entry:
    """Where something is wrong, the entry holds its output even without `with_output`."""
    entry = bare_entry(choice, unknown(reasons, choice, ()))
    if choice.flaw:
        return entry
    if choice.finish_reason in _FINISH_REASONS:
        choice = replace(choice, finish_reason=_FINISH_REASONS[choice.finish_reason])
    conventions = vocabulary.of_response(choice)
    if choice.tokens and conventions.markers:
        output = UntracedOutput(choice, conventions, requested)
        _add_structure(entry, output)
        entry.findings = find_without_trace(output, requested, vocabulary)
        if with_output or entry.faults:
            entry.output = output_of(output, choice.tokens, UNSEEN * len(choice.tokens), ranks=[])
    else:
        reply = Reply(choice, requested)
        entry.findings = find_in_text(reply)
        entry.tokens = len(choice.tokens) or choice.stated.output_tokens or 0
        entry.budget, entry.reasoning_tokens = reply.budget, choice.stated.reasoning_tokens
    return entry


def _add_structure(entry: Entry, output: UntracedOutput) -> None:
    length = len(output.markers.natural_end)
    for ordinal, (index, hint) in enumerate(zip(output.closes, output.hints(), strict=True), start=1):
        entry.closes.append(HintedClose(index, UNKNOWN, ordinal, [UNKNOWN] * length, consistent_with=hint))
    entry.budget, entry.reasoning_tokens = output.budget, output.reasoning_tokens
    entry.ended = Ending(output.ending, "response") if output.ending else None


def describe_hint(close: Close, output: Output | None) -> str:
    if close.consistent_with:
        return f"hint only: consistent with {close.consistent_with}"
    if output is None:
        return "no hint"
    first = max((first for first, until in output.spans if first <= close.index < until), default=close.index)
    for line in output.budget_lines:
        if first <= line < close.index:
            return (
                f"no hint: {in_tokens(close.index - line)} past the budget, as after a forced phrase or with no force"
            )
    return "no hint: that needs the prompt's ids, and the request with any budget where vLLM reads it"


def notes_without_trace(tallies: Collection[Tally], has_requests: bool) -> list[str]:
    """The last one ends the table."""
    notes = [_NO_VERDICTS]
    if all(tally.reasons == (Code.NO_TRACE,) and not tally.findings for tally in tallies):
        notes.append(_NO_FINDINGS if all(tally.shows_tokens for tally in tallies) else _NO_FINDINGS_IN_THE_TEXT)
    if not has_requests:
        notes.append(_ADD_THE_REQUEST)
    if not any(tally.shows_tokens for tally in tallies):
        notes.append(_ADD_THE_IDS)
    return [*notes, _GET_PROOF]
