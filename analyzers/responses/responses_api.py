"""/v1/responses, in chat's words. It returns no token ids, and does not say which stop token or string ended it."""

from __future__ import annotations

from markertrace.analyzers.facts.client import Choice, Route, Stated
from markertrace.analyzers.responses.errors import ApiError, error_in
from markertrace.analyzers.responses.fields import Json, count_in, joined_text, object_in, objects_in, text_in
from markertrace.strict_json import optional

_UNFINISHED = ("", "queued", "in_progress")
_CALLS_FOR_THE_CLIENT = ("function_call", "custom_tool_call")
_CONTENT_EVENTS = ("response.output_text.delta", "response.refusal.delta")
_REASONING_EVENTS = ("response.reasoning_text.delta", "response.reasoning_summary_text.delta")


def is_response(value: Json) -> bool:
    return value.get("object") == "response"


def failure_of(response: Json) -> ApiError | None:
    if response.get("status") != "failed":
        return None
    error = error_in(response)
    return ApiError(error.message if error else "its status is failed", server_failed=True)


def read_response(response: Json, where: str) -> Choice:
    items = objects_in(response, "output")
    messages = [item for item in items if item.get("type") == "message"]
    thoughts = [item for item in items if item.get("type") == "reasoning"]
    has_tool_calls = any(item.get("type") in _CALLS_FOR_THE_CLIENT for item in items)
    return Choice(
        source=where,
        id=optional(response, "id", str) or None,
        route=Route.RESPONSES,
        has_token_ids=False,
        has_prompt_token_ids=False,
        finish_reason=_finish_reason(response, has_tool_calls),
        content="".join(joined_text(objects_in(item, "content"), "text", "refusal") for item in messages),
        reasoning="".join(map(_reasoning, thoughts)),
        has_tool_calls=has_tool_calls,
        stated=_stated(object_in(response, "usage")),
    )


def _reasoning(item: Json) -> str:
    """vLLM returns the reasoning itself. Other servers may return only a summary."""
    return joined_text(objects_in(item, "content") or objects_in(item, "summary"), "text")


def _finish_reason(response: Json, has_tool_calls: bool) -> str | None:
    match response.get("status"):
        case "completed":
            return "tool_calls" if has_tool_calls else "stop"
        case "incomplete":
            was_filtered = object_in(response, "incomplete_details").get("reason") == "content_filter"
            return "content_filter" if was_filtered else "length"
        case "cancelled":
            return "abort"
    return None


def _stated(usage: Json) -> Stated:
    details = object_in(usage, "output_tokens_details")
    turns = details.get("output_tokens_per_turn")
    if type(turns) is list and len(turns) > 1:  # the server called tools itself, and each count is a sum
        return Stated(turns=len(turns))
    return Stated(
        count_in(usage, "input_tokens"), count_in(usage, "output_tokens"), count_in(details, "reasoning_tokens")
    )


class ResponseStream:
    """The last event holds the whole response. The deltas are kept for a stream that never gets that far."""

    def __init__(self) -> None:
        self._response: Json = {}
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[Json] = []

    @property
    def is_finished(self) -> bool:
        return text_in(self._response, "status") not in _UNFINISHED

    def takes(self, event: Json) -> bool:
        return event["type"] != "response.created" and not (self.is_finished and "response" in event)

    def add(self, event: Json) -> None:
        self._response = object_in(event, "response") or self._response
        if event["type"] in _CONTENT_EVENTS:
            self._content.append(text_in(event, "delta"))
        elif event["type"] in _REASONING_EVENTS:
            self._reasoning.append(text_in(event, "delta"))
        elif object_in(event, "item").get("type") in _CALLS_FOR_THE_CLIENT:
            self._calls.append(event["item"])

    def body(self) -> Json:
        response = self._response | {"object": "response"}
        if self.is_finished:
            return response
        thought = {"type": "reasoning", "content": [{"text": "".join(self._reasoning)}]}
        message = {"type": "message", "content": [{"text": "".join(self._content)}]}
        return response | {"output": [thought, message, *self._calls]}
