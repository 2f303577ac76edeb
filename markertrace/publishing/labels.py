"""The private values of one bundle, and the label that stands for each: one host is always `anon-host-1`."""

from __future__ import annotations

import ipaddress
import json
import re
from collections import Counter
from collections.abc import Iterator

import ahocorasick

#: A label has a prefix because real machines are named host-1 and gpu-2 too.
LABEL = re.compile(r"anon-[a-z-]{1,20}-\d+")
#: In JSON or TOML, a word can also begin after an escaped line break.
_AFTER_AN_ESCAPE = r"(?<=\\[nrt])"
_UNMISTAKABLE = re.compile(
    r"(?P<login>://[^\s/@]{1,300}@)"  # no mail address: it stays whole, for the scanner to find its password
    r"|(?P<gpu>(?:GPU|MIG)-[0-9a-fA-F]{8}-[0-9a-fA-F-]{27})"
    rf"|(?:(?<![\w.+\\-])|{_AFTER_AN_ESCAPE})(?P<mail>[\w.+-]{{1,64}}+@(?:[\w-]{{1,63}}\.){{1,8}}[^\W\d_]{{2,}}\b)"
    rf"|(?:(?<![A-Za-z0-9])(?<!\d\.)|{_AFTER_AN_ESCAPE})"
    r"(?P<ip>(?:\d{1,3}\.){3}\d{1,3}(?!\.?\d)|(?i:f[c-e][0-9a-f]{2}(?::[0-9a-f]{0,4}){1,6}:[0-9a-f]{1,4})\b)"
)
_PRIVATE_RANGES = "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10 169.254.0.0/16 fc00::/7 fe80::/10"
_PRIVATE_NETWORKS = [ipaddress.ip_network(network) for network in _PRIVATE_RANGES.split()]
#: These identify nobody: they name too many users and hosts, or state results.
_COMMON_WORDS = {"root", "user", "admin", "test", "runner", "server", "localhost", "vllm", "none", "null", "true"}
_COMMON_WORDS |= {"false", "forced", "sampled", "unknown", "passed", "failed", "waived", "reconciled"}
_MIN_SEARCHED_LENGTH = 4
_MAX_PLAIN_WORD = 11
#: A value this long is no accident, so it is found even inside a word.
_MIN_LENGTH_INSIDE_A_WORD = 16


class Labels:
    """It first learns every value. After `finish_learning`, `in_text` replaces them."""

    def __init__(self) -> None:
        #: How many replacements were made, by kind.
        self.used: Counter[str] = Counter()
        #: The known values that stood in some text.
        self._found: set[str] = set()
        self._labels: dict[str, tuple[str, int]] = {}
        self._counts: Counter[str] = Counter()
        #: For each value that is searched for: whether it is a plain word, which may also be a key or a word of ours.
        self._searched = ahocorasick.Automaton()
        self.is_learning = True

    def label(self, kind: str, value: str) -> str:
        """For a whole field. The value is not searched for elsewhere."""
        if not value or LABEL.fullmatch(value):
            return value
        if value not in self._labels:
            self._counts[kind] += 1
            self._labels[value] = kind, self._counts[kind]
        kind, number = self._labels[value]
        self.used[kind] += 1
        return f"anon-{kind}-{number}"

    def learn(self, kind: str, value: str, *, even_a_plain_word: bool = False) -> str:
        """As `label`, and the value is replaced in all text, unless it may well stand there by chance."""
        is_ordinary = len(value) < _MIN_SEARCHED_LENGTH or value.isdigit() or value.lower() in _COMMON_WORDS
        is_plain_word = value.isalpha() and len(value) <= _MAX_PLAIN_WORD
        if not is_ordinary and (even_a_plain_word or not is_plain_word):
            self._search_for(value, is_plain_word)
        return self.label(kind, value)

    def redact(self, text: str) -> None:
        """It is replaced however ordinary it is."""
        for spelling in _spellings_of(text):
            self.label("secret", spelling)
            self._search_for(spelling, is_plain_word=False)

    def has_found(self, redacted: str) -> bool:
        return not self._found.isdisjoint(_spellings_of(redacted))

    def _search_for(self, value: str, is_plain_word: bool) -> None:
        if self.is_learning and value and not LABEL.fullmatch(value) and not self._searched.exists(value):
            self._searched.add_word(value, (value, is_plain_word))

    def finish_learning(self) -> None:
        self._searched.make_automaton()
        self.is_learning = False

    def in_text(self, text: str, *, plain_words: bool = True) -> str:
        if self.is_learning:
            return text
        parts, end = [], 0
        for start, value in self._known_in(text, plain_words):
            parts += [text[end:start], self.label("", value)]
            end = start + len(value)
            self._found.add(value)
        return _UNMISTAKABLE.sub(self._label_of_form, "".join([*parts, text[end:]]))

    def survivor(self, public: str) -> str | None:
        """A known value that is still in the text."""
        return next((value for _, value in self._known_in(LABEL.sub(" ", public), plain_words=False)), None)

    def _known_in(self, text: str, plain_words: bool) -> Iterator[tuple[int, str]]:
        """Each value with its index, from the left. Of two that begin together, the longer wins."""
        matches = self._searched.iter(text) if len(self._searched) else ()
        found = [(last + 1 - len(value), value) for last, (value, is_plain) in matches if plain_words or not is_plain]
        end = 0
        for start, value in sorted(found, key=lambda each: (each[0], -len(each[1]))):
            if start >= end and _stands_alone(value, text, start):
                end = start + len(value)
                yield start, value

    def _label_of_form(self, match: re.Match[str]) -> str:
        if match["gpu"]:
            return self.label("gpu", match[0])
        if match["mail"] or (match["ip"] and _is_private_address(match[0])):
            return self.label("address", match[0])
        return match[0]


def _spellings_of(text: str) -> tuple[str, str]:
    """Itself, and as JSON spells it, as in a tool call's arguments."""
    return text, json.dumps(text)[1:-1]


def _stands_alone(value: str, text: str, start: int) -> bool:
    """`node1` does not in `node10`."""
    if len(value) >= _MIN_LENGTH_INSIDE_A_WORD:
        return True
    before = text[max(start - 2, 0) : start]
    after = text[start + len(value) : start + len(value) + 1]
    follows_an_escape = before in ("\\n", "\\r", "\\t")
    return (follows_an_escape or not _is_part_of_a_word(before[-1:])) and not _is_part_of_a_word(after)


def _is_part_of_a_word(character: str) -> bool:
    """Some scripts put no space between words, so only ASCII counts."""
    return character.isascii() and character.isalnum()


def _is_private_address(text: str) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    return any(address in network for network in _PRIVATE_NETWORKS)
