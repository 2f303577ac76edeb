"""Rules that admit the input as a whole, and each response by itself, to be judged. Also a receipt's status."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from markertrace.analyzers.facts.client import Choice, Route
from markertrace.analyzers.facts.flaws import FlawKind
from markertrace.analyzers.facts.survey import ClientSurvey, LogSurvey
from markertrace.analyzers.verdicts.codes import NOT_RECONCILED, RECONCILED, UNKNOWN, Code, Reason, Status
from markertrace.analyzers.verdicts.model import ServerStart
from markertrace.format.anvil import ANVIL
from markertrace.format.records import NATIVE

#: Stands in for what `logs_hold_a_trace` says, where the call has no logs at all.
NO_LOGS = Reason(Code.NO_TRACE, "no logs were given, so nothing shows whether a close was forced or sampled.")
_TURN_ON = "Serve with `markertrace serve` or MARKERTRACE=1, and pass the workers' standard output or MARKERTRACE_DIR."
_RESEND = 'Send the request again with "return_token_ids": true'
_CODE_OF_FLAW = {
    FlawKind.PAST_LIMIT: Code.PAST_LIMIT,
    FlawKind.MALFORMED: Code.MALFORMED_RESPONSE,
    FlawKind.API_ERROR: Code.REQUEST_REFUSED,
    FlawKind.OTHER_CONTENT: Code.NO_RESPONSE,
}


def format_of(logs: LogSurvey) -> str:
    """The format that the requests are judged in."""
    return ANVIL if logs.anvil_kinds and not logs.has_native_requests else NATIVE


def logs_are_within_the_limits(logs: LogSurvey) -> Reason | None:
    """What was not read may have held a twin of any request."""
    if logs.limits_passed:
        return Reason(Code.PAST_LIMIT, logs.limits_passed[0])
    return None


def requests_are_in_one_format(logs: LogSurvey) -> Reason | None:
    if logs.has_native_requests and "step" in logs.anvil_kinds:
        message = f"the logs hold both {NATIVE} and {ANVIL} requests. Analyze each server's log alone."
        return Reason(Code.MIXED_FORMATS, message)
    return None


def format_is_supported(logs: LogSurvey) -> Reason | None:
    if logs.newer_format and not _holds_a_trace(logs):
        return Reason(Code.UNSUPPORTED_FORMAT, logs.newer_format)
    return None


def logs_hold_a_trace(logs: LogSurvey) -> Reason | None:
    if _holds_a_trace(logs):
        return None
    if logs.has_server_records:
        instead = "they have the API server's records, but none of the workers'"
    elif logs.other_contents:
        instead = "; ".join(logs.other_contents)
    elif logs.damaged_lines:
        instead = "every trace line is damaged"
    else:
        instead = "no file was found"
    return Reason(Code.NO_TRACE, f"the logs hold no trace: {instead}.{logs.signs_of_loss} {_TURN_ON}")


def _holds_a_trace(logs: LogSurvey) -> bool:
    if logs.has_native_records:
        return True
    # A start-up log beside a wrong file is no trace, and the message should name that file.
    if logs.anvil_kinds == {"gpu_selftest"} and logs.other_contents:
        return False
    return bool(logs.anvil_kinds)


def why_no_request(starts: Sequence[ServerStart]) -> Reason:
    """For logs that were given alone and hold no request."""
    failures = (reason for start in starts for reason in start.reasons)
    return next(failures, Reason(Code.NO_TRACE, "the logs hold a start-up, but no request."))


def requests_are_readable(files: ClientSurvey) -> Reason | None:
    if files.request_flaw:
        return Reason(Code.MALFORMED_REQUEST, files.request_flaw.description)
    return None


def requests_pair_with_responses(files: ClientSurvey) -> Reason | None:
    if files.requests == 0 or files.requests == files.responses == files.pairs:
        return None
    counts = f"{files.requests} requests and {files.responses} responses were read, and {files.pairs} pair off"
    return Reason(Code.MALFORMED_REQUEST, f"{counts}. Give one --request for each response, in order.")


def some_response_was_given(files: ClientSurvey) -> Reason | None:
    if files.response_files == 0:
        return Reason(Code.NO_RESPONSE, "no response file was found. Pass a file, or a folder that holds some.")
    return None


def response_is_readable(choice: Choice) -> Reason | None:
    if choice.flaw:
        return Reason(_CODE_OF_FLAW[choice.flaw.kind], choice.flaw.description)
    return None


def response_has_token_ids(choice: Choice) -> Reason | None:
    if choice.has_token_ids:
        return None
    advice = f'{_RESEND}, and without "include_reasoning": false, which removes them.'
    if choice.route in (Route.RESPONSES, Route.MESSAGES):
        advice = "Its API returns none, so it can be judged only under stop-aware/2, from a log in our own format."
    return Reason(Code.MISSING_FIELD, f"{choice.source} has no token_ids. {advice}")


def response_has_prompt_token_ids(choice: Choice) -> Reason | None:
    if choice.has_prompt_token_ids:
        return None
    return Reason(Code.MISSING_FIELD, f"{choice.source} has no prompt_token_ids. {_RESEND}, and keep that field.")


def response_is_finished(choice: Choice) -> Reason | None:
    if choice.finish_reason is not None:
        return None
    message = f"{choice.source} has no finish_reason, so it was cut short. Save it to its end."
    return Reason(Code.INCOMPLETE_RESPONSE, message)


def usage_agrees_with_token_ids(choice: Choice) -> Reason | None:
    usage = choice.usage
    if usage is None or usage.stated == usage.returned:
        return None
    counts = f"{choice.source} has {usage.returned} token ids, but its usage counts {usage.stated}"
    return Reason(Code.CONTRADICTORY_RESPONSE, f"{counts}. Check that it was saved whole.")


def why_none_is_selected(wanted: str, times_seen: str) -> Reason:
    return Reason(Code.NO_MATCHING_TRACE, f"there is no request {wanted}.{times_seen}")


def receipt_status(reasons: Sequence[Reason], requests: Mapping[str, int], *, has_responses: bool) -> Status:
    """`requests` are counted by status. A log alone always has a few that rotation has cut, so that is not unknown."""
    if reasons or (has_responses and requests[UNKNOWN]):
        return UNKNOWN
    return RECONCILED if requests[RECONCILED] == sum(requests.values()) else NOT_RECONCILED
