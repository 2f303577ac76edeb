"""Joins the chunks of streams into the bodies that the same requests would have had unstreamed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from markertrace.strict_json import Malformed, TooDeep, field, loads, optional

_ONCE_FOR_A_RESPONSE = ("prompt_token_ids", "usage", "error")
_ONCE_FOR_A_CHOICE = ("prompt_token_ids", "finish_reason", "stop_reason", "text")
_TEXT_FIELDS = ("content", "reasoning", "reasoning_content")


def id_of(value: Any) -> str | None:
    """A response's or a chunk's id. /inference/v1/generate calls it `request_id`."""
    return optional(value, "id", str) or text_in(value, "request_id") or None


def text_in(value: dict[str, Any], key: str) -> str:
    text = value.get(key)
    return text if type(text) is str else ""


def join_streams(events: Sequence[bytes]) -> Iterator[dict[str, Any]]:
    """The chunks of several streams may be mixed, and are told apart by their ids."""
    responses: dict[str | None, dict[str, Any]] = {}
    response = None
    for number, event in enumerate(events, start=1):
        try:
            chunk = loads(event)
            response_id = id_of(chunk)
            if response is None or not chunk.get("error"):  # an error has no id, and ends the stream before it
                response = responses.setdefault(response_id, {"id": response_id, "choices": {}})
            _add_chunk(response, chunk)
        except TooDeep:
            raise
        except Malformed as error:
            raise Malformed(f"in event {number}, {error}") from None
    for response in responses.values():
        yield response | {"choices": [choice for _, choice in sorted(response["choices"].items())]}


def _add_chunk(response: dict[str, Any], chunk: dict[str, Any]) -> None:
    _copy_present(_ONCE_FOR_A_RESPONSE, chunk, response)
    for part in optional(chunk, "choices", list) or ():
        number = field(part, "index", int)
        _add_to_choice(response["choices"].setdefault(number, {"index": number}), part)


def _add_to_choice(choice: dict[str, Any], part: dict[str, Any]) -> None:
    if part.get("token_ids") is not None:
        choice.setdefault("token_ids", []).extend(field(part, "token_ids", list))
    _copy_present(_ONCE_FOR_A_CHOICE, part, choice)
    delta = optional(part, "delta", dict)
    if delta is not None:
        message = choice.setdefault("message", {})
        for key in _TEXT_FIELDS:
            message[key] = message.get(key, "") + text_in(delta, key)
        message["tool_calls"] = message.get("tool_calls") or delta.get("tool_calls")


def _copy_present(keys: Sequence[str], source: dict[str, Any], target: dict[str, Any]) -> None:
    target.update({key: source[key] for key in keys if source.get(key) is not None})
