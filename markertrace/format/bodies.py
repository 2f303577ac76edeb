"""The JSON of each kind of record about a request, as one type for the writer and the reader.

Positions count from the start of the prompt. `from_json` raises Malformed for what the writer could not have written.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from markertrace.format.masking import HIDDEN, Mark
from markertrace.format.records import OBSERVATIONS
from markertrace.strict_json import field, integers, loads, loads_plain, optional, require, strings, token_ids

#: JSON has no infinity and no NaN, so those are written as strings.
Number = float | str

_RUN = re.compile(rf"([0-9]{{0,6}})([{OBSERVATIONS}])")
_REPEATED_LETTER = re.compile(r"(.)\1+")
MAX_TOKEN_ID = 2**32 - 1
#: A record with marks states its length only in runs, so this bounds what one short line can stand for.
MAX_MASKED_TOKENS = 4096
_LAST_SECOND_OF_9999 = 253_402_300_799
_COMMIT_KEYS = {"at", "seen", "tokens"}
_ONLY_IF_SET = ("suffix", "time", "lead", "turn_after_open", "prefill_only", "masked")
_COMMIT_VALUES = b"0123456789," + OBSERVATIONS.encode()
_COMMIT_WITHOUT_VALUES = b'{"at":"seen":"""tokens":[]}'
#: A request's settings, other than the budget, that can decide a token, and the names that `shaping` lists them by.
SHAPING_NAMES = {
    "logit_bias": "bias",
    "allowed_token_ids": "allowed_ids",
    "bad_words": "bad_words",
    "min_tokens": "min_tokens",
    "structured_outputs": "grammar",
    "trace_decode_token_ids": "replay",
}


@dataclasses.dataclass(slots=True)
class Settings:
    """A request as the worker had it. The prompt appears only as a length, a digest and marker positions."""

    prompt_length: int
    prompt_digest: str | None
    last_open: int  # in the prompt; -1 for none
    last_close: int
    budget: int | None
    max_tokens: int | None
    max_length: int | None
    stop_ids: Sequence[int]
    ignore_eos: bool = False
    top_p: float | None = None
    top_k: int | None = None
    shaping: Sequence[str] = ()
    #: What vLLM appended to the id, which the server's record has too.
    suffix: str | None = None
    #: When this rank admitted it, in seconds since 1970. Ranks need not agree on it.
    time: int | None = dataclasses.field(default=None, compare=False)
    #: The prompt's last ids, where they begin a marker of several tokens.
    lead: Sequence[int] = ()
    #: A turn starts in the prompt after its last open marker, so that marker is in an earlier turn.
    turn_after_open: bool = False
    #: Another engine does its decoding, as in disaggregated prefill.
    prefill_only: bool = False
    #: It was logged under MARKERTRACE_TOKENS=markers, and so has no digest.
    masked: bool = False

    def to_json(self) -> dict[str, Any]:
        value = {
            "prompt": self.prompt_length,
            "digest": self.prompt_digest,
            "open": self.last_open,
            "close": self.last_close,
            "budget": self.budget,
            "max_tokens": self.max_tokens,
            "max_length": self.max_length,
            "stop": self.stop_ids,
            "ignore_eos": self.ignore_eos,
            "top_p": self.top_p,
            "top_k": self.top_k,
            "shaping": self.shaping,
        }
        for key in _ONLY_IF_SET:
            if setting := getattr(self, key):
                value[key] = setting
        return value

    @classmethod
    def from_json(cls, value: Any) -> Settings:
        masked = bool(optional(value, "masked", bool))
        return cls(
            shaping=strings(value, "shaping"),
            prompt_length=field(value, "prompt", int),
            prompt_digest=None if masked else field(value, "digest", str),
            last_open=field(value, "open", int),
            last_close=field(value, "close", int),
            budget=optional(value, "budget", int),
            max_tokens=optional(value, "max_tokens", int),
            max_length=field(value, "max_length", int),
            stop_ids=token_ids(value, "stop"),
            ignore_eos=field(value, "ignore_eos", bool),
            top_p=field(value, "top_p", float, int),
            top_k=field(value, "top_k", int),
            suffix=optional(value, "suffix", str),
            time=read_time(value),
            lead=token_ids(value, "lead") if "lead" in value else (),
            turn_after_open=bool(optional(value, "turn_after_open", bool)),
            prefill_only=bool(optional(value, "prefill_only", bool)),
            masked=masked,
        )


