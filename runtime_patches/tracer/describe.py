"""Describes a new request for its first record."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from markertrace.format import records
from markertrace.format.bodies import Settings
from markertrace.format.header import Markers
from markertrace.runtime_patches.tracer.layout import WORD_BYTES
from markertrace.runtime_patches.tracer.pacing import Pacer
from markertrace.runtime_patches.tracer.requests import SlotTenure

_TOKENS_IN_A_TURN = 1 << 14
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
    prompt = _as_array(tenure.prefill, pacer)[:length]
    budget = params.thinking_token_budget
    return Settings(
        prompt_length=length,
        prompt_digest=records.prompt_digest(prompt.astype("<u4", copy=False).tobytes()),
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


def _as_array(tokens: Sequence[int], pacer: Pacer) -> NDArray[np.uint32]:
    """Newer releases keep a prompt in an array, and older ones in a list. A long list is converted in several turns."""
    if isinstance(tokens, array) and tokens.itemsize == WORD_BYTES:
        return np.frombuffer(tokens.tobytes(), np.uint32)  # a copy: vLLM could not append to an array that is viewed
    packed = array("I")
    if isinstance(tokens, list) and len(tokens) <= _TOKENS_IN_A_TURN:
        packed.fromlist(tokens)  # four times as quick as numpy's own conversion
    else:
        for first in range(0, len(tokens), _TOKENS_IN_A_TURN):
            packed.fromlist(list(tokens[first : first + _TOKENS_IN_A_TURN]))
            pacer.pause_if_due()
    return np.frombuffer(packed, np.uint32)


def _last_position(prompt: NDArray[np.uint32], marker: Sequence[int]) -> int:
    """Where the marker last starts, or -1."""
    starts = (prompt == marker[0]).nonzero()[0]
    for offset in range(1, len(marker)):
        starts = starts[starts + offset < len(prompt)]
        starts = starts[prompt[starts + offset] == marker[offset]]
    return starts.item(-1) if len(starts) else -1
