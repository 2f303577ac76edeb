"""One request's records from one rank, in our format, as a RankTrace."""

from __future__ import annotations

import functools
import re
from typing import Any

from markertrace.analyzers.model import RankTrace, Settings, Step, Store, Unreadable
from markertrace.analyzers.traces.header import whole_records
from markertrace.analyzers.traces.index import Piece
from markertrace.format.records import STORED
from markertrace.strict_json import Malformed, field, integers, loads, loads_plain, optional, require, token_ids

_RUNS = re.compile(r"([0-9]{0,6})([FLSBN])")
#: A commit less its numbers and letters. One that reduces to this has no repeated key and only whole numbers.
_COMMIT_OUTLINE = b'{"at":"seen":"""tokens":[]}'
_NUMBER = (float, int, str)


def read_rank(pieces: list[Piece]) -> RankTrace:
    """Raises Unreadable, with a message that reads on from "rank N"."""
    builder = None
    for number, kind, body in whole_records(pieces):
        try:
            if builder is None:
                if kind == b"lost":
                    raise Unreadable("tracer_gave_up", f"gave it up: {field(loads(body), 'cause', str)}")
                require(kind == b"request", "the first record is not of kind request")
                builder = _Builder(read_settings(body))
            else:
                require(not builder.ended, "it follows the end record")
                require(kind in _HANDLERS, "its kind is not known, or not in its place")
                _HANDLERS[kind](builder, body)
        except Malformed as error:
            name = kind.decode(errors="replace")[:20]
            raise Unreadable("malformed_record", f"has a malformed record {number} ({name}): {error}") from None
    if builder is None:
        raise Unreadable("missing_record", "has only a part of record 0")
    return builder.finish()


def read_settings(body: bytes) -> Settings:
    record = loads(body)
    shaping = field(record, "shaping", list)
    require(all(type(name) is str for name in shaping), "shaping is not a list of strings")
    return Settings(
        field(record, "prompt", int),
        field(record, "digest", str),
        field(record, "open", int),
        field(record, "close", int),
        optional(record, "budget", int),
        optional(record, "max_tokens", int),
        field(record, "max_length", int),
        token_ids(record, "stop"),
        field(record, "ignore_eos", bool),
        field(record, "top_p", float, int),
        field(record, "top_k", int),
        shaping,
    )


def read_commit(body: bytes) -> tuple[int, str, list[int]]:
    if body.translate(None, b"0123456789,FLSBN") == _COMMIT_OUTLINE:
        record = loads_plain(body)
        if "at" in record and "seen" in record and "tokens" in record:
            return record["at"], record["seen"], record["tokens"]
    record = loads(body)
    return field(record, "at", int), field(record, "seen", str), token_ids(record, "tokens")


@functools.lru_cache(maxsize=1024)
def _letters(runs: str, count: int) -> str:
    found = [(int(length or 1), letter) for length, letter in _RUNS.findall(runs)]
    require(not _RUNS.sub("", runs), "seen is not a list of runs")
    require(sum(length for length, _ in found) == count, "seen and tokens differ in length")
    return "".join(letter * length for length, letter in found)


class _Builder:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.prompt = settings, settings.prompt_length
        self.tokens: list[int] = []
        self.seen = ""
        self.stores: list[Store] = []
        self.steps: list[Step] = []
        self.ended = False

    def commit(self, body: bytes) -> None:
        at, runs, tokens = read_commit(body)
        if at != self.prompt + len(self.tokens):
            raise _contradiction(f"commits at index {at - self.prompt} after {len(self.tokens)} tokens")
        self.seen += _letters(runs, len(tokens))
        self.tokens += tokens

    def add_stores(self, body: bytes) -> None:
        for entry in _rows(body, 11):
            step, position, row, kept, token, logit, probability, top, budget, last_open, last_close = entry
            integers([step, position, row, kept, token, top, budget, last_open, last_close], "a store")
            require(type(logit) in _NUMBER and type(probability) in _NUMBER, "a store's logit is not a number")
            self.stores.append(
                Store(step, position - self.prompt, row, row < kept, row + 1 < kept, token, _finite(logit),
                      _finite(probability), top, budget, last_open, last_close)
            )  # fmt: skip

    def add_steps(self, body: bytes) -> None:
        for number, position, kept, rows in _rows(body, 4):
            integers([number, position, kept], "a step")
            require(type(rows) is str and not rows.strip("FLSBN"), "a step's rows are not letters")
            self.steps.append(Step(number, position - self.prompt, kept, rows))

    def resume(self, body: bytes) -> None:
        """The scheduler may have dropped the last steps' tokens when it preempted the request."""
        index = field(loads(body), "at", int) - self.prompt
        require(index >= 0, "it resumes inside the prompt")
        if index > len(self.tokens):
            message = f"was handed {index} output tokens, of which it had committed only {len(self.tokens)}"
            raise Unreadable("unobserved_row", message)
        del self.tokens[index:]
        self.seen = self.seen[:index]
        self.stores = [s._replace(kept=False, accepted_draft=False) if s.at >= index else s for s in self.stores]
        self.steps = [s._replace(kept=max(0, min(s.kept, index - s.at))) for s in self.steps]

    def lost(self, body: bytes) -> None:
        raise Unreadable(
            "tracer_gave_up", f"gave it up at index {len(self.tokens)}: {field(loads(body), 'cause', str)}"
        )

    def end(self, body: bytes) -> None:
        count = field(loads(body), "length", int) - self.prompt
        if count != len(self.tokens):
            raise _contradiction(f"ends at {count} tokens, but committed {len(self.tokens)}")
        self.ended = True

    def finish(self) -> RankTrace:
        # A store is written before its commit, so an unfinished trace may end with some that have none yet.
        stores = self.stores if self.ended else [s for s in self.stores if not s.kept or s.at < len(self.tokens)]
        kept = [store.at for store in stores if store.kept]
        marked = [index for index in kept if index >= 0 and self.seen[index : index + 1] == STORED]
        if not len(kept) == len(set(marked)) == self.seen.count(STORED):
            raise _contradiction("has stores and commits that disagree on which rows were stored to")
        for step in self.steps:
            seen = self.seen[max(step.at, 0) : max(step.at + step.kept, 0)]
            if step.rows.ljust(len(seen), "N")[: len(seen)] != seen:
                raise _contradiction(f"has a step {step.number} that disagrees with its commit")
        return RankTrace(self.settings, self.tokens, self.seen, stores, self.steps, self.ended)


def _rows(body: bytes, width: int) -> list[list[Any]]:
    rows = loads(body)
    require(type(rows) is list and all(type(r) is list and len(r) == width for r in rows), f"it is not rows of {width}")
    return rows  # type: ignore[no-any-return]


def _finite(value: float | str) -> float | str:
    return value if isinstance(value, str) or abs(value) < 1e300 else "inf"


def _contradiction(message: str) -> Unreadable:
    return Unreadable("contradictory_records", message)


_HANDLERS = {
    b"commit": _Builder.commit,
    b"stores": _Builder.add_stores,
    b"steps": _Builder.add_steps,
    b"resume": _Builder.resume,
    b"lost": _Builder.lost,
    b"end": _Builder.end,
}
