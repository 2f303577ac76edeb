"""Decodes one line of the older format, marker-trace/v1."""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

from markertrace.analyzers.facts.anvil import AnvilEnd, AnvilSelftest, AnvilStart, AnvilStep, FlawedLine, GaveUp
from markertrace.analyzers.facts.flaws import Flaw, FlawKind
from markertrace.analyzers.traces.anvil_steps import Contradiction, UnusualStep, budget_in, read_step
from markertrace.format.anvil import ANVIL, ANVIL_SENTINEL
from markertrace.strict_json import CutShort, Malformed, TooDeep, field, loads, optional, require

_USUAL_STEP = re.compile(rb'\{"schema":"marker-trace/v1","kind":"step","rank":([1-9]?[0-9]),')
#: The start of a request_start, request_end or step record, or of a selftest that passed.
_ROUTINE_START = re.compile(rb'\{"schema": ?"marker-trace/v1", ?"kind": ?"(?:[rs]|gpu_selftest", ?"passed": ?true)')
_REQUEST_NUMBER = re.compile(rb'"request" ?: ?([1-9][0-9]{0,8})[,}]')
_KIND_OF_ERROR = {
    Contradiction: FlawKind.SELF_CONTRADICTORY,
    UnusualStep: FlawKind.SELF_CONTRADICTORY,
    CutShort: FlawKind.CUT_SHORT,
    TooDeep: FlawKind.PAST_LIMIT,
}


class _NoRank(Malformed):
    """A record that the tracer can rightly write. The frozen rules take it for malformed."""


class AnvilLine(NamedTuple):
    where: str
    kind: str  # empty for a line that could not be read
    content: AnvilSelftest | AnvilStart | AnvilStep | AnvilEnd | GaveUp | FlawedLine
    request: int = 0  # 0 if it names none
    rank: int = 0
    step: int = 0


def read_line(line: bytes, where: str) -> AnvilLine:
    text = line.removeprefix(ANVIL_SENTINEL)
    if usual := _USUAL_STEP.match(text):
        # Ranks write the same step but for their number, and checking it is most of a replay's work.
        as_rank_0 = _read_cached(text[: usual.start(1)] + b"0" + text[usual.end(1) :])
        if as_rank_0.kind == "step":
            return as_rank_0._replace(where=where, rank=int(usual[1]))
    return _read(text, where)


@functools.lru_cache(maxsize=16)
def _read_cached(text: bytes) -> AnvilLine:
    return _read(text, "")


def _read(text: bytes, where: str) -> AnvilLine:
    try:
        record = loads(text)
        require(field(record, "schema", str) == ANVIL, f"its schema is not {ANVIL}")
        kind = field(record, "kind", str)
        if kind == "gpu_selftest":
            return AnvilLine(where, kind, _selftest(record, where))
        if kind == "invalid":
            return AnvilLine(where, kind, _gave_up(record, where), optional(record, "request", int) or 0)
        return _request_line(record, kind, where)
    except Malformed as error:
        return _flawed_line(text, where, error)


def _selftest(record: Any, where: str) -> AnvilSelftest:
    left_logits_alone = record.get("original_logits_and_cache_equal", True) is True
    return AnvilSelftest(where, field(record, "passed", bool) and left_logits_alone)


def _gave_up(record: Any, where: str) -> GaveUp:
    cause = next((record[key] for key in ("reason", "error", "message") if key in record), "no cause given")
    return GaveUp(where, str(cause)[:200])


def _request_line(record: Any, kind: str, where: str) -> AnvilLine:
    require(kind in ("request_start", "step", "request_end"), f"its kind {kind!r:.40} is not known")
    request, rank = field(record, "request", int), field(record, "rank", int)
    if rank == -1:
        raise _NoRank("its rank is -1, which the tracer writes when torch.distributed is not running")
    require(request > 0 and rank >= 0, "its request or rank is out of range")
    if kind == "step":
        step = field(record, "step", int)
        require(step > 0, "its step is out of range")
        return AnvilLine(where, kind, read_step(record), request, rank, step)
    if kind == "request_end":
        return AnvilLine(where, kind, AnvilEnd(*(field(record, key, int) for key in AnvilEnd._fields)), request, rank)
    slot, prompt_length, max_tokens = (field(record, key, int) for key in ("slot", "prompt_length", "max_tokens"))
    return AnvilLine(where, kind, AnvilStart(slot, prompt_length, budget_in(record), max_tokens), request, rank)


def _flawed_line(text: bytes, where: str, error: Malformed) -> AnvilLine:
    flaw = Flaw(_KIND_OF_ERROR.get(type(error), FlawKind.MALFORMED), f"{where} {_problem(error)}")
    numbers = set(_REQUEST_NUMBER.findall(text))
    request = int(numbers.pop()) if len(numbers) == 1 else 0
    return AnvilLine(where, "", FlawedLine(flaw, begins_as_routine=bool(_ROUTINE_START.match(text))), request)


def _problem(error: Malformed) -> str:
    if isinstance(error, UnusualStep | _NoRank):
        return f"may be sound, but the rules for {ANVIL} do not cover it: {error}. Trace with markertrace instead."
    return f"contradicts itself: {error}" if isinstance(error, Contradiction) else f"is malformed: {error}"
