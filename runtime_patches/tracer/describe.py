"""Describes a new request for its first record."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from markertrace.format import records
from markertrace.format.bodies import SHAPING_NAMES, Settings
from markertrace.format.header import Markers
from markertrace.format.masking import marker_lead
from markertrace.runtime_patches.tracer.disclosure import Disclosure
from markertrace.runtime_patches.tracer.layout import WORD_BYTES
from markertrace.runtime_patches.tracer.pacing import Pacer
from markertrace.runtime_patches.tracer.requests import SlotTenure
from markertrace.runtime_patches.tracer.stop_ids import stop_ids_of

_TOKENS_IN_A_TURN = 1 << 14
#: Up to this many tokens, plain Python searches quicker than numpy.
_SHORT = 64


def describe_request(tenure: SlotTenure, markers: Markers, disclosure: Disclosure, pacer: Pacer) -> Settings:
    request = tenure.request
    prompt = _as_array(tenure.prefill, pacer)[: request.prompt_length]
    settings = settings_of(prompt, tenure.params, tenure.max_length, markers, disclosure.roles)
    settings.suffix, settings.time = request.suffix, request.time
    if disclosure.markers_only:
        settings.masked = True
    else:
        settings.prompt_digest = records.prompt_digest(prompt.astype("<u4", copy=False).tobytes())
    return settings


def settings_of(
    prompt: NDArray[np.uint32], params: Any, max_length: int, markers: Markers, roles: Mapping[str, Sequence[int]]
) -> Settings:
    """All that the rules and the findings need of a request. What only finds it in a log is left out."""
    budget = params.thinking_token_budget
    last_open = _last_position(prompt, markers.start)
    after_open = prompt[last_open + len(markers.start) :]
    return Settings(
        prompt_length=len(prompt),
        prompt_digest=None,
        last_open=last_open,
        last_close=_last_position(prompt, markers.natural_end),
        budget=None if budget is None else min(budget, records.LARGEST_BUDGET),
        max_tokens=params.max_tokens,
        max_length=max_length,
        stop_ids=stop_ids_of(params),
        ignore_eos=bool(params.ignore_eos),
        top_p=params.top_p,
        top_k=params.top_k,
        shaping=[name for setting, name in SHAPING_NAMES.items() if getattr(params, setting, None)],
        lead=lead_before(prompt, len(prompt), markers),
        turn_after_open=last_open >= 0 and _holds_any(after_open, roles.get("turn_start", ())),
        prefill_only=_is_prefill_only(params),
    )


def lead_before(tokens: Sequence[int] | NDArray[np.uint32], end: int, markers: Markers) -> list[int]:
    """The `marker_lead` of the first `end` tokens, for which only their last few are read."""
    reach = max(map(len, markers)) - 1
    if not reach:
        return []
    return marker_lead([int(token) for token in tokens[max(end - reach, 0) : end]], markers)


def _holds_any(tokens: NDArray[np.uint32], ids: Sequence[int]) -> bool:
    if len(tokens) <= _SHORT:
        return not set(ids).isdisjoint(tokens.tolist())
    return any((tokens == token).any() for token in ids)


def _is_prefill_only(params: Any) -> bool:
    transfer = (params.extra_args or {}).get("kv_transfer_params")
    return isinstance(transfer, dict) and bool(transfer.get("do_remote_decode"))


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
