"""Turns identifiers and secrets into stable labels: the same value is always the same `anon-host-1`."""

from __future__ import annotations

import functools
import ipaddress
import re
from collections import Counter
from typing import Any

from markertrace.bundles.layout import JOURNAL_COMMAND_OUTPUT
from markertrace.bundles.publishing.known_values import ANON_LABEL, KnownValues

_HEX = "[0-9a-fA-F]"
_UUID = rf"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}"
_ASSIGNED = r"""\\?["']?\s{0,3}[=:]\s{0,3}\\?["']?"""
#: After a quote, all up to the closing one. Otherwise up to white space, less the punctuation that follows it.
_VALUE = (
    r"""(?P<value>(?<=\\")[^"\\\n]++|(?<=")(?:[^"\\\n]|\\.)++|(?<=')[^'\n]++"""
    r"""|(?:[,;)}\]]*+[^\s"'\\,;)}\]]++)++)"""
)
#: Between a flag and its value, on a command line or in a list of arguments.
_AFTER_A_FLAG = r"""(?:\\?["'],\s{0,40}|=|\s{1,40}(?:- )?)\\?["']?"""
_SECRET_NAME = (
    r"(?:api[_-]?key|access[_-]?key|secret(?:[_-]?key)?|passw(?:or)?d|credentials?|cache_salt"
    r"|(?:hf|auth|access|api|session|github)[_-]?token)"
)
_SECRET_FLAG = re.compile(rf"--(?:[a-z]{{1,20}}[_-]){{0,3}}(?:{_SECRET_NAME}|token|key)")
#: What `token` means in the evidence: an id, or one of a tokenizer's markers.
_MODEL_TOKEN = re.compile(r"-?\d{1,7}(?:[,.:].*)?|token_id:\d+|[<\[{].*|null|None", re.DOTALL)
_FILE_ENDINGS = "py|md|sh|cu|cc|so|gz|xz|js|ts|rs|go|pt|in|id"
_HOST_NAME = r"(?:host(?:_?name)?|node(?:_?name)?|pod(?:_?name)?)"
_DOMAINS = (
    "com|net|org|io|ai|dev|app|cloud|edu|gov|co|us|eu|uk|de|fr|cn|jp"
    "|internal|local|localdomain|lan|corp|intra|intranet|private|home|svc|cluster|example|test|invalid"
)
_API_PATH = re.compile(r"/(?:v1(?:/(?:chat|completions|models|responses))*|health|metrics|version|tokenize)")

