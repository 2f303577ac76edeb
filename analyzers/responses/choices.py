"""Chat and completions responses as Choices, streamed or not."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from markertrace.analyzers.inputs.bodies import Body
from markertrace.analyzers.model import Choice, Reason, Unreadable
from markertrace.strict_json import Malformed, TooDeep, field, load_each, loads, optional, require, token_ids

_RESEND = 'Send the request again with "return_token_ids": true'


class Response(NamedTuple):
    choices: list[Choice]
    custom_id: str | None = None  # in a batch file, where the order is not the requests'


def values(body: Body) -> Iterator[Any]:
    """The JSON objects of a body. A list of them, or several in a row, are taken one by one."""
    try:
        found = iter([loads(body.text)])
    except Malformed:
        found = load_each(body.text)
    for value in found:
        yield from value if type(value) is list and value else [value]


def read_responses(body: Body) -> list[Response]:
    if body.problem:
        return [Response([Choice(body.where, problem=body.problem)])]
    found = []
    try:
        for value in _streams(body.events) if body.events else values(body):
            found.append(_response(value, body.where))
    except Malformed as error:
        where = f"what follows response {len(found)} in {body.where}" if found else body.where
        code, message = _malformed(where, error)
        unread = " Any responses after that point were not read." if b"\n" in body.text or body.text[:1] == b"[" else ""
        found.append(Response([Choice(body.where, problem=Reason(code, message + unread))]))
    return found


def _malformed(where: str, error: Malformed) -> Reason:
    code = "past_limit" if isinstance(error, TooDeep) else "malformed_response"
    return Reason(code, f"{where} is malformed: {error}. Save the response exactly as the server sent it.")


def _response(value: Any, where: str) -> Response:
    custom_id = None
    try:
        require(type(value) is dict, "it is not a JSON object")
        if "custom_id" in value and "response" in value:
            custom_id = field(value, "custom_id", str)
            value = (optional(value, "response", dict) or {}).get("body") or {"error": value.get("error") or "no body"}
        return Response(_choices(value, where), custom_id)
    except Malformed as error:
        return Response([Choice(where, problem=_malformed(where, error))], custom_id)
    except Unreadable as error:
        return Response([Choice(where, problem=error.reason)], custom_id)


def _choices(value: Any, where: str) -> list[Choice]:
    if not optional(value, "choices", list) or value.get("error"):
        raise _no_choices(value, where)
    response_id = optional(value, "id", str) or None
    entries = value["choices"]
    choices = [_choice(value, entry, Choice(where, response_id, siblings=len(entries))) for entry in entries]
    require(len({choice.number for choice in choices}) == len(choices), "two choices have the same index")
    counted = optional(optional(value, "usage", dict) or {}, "completion_tokens", int)
    returned = sum(len(choice.tokens) for choice in choices)
    if counted not in (None, returned) and not any(choice.problem for choice in choices):
        message = f"{where} has {returned} token ids, but its usage counts {counted}. Check that it was saved whole."
        return [choice._replace(problem=Reason("contradictory_response", message)) for choice in choices]
    return choices


def _no_choices(value: dict[str, Any], where: str) -> Exception:
    error = value.get("error") or value.get("detail") or (value if value.get("object") == "error" else None)
    if error:
        said = error.get("message", error) if type(error) is dict else error
        return Unreadable("request_refused", f"{where} is an API error, so the request was refused: {said!s:.300}")
    if value.get("object") == "response" or value.get("type") == "message":
        message = f"{where} is from an API that returns no token ids. Use /v1/chat/completions or /v1/completions."
        return Unreadable("missing_field", message)
    if "messages" in value or "prompt" in value:
        return Unreadable("no_response", f"{where} is a request, and belongs after --request.")
    return Malformed("it has no choices")


def _choice(response: Any, entry: Any, choice: Choice) -> Choice:
    message = optional(entry, "message", dict)
    chat = message is not None or "text" not in entry
    message = message or {}
    holder = entry if entry.get("prompt_token_ids") is not None else response
    number, problem = field(entry, "index", int), None
    if entry.get("token_ids") is None:
        advice = f'{_RESEND}, and without "include_reasoning": false, which removes them.'
        problem = Reason("missing_field", f"{choice.source} has no token_ids. {advice}")
    elif holder.get("prompt_token_ids") is None:
        problem = Reason("missing_field", f"{choice.source} has no prompt_token_ids. {_RESEND}, and keep that field.")
    elif entry.get("finish_reason") is None:
        message_text = f"{choice.source} has no finish_reason, so it was cut short. Save it to its end."
        problem = Reason("incomplete_response", message_text)
    return Choice(
        choice.source,
        choice.id,
        number,
        choice.siblings,
        chat,
        [] if entry.get("token_ids") is None else token_ids(entry, "token_ids"),
        [] if holder.get("prompt_token_ids") is None else token_ids(holder, "prompt_token_ids"),
        optional(entry, "finish_reason", str),
        optional(entry, "stop_reason", int, str),
        _text(message, "content"),
        _text(message, "reasoning") or _text(message, "reasoning_content"),
        bool(message.get("tool_calls")),
        problem,
    )


def _text(message: dict[str, Any], key: str) -> str:
    text = message.get(key)
    return text if type(text) is str else ""


def _streams(events: list[bytes]) -> Iterator[dict[str, Any]]:
    """Each stream as the body that the same request would have had unstreamed."""
    wholes: dict[str | None, dict[str, Any]] = {}
    whole: dict[str, Any] = {}
    for number, event in enumerate(events, start=1):
        try:
            chunk = loads(event)
            response_id = optional(chunk, "id", str)
            if not (chunk.get("error") and whole):
                whole = wholes.setdefault(response_id, {"id": response_id, "choices": {}})
            whole |= {key: chunk[key] for key in ("prompt_token_ids", "usage", "error") if chunk.get(key) is not None}
            for piece in optional(chunk, "choices", list) or ():
                _extend(whole["choices"].setdefault(field(piece, "index", int), {"index": piece["index"]}), piece)
        except TooDeep:
            raise
        except Malformed as error:
            raise Malformed(f"in event {number}, {error}") from None
    for whole in wholes.values():
        yield whole | {"choices": [entry for _, entry in sorted(whole["choices"].items())]}


def _extend(entry: dict[str, Any], piece: dict[str, Any]) -> None:
    if piece.get("token_ids") is not None:
        entry.setdefault("token_ids", []).extend(field(piece, "token_ids", list))
    entry |= {
        key: piece[key]
        for key in ("prompt_token_ids", "finish_reason", "stop_reason", "text")
        if piece.get(key) is not None
    }
    if (delta := optional(piece, "delta", dict)) is not None:
        message = entry.setdefault("message", {})
        for key in ("content", "reasoning", "reasoning_content"):
            message[key] = message.get(key, "") + _text(delta, key)
        message["tool_calls"] = message.get("tool_calls") or delta.get("tool_calls")
