"""Fits text to a terminal, and keeps other people's text inert there."""

import textwrap
from collections.abc import Iterable, Sequence


def printable(text: str, *, lines: bool = False) -> str:
    """Spell out control characters, so that nothing in `text` can move the cursor or set a title."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or (lines and c == "\n") else ascii(c)[1:-1] for c in text)


def shorten(text: str, limit: int = 120) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def wrapped(text: str, width: int, first_indent: str = "", indent: str = "") -> list[str]:
    """Ids, flags and paths are never broken, so that they can be copied."""
    return textwrap.TextWrapper(width, first_indent, indent, break_long_words=False, break_on_hyphens=False).wrap(text)


def aligned(rows: Iterable[Sequence[str]]) -> list[str]:
    """A line for each row, with the cells in columns."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
