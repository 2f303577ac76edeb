"""Describes a new request for its first record."""

from __future__ import annotations

import sys
from array import array
from collections.abc import Sequence

from markertrace.format import records
from markertrace.format.bodies import Settings
from markertrace.format.header import Markers
from markertrace.runtime_patches.tracer.pacing import Pacer
from markertrace.runtime_patches.tracer.requests import SlotTenure

_TOKEN_BYTES = 4
_TOKENS_PACKED_AT_ONCE = 1 << 14
#: Settings other than the budget that can decide a token, and the names that a close lists them by.
_SHAPING = {
    "logit_bias": "bias",
    "allowed_token_ids": "allowed_ids",
    "bad_words": "bad_words",
    "min_tokens": "min_tokens",
    "structured_outputs": "grammar",
    "trace_decode_token_ids": "replay",
}


def describe_request(tenure: SlotTenure, markers: Markers, pacer: Pacer) -> Settings:
    params, length = tenure.params, tenure.request.prompt_length
    prompt = _pack(tenure.prefill, pacer)[: length * _TOKEN_BYTES]
    budget = params.thinking_token_budget
    return Settings(
        prompt_length=length,
        prompt_digest=records.prompt_digest(prompt),
        last_open=_last_position(prompt, markers.start),
        last_close=_last_position(prompt, markers.natural_end),
        budget=None if budget is None else min(budget, records.LARGEST_BUDGET),
        max_tokens=params.max_tokens,
        max_length=tenure.max_length,
        stop_ids=sorted({params.eos_token_id, *(params.stop_token_ids or ())} - {None}),
        ignore_eos=bool(params.ignore_eos),
        top_p=params.top_p,
        top_k=params.top_k,
        shaping=[name for setting, name in _SHAPING.items() if getattr(params, setting, None)],
    )


def _pack(tokens: Sequence[int], pacer: Pacer) -> bytes:
    """Newer releases keep a prompt in an array, which is packed already. A long list is packed in several turns."""
    if isinstance(tokens, array) and tokens.itemsize == _TOKEN_BYTES and sys.byteorder == "little":
        return tokens.tobytes()
    if len(tokens) <= _TOKENS_PACKED_AT_ONCE:
        return records.pack_tokens(tokens)
    parts = []
    for first in range(0, len(tokens), _TOKENS_PACKED_AT_ONCE):
        parts.append(records.pack_tokens(tokens[first : first + _TOKENS_PACKED_AT_ONCE]))
        pacer.pause_if_due()
    return b"".join(parts)


def _last_position(packed: bytes, marker: Sequence[int]) -> int:
    """Where the marker last starts in a packed prompt, or -1."""
    wanted = records.pack_tokens(marker)
    offset = packed.rfind(wanted)
    while offset > 0 and offset % _TOKEN_BYTES:  # those bytes straddle tokens
        offset = packed.rfind(wanted, 0, offset + len(wanted) - 1)
    return offset // _TOKEN_BYTES
