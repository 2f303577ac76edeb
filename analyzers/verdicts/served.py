"""Joins the server's records of outputs to the workers' traces, and holds the rules that compare the two."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from markertrace.analyzers.facts.client import Choice
from markertrace.analyzers.facts.native import RequestKey, RequestsOfAName
from markertrace.analyzers.verdicts.codes import Code, Reason
from markertrace.analyzers.verdicts.comparison import SAVE_AGAIN
from markertrace.analyzers.verdicts.model import Trace
from markertrace.format.masking import HIDDEN, Mark, marks_in, structural_ids
from markertrace.format.records import digest_of
from markertrace.format.served import ServedOutput


class Joined(NamedTuple):
    by_request: dict[RequestKey, ServedOutput]
    #: Outputs that the server returned, and that no request in the workers' logs can account for.
    untraced: list[ServedOutput]
    #: Records that cannot be told apart, and outnumber their requests. Any of them may be one that has no trace.
    perhaps_untraced: list[ServedOutput]


def join(named: RequestsOfAName) -> Joined:
    """A request and a record belong together if they are the only ones with their name and suffix.

    Where vLLM's ids are not randomised, both have no suffix, and so the name must be unique.
    """
    records: dict[str | None, list[ServedOutput]] = defaultdict(list)
    for record in named.served:
        records[record.suffix].append(record)
    requests: dict[str | None, list[RequestKey]] = defaultdict(list)
    some_start_is_lost = False
    for request in named.requests:
        if settings := request.settings:
            requests[settings.suffix].append(request.key)
        else:
            some_start_is_lost = True

    joined = Joined({}, [], [])
    for suffix, alike in records.items():
        if len(alike) == len(requests[suffix]) == 1:
            joined.by_request[requests[suffix][0]] = alike[0]
        elif not requests[suffix] and not some_start_is_lost:  # such a request may be any record's, and is unknown
            joined.untraced.extend(alike)
        elif 0 < len(requests[suffix]) < len(alike):
            joined.perhaps_untraced.extend(alike)
    return joined


def marks_of(trace: Trace, tokens: Sequence[int]) -> list[Mark]:
    """What a log of markers only shows of these tokens. Only for a trace that is sound."""
    header = trace.start.header
    assert header, "a start without a header has reasons"
    settings = trace.longest.settings
    lead = settings.lead  # a marker may begin in the prompt
    marks = marks_in([*lead, *tokens], header.markers, structural_ids(settings.stop_ids, header.roles))
    return [(index - len(lead), token) for index, token in marks if index >= len(lead)]


def commits_cover_the_servers_record(trace: Trace, choice: Choice) -> Reason | None:
    view = trace.longest
    if trace.served is None or trace.served.length <= len(view.tokens):
        return None
    counts = f"{len(view.tokens)} tokens were committed, and the server's record has {trace.served.length}"
    if view.ended:
        return Reason(Code.SEQUENCE_MISMATCH, f"{counts}. Report it, with this request's lines.")
    advice = trace.start.signs_of_loss or SAVE_AGAIN
    return Reason(Code.INCOMPLETE_TRACE, f"{counts}, and the trace has no end.{advice}")


def servers_record_has_this_length(trace: Trace, choice: Choice) -> Reason | None:
    if trace.served is None or trace.served.length == len(choice.tokens):
        return None
    counts = f"the server's record has {trace.served.length} tokens, and the response has {len(choice.tokens)}"
    return Reason(Code.SEQUENCE_MISMATCH, f"{counts}. Check that it was saved whole, and is from this run.")


def servers_record_has_this_digest(trace: Trace, choice: Choice) -> Reason | None:
    if trace.served is None or trace.served.digest is None:
        return None
    if HIDDEN in choice.tokens:
        message = (
            "the workers logged markers only, so the digest in the server's record cannot be checked. "
            "Set MARKERTRACE_TOKENS alike on every node."
        )
        return Reason(Code.CONTRADICTORY_RECORDS, message)
    if trace.served.digest == digest_of(choice.tokens):
        return None
    message = (
        f"the server returned other tokens than the first {len(choice.tokens)} that the workers committed. "
        "Its record holds only their digest, so the index is not known."
    )
    return Reason(Code.SEQUENCE_MISMATCH, message)


def servers_record_has_these_marks(trace: Trace, choice: Choice) -> Reason | None:
    """A release may drop committed tokens on their way to the server, which moves every mark after them."""
    if trace.served is None or trace.served.marks is None:
        return None
    committed, returned = dict(marks_of(trace, choice.tokens)), dict(trace.served.marks)
    if committed == returned:
        return None
    index = min(index for index, _ in committed.items() ^ returned.items())
    by_workers, by_server = (f"token {ids[index]}" if index in ids else "text" for ids in (committed, returned))
    message = f"at index {index}, the workers committed {by_workers}, but the server's record has {by_server}."
    return Reason(Code.SEQUENCE_MISMATCH, message)


def server_recorded_it(trace: Trace) -> Reason | None:
    """Without that record, a stop string or an abort may have ended the output before the trace ends."""
    if trace.served is not None:
        return None
    if trace.longest.settings.suffix is None:
        cause = "The log is from an older markertrace, or vLLM's ids are not randomised and this one repeats."
    else:
        cause = (
            "Pass the API server's log too. The Rust front end writes none, "
            "nor does a front end that warned at start-up, nor an engine that died."
        )
    return Reason(Code.NO_SERVER_RECORD, f"the logs hold no record of what the server returned. {cause}")


def why_untraced(record: ServedOutput, signs_of_loss: str) -> Reason:
    if record.length == 0:
        message = f"it ended with finish_reason {record.finish_reason!r:.40} before any worker had logged it."
    else:
        message = (
            f"the server returned {record.length} tokens for it, but the workers' logs hold nothing of it. "
            f"Pass every worker's log, and check that its older files have not been removed.{signs_of_loss}"
        )
    return Reason(Code.NO_MATCHING_TRACE, message)
