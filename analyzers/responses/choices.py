"""Responses from the chat, completions and generate routes as Choices, streamed or not."""

from __future__ import annotations

from typing import Any, NamedTuple

from markertrace.analyzers.facts.client import Choice, Route, Usage
from markertrace.analyzers.facts.flaws import Flaw, FlawKind
from markertrace.analyzers.inputs.bodies import Body
from markertrace.analyzers.responses.streams import id_of, join_streams, text_in
from markertrace.strict_json import Malformed, TooDeep, field, optional, require, token_ids


class Response(NamedTuple):
    choices: list[Choice]
    custom_id: str | None = None  # in a batch file, where the order is not the requests'


def read_responses(body: Body) -> list[Response]:
    """What cannot be read comes out as one choice with a flaw."""
    if body.flaw:
        return [Response([Choice(body.where, flaw=body.flaw)])]
    found = []
    try:
        for value in join_streams(body.events) if body.events else body.values():
            found.append(_response(value, body.where))
    except Malformed as error:
        where = f"what follows response {len(found)} in {body.where}" if found else body.where
        may_hold_more = b"\n" in body.text or body.text.startswith(b"[")
        flaw = _malformed(where, error, " Any responses after that point were not read." if may_hold_more else "")
        found.append(Response([Choice(body.where, flaw=flaw)]))
    return found


def _malformed(where: str, error: Malformed, note: str = "") -> Flaw:
    kind = FlawKind.PAST_LIMIT if isinstance(error, TooDeep) else FlawKind.MALFORMED
    return Flaw(kind, f"{where} is malformed: {error}. Save the response exactly as the server sent it.{note}")


def _response(value: Any, where: str) -> Response:
    custom_id = response_id = None
    try:
        require(type(value) is dict, "it is not a JSON object")
        if "custom_id" in value and "response" in value:
            custom_id = field(value, "custom_id", str)
            value = _body_in_batch(value)
        has_choices = optional(value, "choices", list) and not value.get("error")
        response_id = id_of(value)
        if has_choices:
            return Response(_choices(value, where, response_id), custom_id)
        flaw = _what_it_is_instead(value, where)
    except Malformed as error:
        flaw = _malformed(where, error)
    return Response([Choice(where, response_id, flaw=flaw)], custom_id)


def _body_in_batch(line: dict[str, Any]) -> Any:
    response = optional(line, "response", dict) or {}
    return response.get("body") or {"error": line.get("error") or "no body"}


def _what_it_is_instead(value: dict[str, Any], where: str) -> Flaw:
    error = value.get("error") or value.get("detail") or (value if value.get("object") == "error" else None)
    if error:
        said = error.get("message", error) if type(error) is dict else error
        return Flaw(FlawKind.API_ERROR, f"{where} is an API error, so the request was refused: {said!s:.300}")
    if value.get("object") == "response" or value.get("type") == "message":
        message = f"{where} is from an API that returns no token ids. Use /v1/chat/completions or /v1/completions."
        return Flaw(FlawKind.API_WITHOUT_TOKEN_IDS, message)
    if "messages" in value or "prompt" in value:
        return Flaw(FlawKind.OTHER_CONTENT, f"{where} is a request, and belongs after --request.")
    return _malformed(where, Malformed("it has no choices"))


def _choices(response: dict[str, Any], where: str, response_id: str | None) -> list[Choice]:
    choices = [_choice(response, entry, where, response_id) for entry in response["choices"]]
    require(len({choice.number for choice in choices}) == len(choices), "two choices have the same index")
    stated = optional(optional(response, "usage", dict) or {}, "completion_tokens", int)
    if stated is not None and all(choice.is_whole for choice in choices):
        usage = Usage(stated, returned=sum(len(choice.tokens) for choice in choices))
        for choice in choices:
            choice.usage = usage
    return choices


def _choice(response: dict[str, Any], entry: Any, where: str, response_id: str | None) -> Choice:
    message = optional(entry, "message", dict)
    route = Route.CHAT
    if message is None:
        route = Route.COMPLETIONS if "text" in entry else Route.GENERATE
    message = message or {}
    # A completion has a prompt for each choice. The other routes have one for the response.
    prompt_holder = response if entry.get("prompt_token_ids") is None else entry
    has_token_ids = entry.get("token_ids") is not None
    has_prompt_token_ids = prompt_holder.get("prompt_token_ids") is not None
    return Choice(
        source=where,
        id=response_id,
        number=field(entry, "index", int),
        siblings=len(response["choices"]),
        route=route,
        tokens=token_ids(entry, "token_ids") if has_token_ids else [],
        prompt=token_ids(prompt_holder, "prompt_token_ids") if has_prompt_token_ids else [],
        has_token_ids=has_token_ids,
        has_prompt_token_ids=has_prompt_token_ids,
        finish_reason=optional(entry, "finish_reason", str),
        stop_reason=optional(entry, "stop_reason", int, str),
        content=text_in(message, "content"),
        reasoning=text_in(message, "reasoning") or text_in(message, "reasoning_content"),
        has_tool_calls=bool(message.get("tool_calls")),
    )
