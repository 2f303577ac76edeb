"""The API key: where it comes from, and how it is kept out of all that is stored."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from itertools import pairwise

KEY_VARIABLES = ("MARKERTRACE_API_KEY", "VLLM_API_KEY")
KEY_ADVICE = f"Put the right one in {KEY_VARIABLES[0]}."
PLACEHOLDER = b"[api-key]"
#: From these lengths on, a key will not turn up in evidence by chance. A plain one is all letters or all digits.
MIN_DISTINCTIVE_LENGTH, MIN_DISTINCTIVE_PLAIN_LENGTH = 6, 12


#: So much of the text before a placeholder shows where the key stands, as in `--api-key", "`.
_CONTEXT_CHARACTERS = 12


def api_key() -> str | None:
    """The one to send."""
    return next(iter(_keys_in_environment()), None)


def _keys_in_environment() -> list[str]:
    return [key for name in KEY_VARIABLES if (key := os.environ.get(name, "").strip())]


class Redactor:
    """Replaces keys with a placeholder: the one that is sent, and any other in the environment, such as the server's.

    A distinctive key is replaced wherever it stands. A key such as "EMPTY" or "1234" is also an ordinary word or token
    id, so each method says how far it goes for its kind of text.
    """

    def __init__(self, key: str | None) -> None:
        self._sent_key = key
        self._keys = {key, *_keys_in_environment()} if key else set(_keys_in_environment())

    def learn(self, stored: str, fresh: str) -> None:
        """Take as a key whatever stands in `fresh` where `stored`, an earlier version of it, has a placeholder.

        A restoration or a rollback may come from a shell that has no key set, and must not store it either.
        """
        stored_lines = stored.splitlines()
        changed_lines = set(fresh.splitlines()).difference(stored_lines)
        for pattern in {pattern for line in stored_lines for pattern in _places_of_keys(line)}:
            for line in changed_lines:
                self._keys.update(re.findall(pattern, line))

    def in_evidence(self, content: bytes) -> bytes:
        """For replies, traces and our own documents. An ordinary word stays, as replacing it could change a verdict."""
        return _replace(content, [_spelling(key) for key in self._longest_first() if _is_distinctive(key)])

    def in_command(self, content: bytes) -> bytes:
        """For a site's commands and their output. An ordinary word goes too, unless it is part of a longer one."""
        patterns = [_spelling(key) if _is_distinctive(key) else _as_a_word(key) for key in self._longest_first()]
        return _replace(content, patterns)

    def in_error_page(self, content: bytes) -> bytes:
        """Error pages quote keys, and hold no evidence to spoil, so every occurrence goes."""
        return _replace(content, [_spelling(key) for key in self._longest_first()])

    def in_command_text(self, text: str) -> str:
        return self.in_command(text.encode(errors="surrogateescape")).decode(errors="surrogateescape")

    def put_back(self, argument: str) -> str:
        """Makes an argument of a stored command fit to run again."""
        return argument.replace(PLACEHOLDER.decode(), self._sent_key) if self._sent_key else argument

    def _longest_first(self) -> list[str]:
        """One key may begin with another."""
        return sorted(self._keys, key=len, reverse=True)


def _places_of_keys(line: str) -> Iterator[str]:
    """For each placeholder in a line, a pattern that finds what stands there in a line like it."""
    for before, after in pairwise(line.split(PLACEHOLDER.decode())):
        start = re.escape(before[-_CONTEXT_CHARACTERS:]) or "^"
        end = re.escape(after[:1]) or "$"
        yield rf"""{start}([^\s"']+?){end}"""


def _is_distinctive(key: str) -> bool:
    is_plain = key.isalpha() or key.isdigit()
    return len(key) >= (MIN_DISTINCTIVE_PLAIN_LENGTH if is_plain else MIN_DISTINCTIVE_LENGTH)


def _spelling(key: str) -> bytes:
    in_json = json.dumps(key)[1:-1]
    return b"|".join(re.escape(os.fsencode(each)) for each in (in_json, key))


def _as_a_word(key: str) -> bytes:
    return rb"(?<![A-Za-z0-9])(?:%b)(?![A-Za-z0-9])" % _spelling(key)


def _replace(content: bytes, patterns: list[bytes]) -> bytes:
    if not patterns:
        return content
    # A placeholder matches as a whole, so that a second pass leaves it alone even if the key is "key".
    return re.sub(b"|".join([re.escape(PLACEHOLDER), *patterns]), PLACEHOLDER, content)
