"""The text around a close, or at an output's end, quoted so that it can be nothing but text on a terminal."""

from __future__ import annotations

import json
from collections.abc import Sequence
from itertools import groupby

from markertrace.analyzers.findings.finding import in_tokens
from markertrace.analyzers.findings.vocabulary import Vocabulary
from markertrace.analyzers.receipts.entry import Close, Entry
from markertrace.analyzers.verdicts.codes import FORCED
from markertrace.format.masking import HIDDEN
from markertrace.text import printable

#: On each side of a close.
CONTEXT_TOKENS = 24


def around(close: Close, entry: Entry, vocabulary: Vocabulary) -> list[str]:
    """A line each for the text before it, the close with any phrase that was forced along with it, and the rest."""
    if entry.output is None or not vocabulary.has_text:
        return []
    tokens = entry.output.token_ids[: entry.tokens]
    first = min(close.index, close.index if close.first_forced_index is None else close.first_forced_index)
    until = close.index + len(close.origins)
    origins = entry.output.stored_origins()
    while close.verdict == FORCED and until < len(tokens) and origins.get(until) == FORCED:
        until += 1
    return [
        f"before  {_last_of(tokens[:first], vocabulary)}",
        f"close   {_quoted(tokens[first:until], vocabulary)}",
        f"after   {_first_of(tokens[until:], vocabulary)}",
    ]


def at_the_end(entry: Entry, vocabulary: Vocabulary) -> list[str]:
    if entry.output is None or not vocabulary.has_text or not entry.tokens:
        return []
    return [f"last    {_last_of(entry.output.token_ids[: entry.tokens], vocabulary)}"]


def _last_of(tokens: Sequence[int], vocabulary: Vocabulary) -> str:
    count = _with_whole_runs(tokens[::-1])
    return ("... " if count < len(tokens) else "") + _quoted(tokens[len(tokens) - count :], vocabulary)


def _first_of(tokens: Sequence[int], vocabulary: Vocabulary) -> str:
    count = _with_whole_runs(tokens)
    return _quoted(tokens[:count], vocabulary) + (" ..." if count < len(tokens) else "")


def _with_whole_runs(tokens: Sequence[int]) -> int:
    """How many of the first tokens to show. A run of hidden ones is not cut, so that its count is the true one."""
    count = min(CONTEXT_TOKENS, len(tokens))
    while count < len(tokens) and tokens[count - 1] == tokens[count] == HIDDEN:
        count += 1
    return count


def _quoted(tokens: Sequence[int], vocabulary: Vocabulary) -> str:
    """Only what stands within quotes is the model's own text."""
    parts = []
    for lack, members in groupby(tokens, lambda token: _why_no_text(token, vocabulary)):
        run = list(members)
        if lack:
            parts.append(f"({in_tokens(len(run))} {lack})")
        else:
            parts.append(printable(json.dumps(vocabulary.text(run, special=True), ensure_ascii=False)))
    return " ".join(parts) or "(nothing)"


def _why_no_text(token: int, vocabulary: Vocabulary) -> str:
    if token == HIDDEN:
        return "not logged"
    return "" if vocabulary.knows([token]) else "that the tokenizer lacks"