#: Private values in any text, by kind. They apply in order: an earlier pattern takes text that a later one
#: would only cut up. Where a pattern has a group named `value`, only that group is replaced.
_PATTERNS = [
    (kind, re.compile(pattern))
    for kind, pattern in (
        ("secret", r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)"),
        ("secret", r"\b(?:[Bb]earer|Authorization: Basic) (?P<value>[\w.~+/=-]{8,})"),
        ("secret", r"\b(?:sk-|hf_|gh[pousr]_|github_pat_|glpat-|xox[abprs]-|nvapi-|AKIA|ASIA|AIza)[\w-]{12,}"),
        ("secret", r"(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*"),
        ("secret", rf"(?i){_SECRET_NAME}{_ASSIGNED}{_VALUE}"),
        ("secret", rf"(?i)\bauthorization{_ASSIGNED}(?:[a-z][\w-]{{0,30}} {{1,5}})?{_VALUE}"),
        ("secret", r"""[?&](?:token|key|sig)=(?P<value>[^\s"'\\,;&)}\]]+)"""),
        ("secret", rf"(?:_TOKEN|_KEY){_ASSIGNED}{_VALUE}"),
        ("token", rf"(?i)(?:(?<![a-z0-9])token|_key){_ASSIGNED}{_VALUE}"),
        ("secret", rf"{_SECRET_FLAG.pattern}{_AFTER_A_FLAG}{_VALUE}"),
        ("secret", rf"""(?<![\w-])(?:-u|--user)(?:{_AFTER_A_FLAG})?(?P<value>[\w.@-]{{1,100}}+:[^\s"'\\]+)"""),
        ("secret", r"://(?P<value>[\w.-]{0,100}+:(?!\d+/)[^\s@\"']{1,200}+)@"),
        ("secret", r"://(?P<value>[^\s/@\"']{1,300}+)@"),
        ("user", rf"""(?i)\buser(?:_?name)?(?: ?= ?|": ?)["']{_VALUE}"""),
        ("gpu", rf"(?:GPU|MIG)-{_HEX}{{8}}[0-9a-fA-F-]*"),
        ("request", r"\b(?:chatcmpl|cmpl|resp|req)[-_](?=[\w.-]{0,80}\d)[\w.-]{7,}\w"),
        ("id", _UUID),
        ("address", r"(?<![\w.+/-])[\w.+-]{1,64}+@(?!sha256:)(?:[\w-]++(?:\.[\w-]++)++|[A-Za-z][\w-]*+)"),
        ("host", r"://(?:[\w-]+@)?(?P<value>[\w.-]*\w)"),
        ("url", r"://[\w.:@\[\]-]*(?P<value>/[^\s\"'<>)\\]*[\w/])"),
        ("address", rf"(?<![\w:])(?:{_HEX}{{2}}:){{5}}{_HEX}{{2}}(?![\w:])"),
        ("address", r"(?<![\w.])(?:\d{1,3}\.){3}\d{1,3}(?!\.?\d)"),
        ("ipv6", rf"(?<![\w:])(?:{_HEX}{{0,4}}:){{2,7}}{_HEX}{{1,4}}(?![\w:])"),
        ("host", r"\bip(?:-\d{1,3}){4}\b"),
        ("path", r"""(?<=["'])~?/\w[^"'\n ]{0,300}+ [^"'\n]{1,300}+(?=["'])"""),
        ("path", r"(?<![\w<>./*~-])(?:~|\.\.?)?/\.?\w[\w.@+=~/-]*[\w/]"),
        ("path", r"\b[A-Z]:\\{1,2}[\w.\\-]+"),
        ("host", rf"(?i)(?<![\w.-])(?:[a-z0-9-]{{1,63}}\.){{1,8}}(?:{_DOMAINS})(?![\w-]|\.\w)"),
        ("host", rf"(?<![\w.-])(?:[a-zA-Z0-9-]{{1,63}}+\.){{2,8}}(?!{_FILE_ENDINGS})[a-z]{{2}}(?![\w(-]|\.\w)"),
        ("host", r"(?<![\w.-])(?P<value>[A-Za-z][A-Za-z0-9.-]{2,100}):\d{4,5}(?![\w.])"),
        ("host", rf"(?i)\b{_HOST_NAME}{_ASSIGNED}(?P<value>\w[\w.-]*\w)"),
        ("process", rf"(?i)\bp?pid(?:{_ASSIGNED}| )(?P<value>\d+)"),
        ("container", rf"(?i)\bcontainer(?:[_ ]?(?:id|name))?{_ASSIGNED}(?P<value>\w[\w.-]*\w)"),
        ("request", r"""(?<=[\s="'`(])[0-9a-f]{32}\b"""),
        ("container", r"(?<!sha256:)\b(?=\d{0,63}[a-f])(?:[0-9a-f]{64}|[0-9a-f]{12})\b"),
    )
]
#: JSON members whose whole value is private, whatever it looks like.
_MEMBERS = [
    (kind, re.compile(pattern, re.IGNORECASE))
    for kind, pattern in (
        ("secret", rf"(?:.*[_-])?{_SECRET_NAME}|authorization|cookie"),
        ("secret", r"(?-i:.*_(?:TOKEN|KEY))"),
        ("token", r"(?:.*[_-])?token|.*[_-]key"),
        ("user", r"user(?:_?name)?"),
        ("gpu", r"(?:gpu_)?uuid"),
        ("host", rf"(?:.*_)?{_HOST_NAME}"),
        ("process", r"p?pid|process_id"),
        ("container", r"container(?:_?(?:id|name))?"),
        ("request", r"(?:x-)?request[_-]id|response_id"),
        ("id", r"system_fingerprint|(?:remote_)?engine_id"),
        # A user's command can print anything, so none of it is taken to be harmless.
        ("output", JOURNAL_COMMAND_OUTPUT),
    )
]
#: Names of so many users and hosts that they identify nobody, and are words of the evidence besides.
_COMMON = frozenset({"root", "user", "admin", "test", "runner", "server", "localhost", "vllm", "none", "null", "true"})
_MIN_SEARCHED_LENGTH = 4
_MIN_SEARCHED_DIGITS = 5
#: A run of letters that is longer than this is taken to be no ordinary word.
_MAX_PLAIN_WORD = 11


