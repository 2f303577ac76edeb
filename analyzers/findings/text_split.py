"""Checks that the server's parser put the text of the tokens into the right fields."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from markertrace.analyzers.findings.finding import Finding
from markertrace.analyzers.findings.output import TracedOutput
from markertrace.analyzers.findings.vocabulary import Vocabulary


class _Spelled(NamedTuple):
    """What the tokens spell, part by part."""

    lead: str  # before the open marker; a parser may put it in either field
    reasoning: str
    answer: str


def text_split_mismatch(output: TracedOutput, vocabulary: Vocabulary) -> Iterator[Finding]:
    choice = output.choice
    is_simple = len(output.spans) == 1 and not output.stray_closes and not output.places("turn_start")
    if not (choice.has_text_fields and is_simple and vocabulary.knows(choice.tokens)) or output.ending == "stop_string":
        return
    if mismatch := _mismatch(output, _spell(output, vocabulary)):
        index, problem = mismatch
        yield Finding(
            "text_split_mismatch",
            index,
            f"The token ids are right, but the response {problem}. The fault is the parser's, not the budget's.",
            "Check that --reasoning-parser fits this model and its chat template.",
            {"reasoning_characters": len(choice.reasoning), "content_characters": len(choice.content)},
        )


def _spell(output: TracedOutput, vocabulary: Vocabulary) -> _Spelled:
    (span,) = output.spans
    tokens = output.tokens[:-1] if output.ending == "stop_token" else output.tokens
    first = max(span.first, 0)
    reasoning_end = min([len(tokens) if span.close is None else span.close, *output.places("tool_start")])
    lead_end = max(first - len(output.markers.start), 0)
    conventions = vocabulary.of_trace(output.trace.start)
    return _Spelled(
        lead=_bare(vocabulary.text(tokens[:lead_end])),
        reasoning=_bare(vocabulary.reasoning_text(tokens[first:reasoning_end], conventions)),
        answer=_bare(vocabulary.answer_text(tokens[span.until :], conventions)),
    )


def _mismatch(output: TracedOutput, spelled: _Spelled) -> tuple[int, str] | None:
    (span,) = output.spans
    reasoning, content = _bare(output.choice.reasoning), _bare(output.choice.content)
    has_calls = bool(output.places("tool_start")) or output.choice.has_tool_calls
    answer = content if has_calls else spelled.answer  # the tool parser rewrites it, so it cannot be checked

    reasoning_is_right = reasoning in (spelled.reasoning, spelled.lead + spelled.reasoning)
    if not reasoning_is_right and not (has_calls and reasoning.startswith(spelled.reasoning)):
        if spelled.reasoning and spelled.reasoning in content:
            return max(span.first, 0), "puts the reasoning in content"
        if answer and reasoning.endswith(answer):
            return span.until, "puts the answer in reasoning"
        return max(span.first, 0), "drops or alters some of the reasoning"
    if content in (answer, spelled.lead + answer):
        return None
    if answer in content:
        return span.until, "puts the reasoning or its marker in content"
    return span.until, "drops some of the answer"


def _bare(text: str) -> str:
    """Parsers trim white space, and hold back a character that the last token left unfinished."""
    return "".join(text.split()).replace("\ufffd", "")
