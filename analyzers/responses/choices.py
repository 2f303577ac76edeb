"""Responses from every route as Choices, streamed or not."""

from __future__ import annotations

from typing import Any, NamedTuple

from markertrace.analyzers.facts.client import Choice, Route
from markertrace.analyzers.facts.flaws import Flaw, FlawKind
from markertrace.analyzers.inputs.bodies import Body, api_error
from markertrace.analyzers.responses import chat_api, messages_api, responses_api
from markertrace.analyzers.responses.errors import ApiError, error_in, is_failure_status
from markertrace.analyzers.responses.fields import Json
from markertrace.analyzers.responses.streams import Reply, replies_in
from markertrace.strict_json import Malformed, TooDeep, field, optional, require


class Response(NamedTuple):
    choices: list[Choice]
    custom_id: str | None = None  # in a batch file, where the order is not the requests'


def read_responses(body: Body) -> list[Response]:
    """What cannot be read comes out as one choice with a flaw."""
    if body.flaw:
        return [Response([Choice(body.where, flaw=body.flaw, server_failed=body.server_failed)])]
    found = []
    try:
        for reply in replies_in(body):
            found.append(_response(reply, body.where))
        require(found, "it has no choices")
    except Malformed as error:
        where = f"what follows response {len(found)} in {body.where}" if found else body.where
        may_hold_more = b"\n" in body.text or body.text.startswith(b"[")
        flaw = _malformed(where, error, " Any responses after that point were not read." if may_hold_more else "")
        found.append(Response([Choice(body.where, flaw=flaw)]))
    return found


def _malformed(where: str, error: Malformed, note: str = "") -> Flaw:
    kind = FlawKind.PAST_LIMIT if isinstance(error, TooDeep) else FlawKind.MALFORMED
    return Flaw(kind, f"{where} is malformed: {error}. Save the response exactly as the server sent it.{note}")


def _response(reply: Reply, where: str) -> Response:
    value, custom_id = reply.value, None
    stand_in = Choice(where)  # for a reply that holds no output
    try:
        require(type(value) is dict, "it is not a JSON object")
        if "custom_id" in value and "response" in value:
            custom_id = field(value, "custom_id", str)
            value = _body_in_batch(value)
        stand_in.id = chat_api.id_of(value)
        stand_in.route = _route_of(value)
        choices = _choices(reply, value, stand_in)
    except Malformed as error:
        stand_in.flaw = _malformed(where, error)
        choices = [stand_in]
    for choice in choices:
        choice.was_streamed = reply.stream is not None
    return Response(choices, custom_id)


def _body_in_batch(line: Json) -> Any:
    response = optional(line, "response", dict) or {}
    if response.get("body"):
        return response["body"]
    error = line.get("error") or "no body"
    if type(error) is not dict and is_failure_status(response.get("status_code")):
        error = {"message": error, "code": response["status_code"]}
    return {"error": error}


def _route_of(value: Json) -> Route | None:
    if route := chat_api.route_of(value):
        return route
    if responses_api.is_response(value):
        return Route.RESPONSES
    return Route.MESSAGES if messages_api.is_message(value) else None


def _choices(reply: Reply, value: Json, stand_in: Choice) -> list[Choice]:
    where = stand_in.source
    if reply.cut:
        stand_in.flaw = _malformed(where, reply.cut)
        stand_in.server_failed = True
    elif error := reply.error or _error_of(value, stand_in.route):
        stand_in.server_failed = bool(error.server_failed)
        stand_in.flaw = api_error(where, error.message, stand_in.server_failed)
    elif optional(value, "choices", list):
        return chat_api.read_choices(value, where)
    elif stand_in.route == Route.RESPONSES:
        return [responses_api.read_response(value, where)]
    elif stand_in.route == Route.MESSAGES:
        return [messages_api.read_message(value, where)]
    elif any(key in value for key in ("messages", "prompt", "input")):
        stand_in.flaw = Flaw(FlawKind.OTHER_CONTENT, f"{where} is a request, and belongs after --request.")
    else:
        raise Malformed("it has no choices")
    return [stand_in]


def _error_of(value: Json, route: Route | None) -> ApiError | None:
    if route == Route.RESPONSES:
        return responses_api.failure_of(value) or error_in(value)
    if value.get("choices") and not value.get("error"):
        return chat_api.error_in_choices(value)
    return error_in(value)
