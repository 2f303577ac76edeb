"""What stands for a token on the page: its text, or else its id."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from markertrace.analyzers.findings.vocabulary import Vocabulary
from markertrace.analyzers.tokenizer import load_tokenizer
from markertrace.format.masking import HIDDEN
from markertrace.text import shorten

_PART_OF_A_CHARACTER = "\ufffd"
_MAX_TOKENS_A_CHARACTER = 4  # UTF-8 takes up to four bytes, and each may be a token
MAX_TOKEN_TEXT = 40
HIDDEN_TEXT = "\u00b7"
_VISIBLE = str.maketrans({"\n": "\u21b5", "\t": "\u21e5"})


class TokenText:
    def __init__(self, tokenizer: str | None) -> None:
        self._vocabulary = Vocabulary(load_tokenizer(tokenizer))
        self.has_text = self._vocabulary.has_text
        #: Ids that the tokenizer lacks. They suggest that it is another model's.
        self.unknown_ids: set[int] = set()

    def one(self, token: int) -> str:
        return self.each([token])[0]

    def each(self, tokens: Sequence[int]) -> list[str]:
        """A text for each token. A character of several tokens is shown on the last of them."""
        texts: list[str] = []
        for is_hidden, run in groupby(tokens, key=lambda token: token == HIDDEN):
            alike = list(run)
            texts += [HIDDEN_TEXT] * len(alike) if is_hidden else self._each_shown(alike)
        return texts

    def _each_shown(self, tokens: Sequence[int]) -> list[str]:
        if not self.has_text:
            return [str(token) for token in tokens]
        texts: list[str] = []
        while len(texts) < len(tokens):
            texts += self._first_texts(tokens[len(texts) : len(texts) + _MAX_TOKENS_A_CHARACTER])
        return [shorten(text.translate(_VISIBLE), MAX_TOKEN_TEXT) for text in texts]

    def _first_texts(self, tokens: Sequence[int]) -> list[str]:
        """The texts of the first token, and of as many more as it takes to finish its last character."""
        for count in range(1, len(tokens) + 1):
            text = self._text(tokens[:count])
            if not text:
                return [f"#{tokens[0]}"]
            if not text.endswith(_PART_OF_A_CHARACTER):
                return ["\u2026"] * (count - 1) + [text]
        return [self._text(tokens[:1])]

    def _text(self, tokens: Sequence[int]) -> str:
        unknown_ids = [token for token in tokens if token < 0 or not self._vocabulary.knows([token])]
        self.unknown_ids.update(unknown_ids)
        return "" if unknown_ids else self._vocabulary.text(tokens, special=True)
