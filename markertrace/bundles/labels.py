"""Turns identifiers and secrets into stable labels: the same value is always the same `anon-host-1`."""

from __future__ import annotations

import functools
import ipaddress
import re
from collections import Counter
from typing import Any

_HEX = "[0-9a-fA-F]"
_UUID = rf"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}"
_ASSIGNED = r"""\\?["']?\s{0,3}[=:]\s{0,3}\\?["']?"""
_VALUE = r"""(?P<value>[^\s"'\\,;&)}\]]+)"""
_SECRET_NAME = (
    r"(?:api[_-]?key|access[_-]?key|secret(?:[_-]?key)?|passw(?:or)?d|credentials?"
    r"|(?:hf|auth|access|api|session|github)[_-]?token)"
)
_HOST_NAME = r"(?:host(?:_?name)?|node(?:_?name)?|pod(?:_?name)?)"
_DOMAINS = (
    "com|net|org|io|ai|dev|app|cloud|edu|gov|co|us|eu|uk|de|fr|cn|jp"
    "|internal|local|localdomain|lan|corp|intra|intranet|private|home|svc|cluster|example|test|invalid"
)
_API_PATH = re.compile(r"/(?:v1(?:/(?:chat|completions|models|responses))*|health|metrics|version|tokenize)")

#: In order: an earlier pattern takes text that a later one would only cut up.
_PATTERNS = [
    (kind, re.compile(pattern))
    for kind, pattern in (
        ("secret", r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)"),
        ("secret", r"\b(?:[Bb]earer|Authorization: Basic) (?P<value>[\w.~+/=-]{8,})"),
        ("secret", r"\b(?:sk-|hf_|gh[pousr]_|github_pat_|glpat-|xox[abprs]-|nvapi-|AKIA|ASIA|AIza)[\w-]{12,}"),
        ("secret", r"(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*"),
        ("secret", rf"(?i){_SECRET_NAME}{_ASSIGNED}{_VALUE}"),
        ("secret", rf"(?:_TOKEN|_KEY|[?&](?:token|key|sig))={_VALUE}"),
        ("secret", rf"--(?:api-key|hf-token|token|password) {_VALUE}"),
        ("secret", r"://(?P<value>[^\s/@\"']{1,300})@"),
        ("gpu", rf"(?:GPU|MIG)-{_HEX}{{8}}[0-9a-fA-F-]*"),
        ("request", r"\b(?:chatcmpl|cmpl|resp|req)[-_](?=[\w.-]{0,80}\d)[\w.-]{7,}\w"),
        ("id", _UUID),
        ("address", r"(?<![\w.+/-])[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+"),
        ("host", r"://(?:[\w-]+@)?(?P<value>[\w.-]*\w)"),
        ("url", r"://[\w.:@\[\]-]*(?P<value>/[^\s\"'<>)\\]*[\w/])"),
        ("address", rf"(?<![\w:])(?:{_HEX}{{2}}:){{5}}{_HEX}{{2}}(?![\w:])"),
        ("address", r"(?<![\w.])(?:\d{1,3}\.){3}\d{1,3}(?!\.?\d)"),
        ("ipv6", rf"(?<![\w:])(?:{_HEX}{{0,4}}:){{2,7}}{_HEX}{{1,4}}(?![\w:])"),
        ("path", r"(?<![\w<>./*~-])(?:~|\.\.?)?/\.?\w[\w.@+=~/-]*[\w/]"),
        ("path", r"\b[A-Z]:\\{1,2}[\w.\\-]+"),
        ("host", rf"(?i)(?<![\w.-])(?:[a-z0-9-]{{1,63}}\.){{1,8}}(?:{_DOMAINS})(?![\w-]|\.\w)"),
        ("host", r"(?<![\w.-])(?P<value>[A-Za-z][A-Za-z0-9.-]{2,100}):\d{4,5}(?![\w.])"),
        ("host", rf"(?i)\b{_HOST_NAME}{_ASSIGNED}(?P<value>\w[\w.-]*\w)"),
        ("process", rf"(?i)\bp?pid(?:{_ASSIGNED}| )(?P<value>\d+)"),
        ("container", rf"(?i)\bcontainer(?:[_ ]?(?:id|name))?{_ASSIGNED}(?P<value>\w[\w.-]*\w)"),
        ("container", r"(?<!sha256:)\b(?=\d{0,63}[a-f])(?:[0-9a-f]{64}|[0-9a-f]{12})\b"),
    )
]
#: JSON members whose whole value is private, whatever it looks like.
_MEMBERS = [
    (kind, re.compile(pattern, re.IGNORECASE))
    for kind, pattern in (
        ("secret", rf"(?:.*[_-])?{_SECRET_NAME}|authorization|cookie"),
        ("gpu", r"(?:gpu_)?uuid"),
        ("host", rf"(?:.*_)?{_HOST_NAME}"),
        ("process", r"p?pid|process_id"),
        ("container", r"container(?:_?(?:id|name))?"),
        ("request", r"(?:x-)?request[_-]id|response_id"),
        ("id", r"system_fingerprint|(?:remote_)?engine_id"),
        # A user's command can print anything, so none of it is taken to be harmless.
        ("output", r"command_output"),
    )
]
#: With a prefix, because real machines are named host-1 and gpu-2 too.
_LABEL = re.compile(r"anon-[a-z-]+-\d+")
#: Names of so many users and hosts that they identify nobody, and are words of the evidence besides.
_COMMON = frozenset({"root", "user", "admin", "test", "runner", "server", "localhost", "vllm", "none", "null", "true"})


