"""The API key: where it comes from, and how it is kept out of all that is stored."""

from __future__ import annotations

import json
import os
import re

KEY_VARIABLES = ("MARKERTRACE_API_KEY", "VLLM_API_KEY")
KEY_ADVICE = f"Put the right one in {KEY_VARIABLES[0]}."
PLACEHOLDER = b"[api-key]"
#: From these lengths on, a key will not turn up in evidence by chance. A plain one is all letters or all digits.
MIN_DISTINCTIVE_LENGTH, MIN_DISTINCTIVE_PLAIN_LENGTH = 6, 12


def api_key() -> str | None:
    for name in KEY_VARIABLES:
        if key := os.environ.get(name, "").strip():
            return key
    return None


class Redactor:
    """Replaces the key with a placeholder.

    A distinctive key is replaced wherever it stands. A key such as "EMPTY" or "1234" is also an ordinary word or token
    id, so each method says how far it goes for its kind of text.
    """

    def __init__(self, key: str | None) -> None:
        self._key = key or ""
        in_json = json.dumps(self._key)[1:-1]
        self._spelling = b"|".join(re.escape(os.fsencode(each)) for each in (in_json, self._key))

    def in_evidence(self, content: bytes) -> bytes:
        """For replies, traces and our own documents. An ordinary word stays, as replacing it could change a verdict."""
        return self._replace(content, self._spelling) if self._is_distinctive else content

    def in_command(self, content: bytes) -> bytes:
        """For a site's commands and their output. An ordinary word goes too, unless it is part of a longer one."""
        if self._is_distinctive:
            return self._replace(content, self._spelling)
        return self._replace(content, rb"(?<![A-Za-z0-9])(?:%b)(?![A-Za-z0-9])" % self._spelling)

    def in_error_page(self, content: bytes) -> bytes:
        """Error pages quote keys, and hold no evidence to spoil, so every occurrence goes."""
        return self._replace(content, self._spelling)

    def in_command_text(self, text: str) -> str:
        return self.in_command(text.encode(errors="surrogateescape")).decode(errors="surrogateescape")

    def put_back(self, argument: str) -> str:
        """Makes an argument of a stored command fit to run again."""
        return argument.replace(PLACEHOLDER.decode(), self._key) if self._key else argument

    @property
    def _is_distinctive(self) -> bool:
        is_plain = self._key.isalpha() or self._key.isdigit()
        return len(self._key) >= (MIN_DISTINCTIVE_PLAIN_LENGTH if is_plain else MIN_DISTINCTIVE_LENGTH)

    def _replace(self, content: bytes, pattern: bytes) -> bytes:
        if not self._key:
            return content
        # A placeholder matches as a whole, so that a second pass leaves it alone even if the key is "key".
        return re.sub(re.escape(PLACEHOLDER) + b"|" + pattern, PLACEHOLDER, content)
