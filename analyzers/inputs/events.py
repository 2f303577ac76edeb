"""Recognises the events of a stream among JSON values, as the SDKs dump them without the stream's own framing."""

from __future__ import annotations

import re
from enum import Enum, auto
from typing import Any

from markertrace.strict_json import Malformed, loads


class EventKind(Enum):
    CHUNK = auto()  # of chat, completions or /inference/v1/generate
    RESPONSE = auto()  # of /v1/responses
    MESSAGE = auto()  # of /v1/messages
    WRAPPED_CHUNK = auto()  # as the OpenAI SDK's stream() helper gives it
    REDUNDANT = auto()  # a ping, or what an SDK's helper derives from the other events


_KINDS_BY_TYPE = {
    "chunk": EventKind.WRAPPED_CHUNK,
    **dict.fromkeys(("message_start", "message_delta", "message_stop"), EventKind.MESSAGE),
    **dict.fromkeys(("content_block_start", "content_block_delta", "content_block_stop"), EventKind.MESSAGE),
    **dict.fromkeys(("ping", "text", "thinking", "signature", "citation", "input_json"), EventKind.REDUNDANT),
}
_REDUNDANT_PREFIXES = ("content.", "refusal.", "tool_calls.", "logprobs.")
_SIGN_OF_AN_EVENT = re.compile(rb'"(?:delta"|chat\.completion\.chunk"|response\.|message_start")')
_FINISH_REASON = re.compile(rb'"finish_reason" ?: ?"')


def event_kind(value: Any) -> EventKind | None:
    """None if the value may be a whole response, as the last chunk of a completion may."""
    if type(value) is not dict:
        return None
    name = value.get("type")
    if type(name) is str and "choices" not in value:
        return _kind_of_type(name)
    entries = value.get("choices")
    is_chunk = type(entries) is list and any(map(_is_part_of_a_choice, entries))
    return EventKind.CHUNK if is_chunk or value.get("object") == "chat.completion.chunk" else None


def _kind_of_type(name: str) -> EventKind | None:
    if name.startswith("response."):
        return EventKind.RESPONSE
    return EventKind.REDUNDANT if name.startswith(_REDUNDANT_PREFIXES) else _KINDS_BY_TYPE.get(name)


def _is_part_of_a_choice(entry: Any) -> bool:
    if type(entry) is not dict or entry.get("message") is not None:
        return False
    return entry.get("delta") is not None or not entry.get("finish_reason")


def begins_a_stream(line: bytes) -> bool:
    """Whether a line of JSON Lines is an event. Most whole responses are told from one without being parsed."""
    may_be_one = _SIGN_OF_AN_EVENT.search(line) or (b'"choices"' in line and not _FINISH_REASON.search(line))
    try:
        return bool(may_be_one and event_kind(loads(line)))
    except Malformed:
        return False
