"""Reads API errors, and tells a server that failed (5xx) from one that refused the request (4xx)."""

from __future__ import annotations

from typing import Any, NamedTuple

from markertrace.analyzers.responses.fields import Json, text_in

#: For errors that state no status, as on /v1/messages. In lower case, and without underscores.
_FAILURE_TYPES = {
    "apierror",
    "overloadederror",
    "servererror",
    "internalerror",
    "internalservererror",
    "serviceunavailable",
    "serviceunavailableerror",
    "unavailableerror",
}
_REFUSAL_TYPES = {
    "invalidrequesterror",
    "badrequesterror",
    "authenticationerror",
    "permissionerror",
    "notfounderror",
    "requesttoolarge",
    "ratelimiterror",
}


class ApiError(NamedTuple):
    message: str
    #: None if the error does not say whose fault it was.
    server_failed: bool | None


def error_in(value: Json) -> ApiError | None:
    """The error that a body or an event holds, under `error` or `detail`, or as a whole."""
    is_an_error_itself = "error" in (value.get("object"), value.get("type"))
    error = value.get("error") or value.get("detail") or (value if is_an_error_itself else None)
    if not error:
        return None
    if type(error) is not dict:
        return ApiError(str(error), _names_a_failure(str(error)))
    if type(error.get("error")) is dict:  # a batch file holds the whole error body there
        return error_in(error)
    return ApiError(str(error.get("message", error)), _is_a_failure(error))


def is_failure_status(status: Any) -> bool | None:
    """None for anything but an HTTP error status. Some proxies write it as a string."""
    digits = str(status)
    if len(digits) == 3 and digits.isdigit() and digits[0] in "45":
        return digits[0] == "5"
    return None


def _is_a_failure(error: Json) -> bool | None:
    signs = [is_failure_status(error.get("code"))]
    signs += [_names_a_failure(text_in(error, key)) for key in ("type", "code")]
    return next((sign for sign in signs if sign is not None), None)


def _names_a_failure(name: str) -> bool | None:
    plain = name.lower().replace("_", "").replace(" ", "")
    if plain in _FAILURE_TYPES:
        return True
    return False if plain in _REFUSAL_TYPES else None
