"""/v1/messages, in chat's words. It returns no token ids, and does not say which stop token ended it."""

from __future__ import annotations

from markertrace.analyzers.facts.client import Choice, Route, Stated
from markertrace.analyzers.responses.fields import (
    Json,
    count_in,
    joined_text,
    object_in,
    objects_in,
    text_in,
    without_nulls,
)
from markertrace.strict_json import optional, require

_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "pause_turn": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
}
_CACHED = ("cache_read_input_tokens", "cache_creation_input_tokens")


def is_message(value: Json) -> bool:
    return value.get("type") == "message"


def read_message(message: Json, where: str) -> Choice:
    blocks = objects_in(message, "content")
    ending = text_in(message, "stop_reason")
    return Choice(
        source=where,
        id=optional(message, "id", str) or None,
        route=Route.MESSAGES,
        has_token_ids=False,
        has_prompt_token_ids=False,
        finish_reason=_FINISH_REASONS.get(ending, ending or None),
        stop_reason=text_in(message, "stop_sequence") or None,
        content=joined_text(blocks, "text"),
        reasoning=joined_text(blocks, "thinking"),
        has_tool_calls=any(block.get("type") == "tool_use" for block in blocks),
        stated=_stated(object_in(message, "usage"), has_ended=bool(ending)),
    )


def _stated(usage: Json, has_ended: bool) -> Stated:
    prompt_tokens = count_in(usage, "input_tokens")
    if prompt_tokens is not None:
        prompt_tokens += sum(count_in(usage, key) or 0 for key in _CACHED)  # input_tokens leaves these out
    return Stated(prompt_tokens, count_in(usage, "output_tokens") if has_ended else None)


class MessageStream:
    """Joins events into the message that the same request would have had unstreamed."""

    def __init__(self) -> None:
        self._message: Json = {}
        self._usage: Json = {}
        #: A delta names its text as its block does, so each can stand as a block of its own.
        self._blocks: list[Json] = []

    @property
    def is_finished(self) -> bool:
        return bool(self._message.get("stop_reason"))

    def takes(self, event: Json) -> bool:
        return bool(event["type"] != "message_start")

    def add(self, event: Json) -> None:
        match event["type"]:
            case "message_start":
                self._message = dict(object_in(event, "message"))
                self._usage = without_nulls(object_in(self._message, "usage"))
            case "content_block_start":
                self._blocks.append(object_in(event, "content_block"))
            case "content_block_delta":
                self._blocks.append(object_in(event, "delta"))
            case "message_delta":
                ending = without_nulls(object_in(event, "delta"))
                ends_twice = self.is_finished and "stop_reason" in ending
                require(not ends_twice, "a message ends twice, as when the events of several streams are mixed")
                self._message |= ending
                self._usage |= without_nulls(object_in(event, "usage"))

    def body(self) -> Json:
        return self._message | {"type": "message", "content": self._blocks, "usage": self._usage}
