"""Looks for what may still be private in the public text that people and servers wrote. It changes nothing."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from markertrace.publishing import scanner
from markertrace.publishing.labels import LABEL
from markertrace.publishing.random_words import MIN_LENGTH, random_words

_HASH = re.compile(rf"[0-9a-f]{{{MIN_LENGTH},}}")
#: A password that a person chose has no form of its own, so only its name gives it away.
_NAMED_SECRET = re.compile(
    r"""(?:(?:(?i:api[_-]?key|passw(?:or)?d|secret|cookie)|_TOKEN|_KEY)["']? ?[=:] ?"""  # as in password: X
    r"""|--(?:api-key|password|hf-token)(?: +|["'], )|Bearer (?=\S{0,60}\d))"""
    r"""\[?["']?(?![$<{])(?=[^\s"']{0,60}[\d!@#$%^&*-])([^\s"'\\,;)}\]]{6,})"""
)
_PASSWORD_IN_A_URL = re.compile(r"://[^\s/:@]{0,100}:([^\s/@]{1,200})@")
_DOMAINS = "com|net|org|io|ai|dev|app|cloud|edu|gov|local|internal|lan|corp|svc"
_ADDRESS = re.compile(
    r"(?<=://)[\w.:@-]+"  # a URL's host
    r"|(?<![\w./:<~-])(?:"
    r"(?:\d{1,3}\.){3}\d{1,3}\b|(?:[0-9a-fA-F]{1,4}::?){3,7}[0-9a-fA-F]{1,4}\b"  # an IP or a MAC address
    rf"|(?:[\w-]{{1,63}}\.){{1,8}}(?:{_DOMAINS})\b|(?:[\w-]{{1,63}}\.){{2,8}}[a-z]{{2}}\b"  # a host
    r"|~?/(?!v1/)[\w.-]+/[\w./-]+"  # a path
    r")"
)


class Suspect(NamedTuple):
    file: str
    value: str
    #: Such as "a long random word".
    kind: str


class Suspects:
    def __init__(self) -> None:
        self._first_file_of: dict[str, str] = {}  # by text
        self._hash_beginnings: set[str] = set()
        self._names: set[str] = set()

    def add_text(self, file: str, text: str) -> None:
        self._first_file_of.setdefault(text, file)

    def trust_hashes(self, text_of_ours: str) -> None:
        """People may quote those, whole or in part."""
        self._hash_beginnings.update(found[:MIN_LENGTH] for found in _HASH.findall(text_of_ours))

    def trust_name(self, name: str) -> None:
        """A model's name can look random."""
        self._names.update(random_words(name))

    def secrets(self, scratch: Path) -> list[Suspect]:
        found = {suspect.value: suspect for suspect in (*self._by_looks(), *self._by_scanner(scratch))}
        return [suspect for value, suspect in found.items() if not self._is_trusted(value)]

    def addresses(self) -> list[Suspect]:
        found: dict[str, Suspect] = {}
        for text, file in self._first_file_of.items():
            for value in _ADDRESS.findall(text):
                found.setdefault(value, Suspect(file, value, "an address or a path"))
        return [suspect for value, suspect in found.items() if not LABEL.match(value)]

    def other_spellings(self, redacted: str) -> list[Suspect]:
        """Where a text still stands in another case, with other spacing, or inside a longer word."""
        pattern = re.compile(r"\s+".join(map(re.escape, redacted.split())), re.IGNORECASE)
        texts = self._first_file_of.items()
        found = {value: file for text, file in texts for value in pattern.findall(LABEL.sub(" ", text)) if value}
        return [Suspect(file, value, "another spelling of a redacted text") for value, file in found.items()]

    def _by_looks(self) -> Iterator[Suspect]:
        for text, file in self._first_file_of.items():
            yield from (Suspect(file, word, "a long random word") for word in random_words(LABEL.sub(" ", text)))
            named = [*_NAMED_SECRET.findall(text), *_PASSWORD_IN_A_URL.findall(text)]
            yield from (Suspect(file, word, "a key or a password") for word in named)

    def _by_scanner(self, scratch: Path) -> Iterator[Suspect]:
        """It sees each text once and decoded, so that no escape hides a key and a sweep's repeats cost nothing."""
        files = list(self._first_file_of.values())
        first_lines = list(accumulate((text.count("\n") + 1 for text in self._first_file_of), initial=1))
        for line, value, rule in scanner.secrets_in("\n".join(self._first_file_of), scratch):
            yield Suspect(files[bisect_right(first_lines, line) - 1], value, f"a secret ({rule})")

    def _is_trusted(self, value: str) -> bool:
        is_our_hash = bool(_HASH.fullmatch(value)) and value[:MIN_LENGTH] in self._hash_beginnings
        return is_our_hash or value in self._names or bool(LABEL.search(value))