class AnonLabels:
    """The private values found so far, and the label of each.

    It learns as it replaces. Give it every text once and discard the results, then again for the public texts:
    a host that only the last file shows to be one is then also replaced in the first.
    """

    def __init__(self) -> None:
        #: Runs of hex digits that are known to be hashes, and so are no container or request.
        self.hashes: set[str] = set()
        #: How many replacements were made, by kind.
        self.used: Counter[str] = Counter()
        self._labels: dict[str, tuple[str, int]] = {}
        self._counts: Counter[str] = Counter()
        self._anywhere = KnownValues()
        self._in_prose = KnownValues()
        #: Texts with nothing private, by what is known so far. A sweep has the same keys and prompts many times over.
        self._clean_texts: set[str] = set()

    def label(self, kind: str, value: str, *, everywhere: bool = False) -> str:
        """The value's label. With `everywhere`, the value is also replaced in all later text."""
        if not value or ANON_LABEL.fullmatch(value):
            return value
        if value not in self._labels:
            self._counts[kind] += 1
            self._labels[value] = kind, self._counts[kind]
        if everywhere:
            self._search_for(value, self._anywhere)
        return self._label_of_known(value)

    def learn(self, kind: str, value: str) -> str:
        """The value's label. The value is also searched for in later text, as widely as is safe for the evidence."""
        min_length = _MIN_SEARCHED_DIGITS if value.isdigit() else _MIN_SEARCHED_LENGTH
        if len(value) < min_length or value.lower() in _COMMON or kind == "output":
            return self.label(kind, value)
        if value.isdigit() or (value.isalpha() and len(value) <= _MAX_PLAIN_WORD):
            self._search_for(value, self._in_prose)  # outside prose, a plain word or number may be a key or a count
            return self.label(kind, value)
        return self.label(kind, value, everywhere=True)

    def text(self, text: str) -> str:
        """The text with labels for the values that are known, and for those that a pattern finds."""
        if text in self._clean_texts:
            return text
        public = self._labelled(text)
        if public == text:
            self._clean_texts.add(text)
        return public

    def _labelled(self, text: str) -> str:
        is_prose = " " in text
        text = self._anywhere.replace(text, self._label_of_known)
        if is_prose:
            text = self._in_prose.replace(text, self._label_of_known)
        for kind, pattern in _PATTERNS:
            text = pattern.sub(functools.partial(self._replace, kind), text)
        return text

    def json(self, value: Any, key: str = "") -> Any:
        """A JSON value with labels. `key` is the name that it has in its object."""
        if isinstance(value, dict):
            is_logprob = "logprob" in value  # there, `token` is a piece of the reply
            return {self.text(name): self.json(each, "" if is_logprob else name) for name, each in value.items()}
        if isinstance(value, list):
            return self._json_list(value, key)
        if kind := _kind_of_member(key, value):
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
        return next((self._label_of_known(value) for _, value in self._anywhere.find(text)), None)

    def _search_for(self, value: str, known: KnownValues) -> None:
        if value not in known:
            known.add(value)
            self._clean_texts.clear()

    def _label_of_known(self, value: str) -> str:
        kind, number = self._labels[value]
        self.used[kind] += 1
        return f"anon-{kind}-{number}"

    def _json_list(self, items: list[Any], key: str) -> list[Any]:
        if all(type(item) is int for item in items):
            return items
        public = []
        follows_secret_flag = False  # as in ["--api-key", "abc"]
        for item in items:
            public.append(self.json(item, "secret" if follows_secret_flag else key))
            follows_secret_flag = isinstance(item, str) and bool(_SECRET_FLAG.fullmatch(item))
        return public

    def _replace(self, kind: str, match: re.Match[str]) -> str:
        group = "value" if "value" in match.re.groupindex else 0
        value = match[group]
        if self._is_harmless(kind, value):
            return match[0]
        before = match.string[match.start() : match.start(group)]
        after = match.string[match.end(group) : match.end()]
        return before + self._label_of_match(kind, value) + after

    def _is_harmless(self, kind: str, value: str) -> bool:
        if value in self.hashes or _API_PATH.fullmatch(value) or ANON_LABEL.fullmatch(value.lstrip("/")):
            return True
        if kind == "ipv6":
            return not _is_address(value)
        return kind == "token" and bool(_MODEL_TOKEN.fullmatch(value))

    def _label_of_match(self, kind: str, value: str) -> str:
        if kind == "url":
            return "/" + self.label("path", value)  # not learnt: /models is private after a host, and nowhere else
        if _is_address(value):
            return self.learn("address", value)
        return self.learn("secret" if kind == "token" else kind, value)


def _kind_of_member(key: str, value: object) -> str | None:
    """The kind of private value that a JSON member holds, if its name gives that away."""
    if type(value) not in (str, int):
        return None
    kind = _kind_of_key(key)
    if kind != "token":
        return kind
    return "secret" if isinstance(value, str) and not _MODEL_TOKEN.fullmatch(value) else None


@functools.lru_cache(maxsize=1024)
def _kind_of_key(key: str) -> str | None:
    return next((kind for kind, names in _MEMBERS if names.fullmatch(key)), None)


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True
