"""What the worker's thread tells the writer about requests."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from markertrace.format import records
from markertrace.format.header import Markers

FOR_EVER = 1 << 62
_TOKEN_BYTES = 4
#: Settings other than the budget that can decide a token, and the names that a close lists them by.
_SHAPING = {
    "logit_bias": "bias",
    "allowed_token_ids": "allowed_ids",
    "bad_words": "bad_words",
    "min_tokens": "min_tokens",
    "structured_outputs": "grammar",
    "trace_decode_token_ids": "replay",
}


@dataclass(slots=True, eq=False)
class Request:
    client_id: str
    serial: int
    prompt_length: int
    # The worker's thread only.
    stay: Stay | None = None
    given_up: bool = False
    # The writer's thread only.
    name: str = ""
    writing: Stay | None = None
    piece: int = 0
    steps: int = 0
    length: int = 0  # prompt and commits so far
    tokens: list[int] = field(default_factory=list)  # committed, and not yet written
    seen: bytes = b""  # a letter for each of those
    waiting_since: float = 0.0
    last_commit: float = 0.0
    closed: bool = False


@dataclass(slots=True, eq=False)
class Stay:
    """A request's time in one slot: the slabs numbered `first` up to `until`. A preempted request has several."""

    request: Request
    slot: int
    first: int
    prefill_length: int
    prefill: Sequence[int]
    params: Any
    max_length: int  # read for each request, as vLLM may shrink it to fit memory after the header is out
    until: int = FOR_EVER
    known_length: int = 0  # the writer's: the request's length after the last slab read

    @property
    def weight(self) -> int:
        """Roughly the memory that it holds while queued, in tokens."""
        return 2000 + self.prefill_length


@dataclass(slots=True, frozen=True)
class Departure:
    """Takes effect once the slabs before `at` are written. With a cause, the trace stops short of the request."""

    request: Request
    at: int
    cause: str = ""


def describe(stay: Stay, markers: Markers) -> dict[str, Any]:
    """The body of a `request` record. The prompt appears only as a length, a digest and marker positions."""
    params, length = stay.params, stay.request.prompt_length
    prompt = records.pack_tokens(stay.prefill)[: length * _TOKEN_BYTES]
    return {
        "prompt": length,
        "digest": records.prompt_digest(prompt),
        "open": _last(prompt, markers.start),
        "close": _last(prompt, markers.natural_end),
        "budget": params.thinking_token_budget and min(params.thinking_token_budget, records.LARGEST_BUDGET),
        "max_tokens": params.max_tokens,
        "max_length": stay.max_length,
        "stop": sorted({params.eos_token_id, *(params.stop_token_ids or ())} - {None}),
        "ignore_eos": bool(params.ignore_eos),
        "top_p": params.top_p,
        "top_k": params.top_k,
        "shaping": [name for setting, name in _SHAPING.items() if getattr(params, setting, None)],
    }


def _last(packed: bytes, marker: Sequence[int]) -> int:
    wanted = records.pack_tokens(marker)
    at = packed.rfind(wanted)
    while at > 0 and at % _TOKEN_BYTES:
        at = packed.rfind(wanted, 0, at + len(wanted) - 1)
    return at // _TOKEN_BYTES
