"""Keeps other people's text inert on a terminal."""


def printable(text: str, *, lines: bool = False) -> str:
    """Spell out control characters, so that nothing in `text` can move the cursor or set a title."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or (lines and c == "\n") else ascii(c)[1:-1] for c in text)


def shorten(text: str, limit: int = 120) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."