class Commit(NamedTuple):
    """Tokens that the worker committed, with a letter for what this rank observed of each one's row."""

    position: int
    observations: str
    tokens: list[int]
    #: Only from a MaskedCommit: hidden tokens of earlier commits that proved to be the beginning of a marker.
    revealed: Sequence[Mark] = ()

    def to_json(self) -> dict[str, Any]:
        return {"at": self.position, "seen": _to_runs(self.observations), "tokens": self.tokens}

    @staticmethod
    def encode(position: int, observations: str, tokens_json: bytes) -> bytes:
        """The text of `to_json`, for a writer that never holds its tokens as a list. Most of a log is commits."""
        return b'{"at":%d,"seen":"%s","tokens":%s}' % (position, _to_runs(observations).encode(), tokens_json)

    @classmethod
    def from_json(cls, value: Any) -> Commit:
        position = field(value, "at", int)
        runs = field(value, "seen", str)
        tokens = token_ids(value, "tokens")
        return cls(position, _from_runs(runs, len(tokens)), tokens)


class MaskedCommit(NamedTuple):
    """A commit under MARKERTRACE_TOKENS=markers. It is read back as a Commit whose other tokens are HIDDEN."""

    position: int
    observations: str
    #: By position. A marker is known only at its last token, so its first ones may lie before `position`.
    marks: Sequence[Mark]

    def to_json(self) -> dict[str, Any]:
        return {"at": self.position, "seen": _to_runs(self.observations), "marks": self.marks}

    @staticmethod
    def from_json(value: Any) -> Commit:
        position = field(value, "at", int)
        runs = field(value, "seen", str)
        count = sum(int(length or 1) for length, _ in _RUN.findall(runs))
        require(count <= MAX_MASKED_TOKENS, "seen is too long")
        marks = read_marks(value)
        require(not marks or marks[-1][0] < position + count, "a mark lies beyond its tokens")
        tokens = [HIDDEN] * count
        for at, token in marks:
            if at >= position:
                tokens[at - position] = token
        return Commit(position, _from_runs(runs, count), tokens, [mark for mark in marks if mark[0] < position])


class StoreRow(NamedTuple):
    """One store by the budget, in the order of its columns. A log of markers only has no step, logit or top token."""

    step: int | None
    position: int
    row: int
    rows_kept: int  # by its step
    token: int
    logit: Number | None
    probability: Number
    top_token: int | None
    # The budget's own state on the device.
    budget: int
    last_open: int
    last_close: int


class Stores(NamedTuple):
    """Stores, whether their rows were kept or not."""

    rows: list[StoreRow]

    def to_json(self) -> list[tuple[Any, ...]]:
        return [tuple(row) for row in self.rows]

    @classmethod
    def from_json(cls, value: Any) -> Stores:
        rows = [StoreRow(*columns) for columns in _table(value, len(StoreRow._fields))]
        for row in rows:
            whole = [row.position, row.row, row.rows_kept, row.token, row.budget, row.last_open, row.last_close]
            real: list[object] = [row.probability]
            if (row.step, row.logit, row.top_token) == (None, None, None):
                integers(whole, "a store")
            else:
                integers([*whole, row.step, row.top_token], "a store")
                real.append(row.logit)
            require(set(map(type, real)) <= {float, int, str}, "a store's logit is not a number")
        return cls(rows)


class StepRow(NamedTuple):
    """One decode step, with a letter for each of its rows."""

    step: int
    position: int
    rows_kept: int
    observations: str


class Steps(NamedTuple):
    rows: list[StepRow]

    def to_json(self) -> list[tuple[Any, ...]]:
        return [tuple(row) for row in self.rows]

    @classmethod
    def from_json(cls, value: Any) -> Steps:
        rows = [StepRow(*columns) for columns in _table(value, len(StepRow._fields))]
        for row in rows:
            integers([row.step, row.position, row.rows_kept], "a step")
            are_letters = type(row.observations) is str and not row.observations.strip(OBSERVATIONS)
            require(are_letters, "a step's rows are not letters")
        return cls(rows)


