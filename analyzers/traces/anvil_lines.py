"""One line of marker-trace/v1. The format states most facts twice, and here each pair must agree."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from markertrace.analyzers.model import Reason
from markertrace.format.anvil import ANVIL, ANVIL_SENTINEL
from markertrace.format.records import DECLINED, STORED, UNSEEN
from markertrace.strict_json import Malformed, TooDeep, field, integers, loads, optional, require, token_ids

STORE = 1e9
_USUAL_STEP = re.compile(rb'\{"schema":"marker-trace/v1","kind":"step","rank":([1-9]?[0-9]),')
#: A cut record of these kinds has a whole copy or is missed later. Any other might have been a failure.
_SHOWS_AS_A_GAP = rb'\{"schema": ?"marker-trace/v1", ?"kind": ?"(?:[rs]|gpu_selftest", ?"passed": ?true)'
_STAGES = ("before_budget", "after_budget", "before_commit", "after_commit")


class Begin(NamedTuple):
    slot: int
    prompt_length: int
    budget: int | None
    max_tokens: int


class End(NamedTuple):
    slot: int
    prompt_length: int
    steps: int
    generated: int


class Constants(NamedTuple):
    """What every step of a request repeats."""

    slot: int
    budget: int | None
    marker_ids: tuple[int, int]  # open, close
    stop_ids: tuple[int, ...]
    boundary: tuple[int, int] | None  # the prompt's length and the cap on the whole


class V1Step(NamedTuple):
    constants: Constants
    length: int  # before its commit
    tokens: list[int]
    rows: str
    stores: list[tuple[int, int, float | str | None, int, int]]  # row, token, logit, last open, last close
    markers_before: tuple[list[int], list[int]]
    markers_after: tuple[list[int], list[int]]


class V1Line(NamedTuple):
    where: str
    kind: str  # "" for a line that could not be read
    request: int | None
    rank: int | None
    step: int
    content: Begin | V1Step | End | Reason | None


class Contradiction(Malformed):
    pass


def read_line(line: bytes, where: str) -> V1Line:
    text = line[len(ANVIL_SENTINEL) :]
    if usual := _USUAL_STEP.match(text):
        # Ranks write the same step but for their number, and checking it is most of a replay's work.
        shared = _read_once(text[: usual.start(1)] + b"0" + text[usual.end(1) :])
        if shared.kind == "step":
            return shared._replace(where=where, rank=int(usual[1]))
    return _read(text, where)


@functools.lru_cache(maxsize=16)
def _read_once(text: bytes) -> V1Line:
    return _read(text, "")


def _read(text: bytes, where: str) -> V1Line:
    try:
        record = loads(text)
        require(field(record, "schema", str) == ANVIL, f"its schema is not {ANVIL}")
        kind = field(record, "kind", str)
        if kind == "gpu_selftest":
            return V1Line(where, kind, None, None, 0, _selftest(record, where))
        if kind == "invalid":
            cause = next((record[key] for key in ("reason", "error", "message") if key in record), "no cause given")
            reason = Reason("tracer_gave_up", f"{where} says that the tracer gave up: {cause!s:.200}")
            return V1Line(where, kind, optional(record, "request", int) or None, None, 0, reason)
        require(kind in _READERS, f"its kind {kind!r:.40} is not known")
        request, rank = field(record, "request", int), field(record, "rank", int)
        step = field(record, "step", int) if kind == "step" else 0
        require(request > 0 and rank >= 0 and (step > 0 or kind != "step"), "its request, rank or step is out of range")
        return V1Line(where, kind, request, rank, step, _READERS[kind](record))
    except Malformed as error:
        code = {Contradiction: "contradictory_records", TooDeep: "past_limit"}.get(type(error), "malformed_record")
        numbers = set(re.findall(rb'"request" ?: ?([1-9][0-9]{0,8})[,}]', text))
        request = int(numbers.pop()) if len(numbers) == 1 else None
        reason = Reason(
            code, f"{where} {'contradicts itself' if type(error) is Contradiction else 'is malformed'}: {error}"
        )
        harmless = "cut short" in str(error) and re.match(_SHOWS_AS_A_GAP, text)
        return V1Line(where, "cut" if harmless else "", request, None, 0, reason)


def _selftest(record: Any, where: str) -> Reason | None:
    if field(record, "passed", bool) and record.get("original_logits_and_cache_equal", True) is True:
        return None
    return Reason("selftest_failed", f"{where} is a gpu_selftest record that did not pass")


def _budget(record: Any) -> int | None:
    budget: int | None = optional(record, "budget", int)
    return None if budget is None or budget < 0 else budget


def _begin(record: Any) -> Begin:
    slot, prompt_length, max_tokens = (field(record, key, int) for key in ("slot", "prompt_length", "max_tokens"))
    return Begin(slot, prompt_length, _budget(record), max_tokens)


def _end(record: Any) -> End:
    return End(*(field(record, key, int) for key in End._fields))


def _agree(condition: bool, what: str) -> None:
    if not condition:
        raise Contradiction(f"{what} disagree")


def _step(record: Any) -> V1Step:
    stages = [field(record, stage, dict) for stage in _STAGES]
    *before, after = (field(stage, "total_len", int) for stage in stages)
    _agree(len(set(before)) == 1, "the values of total_len before the commit")
    _agree(len({_budget(stage) for stage in stages}) == 1, "the values of budget")
    markers = [field(stage, "markers", dict) for stage in stages]
    keys = list(markers[0])
    require(
        len(keys) == 2 and all(k.isascii() and k.isdigit() and len(k) < 10 for k in keys), "markers has not two ids"
    )
    _agree(all(list(m) == keys for m in markers) and markers[0] == markers[1] == markers[2], "the values of markers")
    marker_ids = int(keys[0]), int(keys[1])

    slot, length = field(record, "slot", int), before[0]
    rows = _force_rows(record, slot, length)
    tokens = _committed(record, rows, length)
    _agree(after == length + len(tokens), "committed and after_commit.total_len")
    stop_ids, boundary = _boundary(record)
    return V1Step(
        Constants(slot, _budget(stages[0]), marker_ids, stop_ids, boundary),
        length,
        tokens,
        "".join(STORED if forced else DECLINED if observed else UNSEEN for observed, forced, *_ in rows),
        _stores(record, rows, marker_ids),
        *((token_ids(m, keys[0]), token_ids(m, keys[1])) for m in (markers[0], markers[3])),
    )


def _force_rows(record: Any, slot: int, length: int) -> list[list[int]]:
    rows = [integers(row, "a row of force_rows", 8) for row in field(record, "force_rows", list)]
    count = len(rows)
    _agree(token_ids(record, "expanded_mapping") == [slot] * count, "expanded_mapping, slot and force_rows")
    _agree(token_ids(record, "local_positions") == list(range(count)), "local_positions and force_rows")
    positions = token_ids(record, "effective_positions")
    _agree(positions == list(range(length, length + count)), "effective_positions and total_len")
    for position, (observed, forced, stored, _, _, effective_length, _, _) in zip(positions, rows, strict=True):
        require(observed in (0, 1) and forced in (0, 1), "a flag in force_rows is not 0 or 1")
        _agree(forced <= observed and (stored >= 0) == bool(forced), "the flags and the stored token in force_rows")
        _agree(not observed or effective_length == position, "force_rows and effective_positions")
    return rows


def _committed(record: Any, rows: list[list[int]], length: int) -> list[int]:
    committed = field(record, "committed", list)
    _agree(len(committed) <= len(rows), "the lengths of committed and force_rows")
    tokens = [field(entry, "token", int) for entry in committed]
    for i, (entry, token, (_, forced, stored, *_)) in enumerate(zip(committed, tokens, rows, strict=False)):
        stated = [field(entry, key, int) for key in ("position", "budget_store", "stored_token")]
        _agree(stated == [length + i, forced, stored], f"committed[{i}] and force_rows[{i}]")
        _agree(field(entry, "marker_matches_store", bool) == (token == stored), f"the fields of committed[{i}]")
    verified, selected = token_ids(record, "verified_tokens"), token_ids(record, "selected_tokens")
    _agree(field(record, "verified_count", int) == len(verified), "verified_count and verified_tokens")
    _agree(verified[: len(selected)] == selected, "verified_tokens and selected_tokens")
    _agree(selected[: len(tokens)] == tokens, "selected_tokens and committed")
    for key, count in (("counts_before_commit", len(selected)), ("counts_after_commit", len(tokens))):
        kept, rejected = integers(field(record, key, list), key, 2)
        _agree(kept == count and kept + rejected in (0, len(rows)), f"{key}, the tokens and the rows")
    _agree(not tokens or field(record, "last_sampled_token", int) == tokens[-1], "last_sampled_token and committed")
    return tokens


def _stores(record: Any, rows: list[list[int]], marker_ids: tuple[int, int]) -> list[Any]:
    before, after = (_logits(record, key, len(rows)) for key in ("marker_logits_before", "marker_logits_after"))
    stores = []
    for row, (_, forced, stored, last_open, last_close, *_) in enumerate(rows):
        expected = [STORE if marker == stored else logit for marker, logit in zip(marker_ids, before[row], strict=True)]
        _agree(after[row] == expected, f"force_rows[{row}] and the marker logits around the budget")
        if forced:
            logit = before[row][marker_ids.index(stored)] if stored in marker_ids else None
            stores.append((row, stored, logit, last_open, last_close))
    return stores


def _logits(record: Any, key: str, count: int) -> list[list[float | str]]:
    rows: list[Any] = field(record, key, list)
    _agree(len(rows) == count, f"the lengths of {key} and force_rows")
    for row in rows:
        require(type(row) is list and len(row) == 2, f"{key} is not rows of two")
        for x in row:
            require(
                abs(x) < 1e300 if type(x) in (float, int) else x in ("-inf", "inf", "nan"), f"{key} holds no number"
            )
    return rows


def _boundary(record: Any) -> tuple[tuple[int, ...], tuple[int, int] | None]:
    if not field(record, "boundary_enabled", bool):
        return (), None
    enabled, prompt_length, _, _, cap, stop_count, _ = integers(record.get("boundary_metadata"), "boundary_metadata", 7)
    stop_ids = token_ids(record, "boundary_stop_tokens")
    _agree((enabled, stop_count) == (1, len(stop_ids)), "boundary_metadata and the other boundary fields")
    return tuple(stop_ids), (prompt_length, cap)


_READERS: dict[str, Callable[[Any], Begin | V1Step | End]] = {
    "request_start": _begin,
    "step": _step,
    "request_end": _end,
}
