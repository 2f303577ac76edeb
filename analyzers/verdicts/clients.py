"""Rules about a response that may have no token ids, or may have failed."""

from __future__ import annotations

from markertrace.analyzers.facts.client import Choice, Route
from markertrace.analyzers.verdicts import admission
from markertrace.analyzers.verdicts.codes import Code, Reason

#: These pass the engine's finish_reason on. The others translate it, and some releases get that wrong.
_ROUTES_WITH_THE_ENGINES_ENDING = (Route.CHAT, Route.COMPLETIONS, Route.GENERATE)
_SAME_REQUEST = "Check that both are from the same run, and that no other request had this id."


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
    """Only a response that says "stop" or "length" can disagree, as the server puts "tool_calls" in place of either."""
    endings = {client.finish_reason, logged.finish_reason}
    if client.route not in _ROUTES_WITH_THE_ENGINES_ENDING or endings != {"stop", "length"}:
        return None
    if logged.finish_reason == "length" and isinstance(client.stop_reason, str):
        return None  # the workers cannot see a stop string
    stated = f"the response's finish_reason is {client.finish_reason!r}, and the log's is {logged.finish_reason!r}"
    return Reason(Code.STOP_MISMATCH, f"{stated}. {_SAME_REQUEST}")