class Labels:
    """Show it everything twice: a host that is learnt from one file is then also found bare in another."""

    def __init__(self) -> None:
        self.hashes: set[str] = set()  # 64 hex digits that are known not to be a container
        self.used: Counter[str] = Counter()
        self._labels: dict[str, tuple[str, int]] = {}
        self._counts: Counter[str] = Counter()
        self._anywhere, self._in_prose = _Finder(), _Finder()

    def label(self, kind: str, value: str, *, everywhere: bool = False) -> str:
        if not value or _LABEL.fullmatch(value):
            return value
        if value not in self._labels:
            self._counts[kind] += 1
            self._labels[value] = kind, self._counts[kind]
        if everywhere:
            self._anywhere.add(value)
        kind, number = self._labels[value]
        self.used[kind] += 1
        return f"anon-{kind}-{number}"

    def learn(self, kind: str, value: str) -> str:
        """A plain word or number may also be a key or a count in the evidence, so it is hunted only in prose."""
        hunted = len(value) >= 4 + value.isdigit() and value.lower() not in _COMMON and kind != "output"
        plain = value.isdigit() or (value.isalpha() and len(value) < 12)
        if hunted and plain:
            self._in_prose.add(value)
        return self.label(kind, value, everywhere=hunted and not plain)

    def text(self, text: str) -> str:
        for finder in (self._anywhere, self._in_prose) if " " in text else (self._anywhere,):
            text = finder.pattern.sub(lambda match: self.label("", match[0]), text)
        for kind, pattern in _PATTERNS:
            text = pattern.sub(functools.partial(self._replace, kind), text)
        return text

    def json(self, value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {self.text(name): self.json(each, name) for name, each in value.items()}
        if isinstance(value, list):
            return value if all(type(each) is int for each in value) else [self.json(each, key) for each in value]
        if type(value) in (str, int) and (kind := next((k for k, names in _MEMBERS if names.fullmatch(key)), None)):
            return self.learn(kind, str(value))
        if not isinstance(value, str):
            return value
        if key.endswith("sha256"):
            self.hashes.add(value)
        if key in ("model", "path", "root") and value.startswith("/") and not _API_PATH.fullmatch(value):
            return self.learn("path", value)  # whole, as it may have spaces
        return self.text(value)

    def survivor(self, text: str) -> str | None:
        """The label of a known value that is still in the text."""
        found = (value for value in self._anywhere.pattern.findall(text) if not _LABEL.fullmatch(value))
        return next((self.label("", value) for value in found), None)

    def _replace(self, kind: str, match: re.Match[str]) -> str:
        group = "value" if "value" in match.re.groupindex else 0
        value = match[group]
        harmless = value in self.hashes or _API_PATH.fullmatch(value) or _LABEL.fullmatch(value.lstrip("/"))
        if harmless or (kind == "ipv6" and not _is_address(value)):
            return match[0]
        if kind == "url":
            label = "/" + self.label("path", value)  # only here: /models is private after a host, and nowhere else
        else:
            label = self.learn("address" if kind == "ipv6" or _is_address(value) else kind, value)
        return match.string[match.start() : match.start(group)] + label + match.string[match.end(group) : match.end()]


class _Finder:
    """Finds known values. It finds labels too, so that no value is found inside one."""

    def __init__(self) -> None:
        self._values: set[str] = set()
        self._pattern: re.Pattern[str] | None = None

    def add(self, value: str) -> None:
        if value not in self._values:
            self._values.add(value)
            self._pattern = None

    @property
    def pattern(self) -> re.Pattern[str]:
        if self._pattern is None:
            longest_first = sorted(self._values, key=lambda value: (-len(value), value))
            self._pattern = re.compile("|".join([_LABEL.pattern, *map(_as_a_whole, longest_first)]))
        return self._pattern


def _as_a_whole(value: str) -> str:
    """So that `node1` leaves `node10` alone, and a folder takes the rest of a path to the path pattern."""
    before = "(?<![A-Za-z0-9])" if len(value) < 16 else ""
    after = r"(?![\w/-]|\.\w)" if value.startswith("/") else "(?![A-Za-z0-9])" if len(value) < 16 else ""
    return before + re.escape(value) + after


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True
