"""Tells a marker that an answer talks about from one that the model used. Only text is needed, so it can err."""

from __future__ import annotations

import re

from markertrace.format.families import MARKER_TEXTS

_FENCE = "```"
_QUOTATION_MARKS = ("`", '"')
_TAG_IN_SINGLE_QUOTES = r"'<[^<>'\s]+>'"
#: Both markers close together within a sentence, as in "between <think> and </think>".
_PAIRS = [rf"(?<=\S ){re.escape(opening)}.{{0,40}}?{re.escape(close)}" for opening, close in MARKER_TEXTS]
_MENTION = re.compile("|".join([_TAG_IN_SINGLE_QUOTES, *_PAIRS]))


def without_quotations(text: str) -> str:
    """The text at the same length, with code, quotations and mentions of both markers struck out."""
    if "<" not in text:
        return text
    lines = _struck_out_between(_FENCE, text).split("\n")
    for mark in _QUOTATION_MARKS:
        lines = [_struck_out_between(mark, line) for line in lines]
    return _MENTION.sub(lambda mention: _struck_out(mention[0]), "\n".join(lines))


def _struck_out_between(mark: str, text: str) -> str:
    """A forced close can cut a quotation in two. Then the marks do not pair, and nothing is struck out."""
    parts = text.split(mark)
    if len(parts) % 2 == 0:
        return text
    parts[1::2] = map(_struck_out, parts[1::2])
    return mark.join(parts)


def _struck_out(text: str) -> str:
    return "_" * len(text)