class Resume(NamedTuple):
    """The request was added again after a preemption. Earlier commits from `position` on are void."""

    position: int

    def to_json(self) -> dict[str, Any]:
        return {"at": self.position}

    @classmethod
    def from_json(cls, value: Any) -> Resume:
        return cls(field(value, "at", int))


class Lost(NamedTuple):
    """The tracer gave the request up."""

    cause: str

    def to_json(self) -> dict[str, Any]:
        return {"cause": self.cause}

    @classmethod
    def from_json(cls, value: Any) -> Lost:
        return cls(field(value, "cause", str))


class End(NamedTuple):
    length: int  # of the prompt and the commits together
    steps: int | None  # for people; no rule reads it

    def to_json(self) -> dict[str, Any]:
        return {"length": self.length, "steps": self.steps}

    @classmethod
    def from_json(cls, value: Any) -> End:
        length = field(value, "length", int)
        steps = value.get("steps")
        return cls(length, steps if type(steps) is int else None)


RecordBody = Settings | Commit | Stores | Steps | Resume | Lost | End

TYPE_OF_KIND: dict[str, type[RecordBody | MaskedCommit]] = {
    "request": Settings,
    "commit": Commit,
    "marks": MaskedCommit,
    "stores": Stores,
    "steps": Steps,
    "resume": Resume,
    "lost": Lost,
    "end": End,
}
KIND_OF_TYPE = {body_type: kind for kind, body_type in TYPE_OF_KIND.items()}


def decode(kind: str, text: bytes) -> RecordBody:
    require(kind in TYPE_OF_KIND, "its kind is not known")
    if kind == "commit" and (commit := _usual_commit(text)):
        return commit
    return TYPE_OF_KIND[kind].from_json(loads(text))


def read_time(value: Any) -> int | None:
    seconds: int | None = optional(value, "time", int)
    require(seconds is None or 0 <= seconds <= _LAST_SECOND_OF_9999, "time is out of range")
    return seconds


def read_marks(value: Any) -> list[Mark]:
    rows = [integers(row, "a mark", typecode="I") for row in _table(field(value, "marks", list), 2)]
    places = [place for place, _ in rows]
    require(places == sorted(set(places)), "its marks are out of order")
    return [(place, token) for place, token in rows]


def _usual_commit(text: bytes) -> Commit | None:
    """A quick way to read most of a log. None leaves the text to the full checks, which say what is wrong.

    Take the digits, commas and letters out of {"at":7,"seen":"2L","tokens":[5,6]}, and only its keys and brackets are
    left. JSON with that outline can hold no repeated key and only whole numbers, so just their range needs a check.
    """
    if text.translate(None, _COMMIT_VALUES) != _COMMIT_WITHOUT_VALUES:
        return None
    value = loads_plain(text)
    if value.keys() != _COMMIT_KEYS or max(value["tokens"], default=0) > MAX_TOKEN_ID:
        return None
    return Commit(field(value, "at", int), _from_runs(value["seen"], len(value["tokens"])), value["tokens"])


def _table(value: Any, width: int) -> list[list[Any]]:
    is_table = type(value) is list and all(type(row) is list and len(row) == width for row in value)
    require(is_table, f"it is not rows of {width}")
    return list(value)


@functools.lru_cache(maxsize=256)
def _to_runs(letters: str) -> str:
    """LLLFLL as 3LF2L."""
    return _REPEATED_LETTER.sub(lambda run: f"{len(run[0])}{run[1]}", letters)


@functools.lru_cache(maxsize=1024)
def _from_runs(runs: str, count: int) -> str:
    require(not _RUN.sub("", runs), "seen is not a list of runs")
    counted = [(int(length or 1), letter) for length, letter in _RUN.findall(runs)]
    require(sum(length for length, _ in counted) == count, "seen and tokens differ in length")
    return "".join(letter * length for length, letter in counted)
