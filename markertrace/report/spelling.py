"""What stands for a token on the page: its text, or else its id."""

from __future__ import annotations

from collections.abc import Sequence

from markertrace.analyzers.findings.vocabulary import Vocabulary
from markertrace.text import shorten

_PART_OF_A_CHARACTER = "\ufffd"
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens
_LONGEST_TEXT = 40
_VISIBLE = str.maketrans({"\n": "\u21b5", "\t": "\u21e5"})


class Speller:
    def __init__(self, tokenizer: str | None) -> None:
        self._vocabulary = Vocabulary(tokenizer)
        self.has_text = self._vocabulary.has_text
        #: Any such id suggests that this is another model's tokenizer.
        self.strangers: set[int] = set()

    def one(self, token: int) -> str:
        return self.each([token])[0]

    def each(self, tokens: Sequence[int]) -> list[str]:
        """A character of several tokens is shown on the last of them."""
        if not self.has_text:
            return [str(token) for token in tokens]
        labels: list[str] = []
        while (at := len(labels)) < len(tokens):
            pieces = (self._text(tokens[at : at + count]) for count in range(1, _LONGEST_CHARACTER + 1))
            for before, text in enumerate(pieces):
                if not text.endswith(_PART_OF_A_CHARACTER):
                    labels += ["\u2026"] * before + [text] if text else [f"#{tokens[at]}"]
                    break
            else:
                labels.append(self._text(tokens[at : at + 1]))
        return [shorten(label.translate(_VISIBLE), _LONGEST_TEXT) for label in labels]

    def _text(self, tokens: Sequence[int]) -> str:
        strangers = [token for token in tokens if token < 0 or not self._vocabulary.knows([token])]
        self.strangers.update(strangers)
        return "" if strangers else self._vocabulary.text(tokens, special=True)
