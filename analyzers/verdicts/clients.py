"""Rules about a response that may have no token ids, or may have failed."""

from __future__ import annotations

from markertrace.analyzers.facts.client import Choice, Route
from markertrace.analyzers.verdicts import admission
from markertrace.analyzers.verdicts.codes import Code, Reason
from markertrace.format.served import ServedOutput

#: These pass the engine's finish_reason on. The others translate it, and some releases get that wrong.
_ROUTES_WITH_THE_ENGINES_ENDING = (Route.CHAT, Route.COMPLETIONS, Route.GENERATE)
#: What the engine can have said, by what such a route says.
_ENGINES_ENDINGS = {"stop": ("stop",), "length": ("length",), "tool_calls": ("stop", "length")}
_HIDDEN_STOP_STRING = ""  # in a log of markers only
_SAME_REQUEST = (
    "Check that both are from the same run. If a retry or another request had this id, pass every replica's logs."
)


def request_succeeded(choice: Choice) -> Reason | None:
    if choice.flaw and choice.server_failed:
        return Reason(Code.REQUEST_FAILED, f"{choice.flaw.description.rstrip('.')}.")
    if choice.finish_reason == "error":
        return Reason(Code.REQUEST_FAILED, "the engine ended it with an error. The server's log says which.")
    if choice.was_streamed and choice.finish_reason is None and choice.flaw is None:
        return Reason(Code.REQUEST_FAILED, f"the stream in {choice.source} broke off before its finish_reason.")
    return None


def response_has_an_id_or_all_token_ids(choice: Choice) -> Reason | None:
    if choice.id is not None:
        return None
    if admission.response_has_token_ids(choice) or admission.response_has_prompt_token_ids(choice):
        message = f"{choice.source} has neither an id nor token ids to find its trace by. Keep the response's id."
        return Reason(Code.MISSING_FIELD, message)
    return None


def usage_counts_the_logged_tokens(client: Choice, logged: Choice) -> Reason | None:
    if client.stated.output_tokens in (None, len(logged.tokens)):
        return None
    counts = (
        f"the log has {len(logged.tokens)} output tokens, and the response's usage has {client.stated.output_tokens}"
    )
    return Reason(Code.SEQUENCE_MISMATCH, f"{counts}. {_SAME_REQUEST}")


def response_ends_as_logged(client: Choice, logged: Choice) -> Reason | None:
    """The workers see every cap and stop token. They cannot tell a stop string from an abort."""
    if client.route not in _ROUTES_WITH_THE_ENGINES_ENDING:
        return None
    lacks_the_cap = client.finish_reason == "length" and logged.finish_reason != "length"
    has_a_stop_token = client.finish_reason == "stop" and not isinstance(client.stop_reason, str)
    if lacks_the_cap or (has_a_stop_token and logged.finish_reason == "length"):
        return _other_ending(client, "the log's output does not end so")
    return None


def response_ends_as_recorded(client: Choice, served: ServedOutput) -> Reason | None:
    """A stream may have no usage, and then only its ending tells a retry from the attempt that was given up."""
    if client.route not in _ROUTES_WITH_THE_ENGINES_ENDING:
        return None
    possible = _ENGINES_ENDINGS.get(client.finish_reason or "")
    if possible and served.finish_reason not in possible:
        return _other_ending(client, f"the server's record has {served.finish_reason!r:.40}")
    has_a_stop_string = served.finish_reason == "stop" and isinstance(client.stop_reason, str)
    if has_a_stop_string and served.stop_reason not in (client.stop_reason, _HIDDEN_STOP_STRING):
        return _other_ending(client, "the server's record does not have its stop string")
    return None


def _other_ending(client: Choice, but: str) -> Reason:
    stated = f"the response's finish_reason is {client.finish_reason!r:.40}"
    return Reason(Code.STOP_MISMATCH, f"{stated}, but {but}. {_SAME_REQUEST}")
