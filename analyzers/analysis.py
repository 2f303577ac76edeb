"""The analyzer's one public function: load the logs, match each response with its trace, and judge it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from markertrace import source
from markertrace.analyzers.findings.vocabulary import Vocabulary
from markertrace.analyzers.inputs.sources import Inputs, expand
from markertrace.analyzers.judging import Judge
from markertrace.analyzers.loading import InputFiles, ProgressMeter, ResponseFiles, load_logs, matcher_for
from markertrace.analyzers.receipts.no_trace import notes_without_trace
from markertrace.analyzers.receipts.receipt import SCHEMA, Receipt
from markertrace.analyzers.receipts.servers import caveats, describe_server, pooled_builds
from markertrace.analyzers.responses.requests import Requests
from markertrace.analyzers.selection import Moment, Selection
from markertrace.analyzers.tokenizer import load_tokenizer
from markertrace.analyzers.verdicts import sets
from markertrace.analyzers.verdicts.admission import (
    NO_LOGS,
    format_of,
    receipt_status,
    why_no_request,
    why_none_is_selected,
)
from markertrace.analyzers.verdicts.codes import NOT_RECONCILED, SERVER, Code, Reason
from markertrace.analyzers.verdicts.model import ServerStart
from markertrace.analyzers.verdicts.ruleset import RuleSet, all_reasons, first_reason
from markertrace.errors import MarkertraceError
from markertrace.format.records import NATIVE

__all__ = ["analyze", "analyzer_sha256"]


_SERVERS_WORD = (
    "Requests with no token ids from a client rest on the server's own record: "
    "what vLLM handed on, before any parser or proxy."
)
_WORKERS_WORD = (
    "A request that is not reconciled has its verdicts from the workers' trace, not checked against a response."
)


class _ChosenRules(NamedTuple):
    rule_set: RuleSet
    is_reanalysis: bool
    notes: list[str]


@functools.cache
def analyzer_sha256() -> str:
    """Identifies this build of the analyzer. It changes with any edit, and says nothing about the rules."""
    return source.hash_of_files(source.analyzer_files())


def analyze(
    *,
    logs: Inputs | None = None,
    responses: Inputs | None = None,
    startup_logs: Inputs = (),
    requests: Inputs = (),
    rules: str | None = None,
    planned_rules: str | None = None,
    ranks: Sequence[int] | None = None,
    tokenizer: str | None = None,
    family: str | None = None,
    progress: Callable[[int, int], object] | None = None,
    ids: str | Sequence[str] | None = None,
    since: Moment | None = None,
    until: Moment | None = None,
) -> Receipt:
    """Judge `responses` against `logs`. With `responses=None`, judge every request in the logs.

    With `logs=None` every verdict is unknown, and the responses get the findings that they support by themselves.
    Each of the first four is a path or a list of paths. `progress` is called with the bytes read so far and their
    total. `ids`, `since` and `until` select requests, and a time is a datetime, an ISO time, or an age such as "1h".
    Bad evidence gives an unknown receipt. MarkertraceError means that the call itself cannot run.
    """
    asked_for = sets.resolve(rules) if rules else None
    planned = sets.resolve(planned_rules) if planned_rules else None
    selection = Selection(ids, since, until)
    has_responses = responses is not None
    if logs is None:
        _check_call_without_logs(has_responses, selects_by_time=since is not None or until is not None)
    files = InputFiles(expand(logs), expand(startup_logs), expand(responses), expand(requests))
    vocabulary = Vocabulary(load_tokenizer(tokenizer), family)

    meter = ProgressMeter(progress, files.size)
    sent = Requests(files.requests, meter.count)
    received = ResponseFiles(files.responses, meter.count)
    loaded = load_logs(files, meter.count)

    trace_format = format_of(loaded.records.survey)
    chosen = _choose_rules(asked_for, planned, trace_format, has_responses)
    matcher = matcher_for(trace_format, loaded.records, chosen.rule_set, ranks)
    vocabulary.check(matcher.starts)
    blocked_by = first_reason(chosen.rule_set.logs, loaded.records.survey)
    has_no_trace = blocked_by is not None and blocked_by.code == Code.NO_TRACE
    if has_no_trace and logs is None:
        blocked_by = NO_LOGS
    judge = Judge(chosen.rule_set, matcher, vocabulary, sent, selection, blocked_by)
    if has_responses:
        receipt, reasons = _judge_responses(judge, received, files, trace_format)
    else:
        receipt, reasons = _judge_traces_alone(judge)

    notes = chosen.notes + _notes(receipt, matcher.starts, selection) + loaded.records.survey.notes
    if has_no_trace and len(receipt) > 0:
        notes += notes_without_trace(set(receipt.tallies), has_requests=bool(files.requests))
    summary = receipt.summary()
    receipt.head = {
        "schema": SCHEMA,
        "status": receipt_status(reasons, summary["requests"], has_responses=has_responses),
        "rules": chosen.rule_set.name,
        "reanalysis": chosen.is_reanalysis,
        "analyzer_sha256": analyzer_sha256(),
        "logs_sha256": None if logs is None else loaded.logs_sha256,
        "startup_logs_sha256": loaded.startup_logs_sha256,
        "response_sha256": received.hashes,
        "request_sha256": sent.hashes,
        "reasons": [{"code": str(reason.code), "message": reason.message} for reason in reasons],
        "notes": notes,
        "summary": summary,
        "servers": [describe_server(start) for start in matcher.starts],
    }
    return receipt


def _check_call_without_logs(has_responses: bool, selects_by_time: bool) -> None:
    if not has_responses:
        raise MarkertraceError("There is nothing to analyze. Give --logs, --response or both.")
    if selects_by_time:
        raise MarkertraceError("--since and --until go by the times in a trace. Add --logs, or leave them out.")


def _choose_rules(
    asked_for: RuleSet | None, planned: RuleSet | None, trace_format: str, has_responses: bool
) -> _ChosenRules:
    asked_for = asked_for and sets.for_format(asked_for, trace_format)
    if not has_responses:
        rule_set = sets.for_format(sets.for_traces_alone(asked_for), trace_format)
        notes = []
        if asked_for and asked_for is not rule_set:
            notes.append(f"{asked_for.name} needs a response to compare with, so {rule_set.name} was used instead.")
        return _ChosenRules(rule_set, False, notes)
    usual = sets.for_format(planned or sets.default_for(trace_format), trace_format)
    if asked_for is None or asked_for is usual:
        return _ChosenRules(usual, False, [])
    note = f"This is a re-analysis under {asked_for.name}. The rules for this evidence are {usual.name}."
    return _ChosenRules(asked_for, True, [note])


def _judge_responses(
    judge: Judge, received: ResponseFiles, files: InputFiles, trace_format: str
) -> tuple[Receipt, list[Reason]]:
    """The entries, and the reasons that concern the whole input."""
    # The older format and request files both go by the order of responses, which one process must then see.
    if files.is_large and trace_format == NATIVE and not files.requests:
        from markertrace.analyzers.parallel import judge_in_batches  # slow to import, and a replay never needs it

        receipt = judge.collect(judge_in_batches(judge, received.bodies()))
    else:
        receipt = judge.collect(judge.judge_bodies(received.bodies()))
    reasons = [judge.blocked_by] if judge.blocked_by else []
    reasons += all_reasons(judge.rule_set.client_files, judge.requests.survey(len(files.responses)))
    return receipt, reasons or _why_none_is_selected(receipt, judge.selection)


def _judge_traces_alone(judge: Judge) -> tuple[Receipt, list[Reason]]:
    receipt = judge.judge_traces_alone()
    if len(receipt) > 0:
        return receipt, []
    if judge.blocked_by:
        return receipt, [judge.blocked_by]
    return receipt, _why_none_is_selected(receipt, judge.selection) or [why_no_request(judge.matcher.starts)]


def _why_none_is_selected(receipt: Receipt, selection: Selection) -> list[Reason]:
    if len(receipt) > 0 or not selection.wanted:
        return []
    return [why_none_is_selected(selection.wanted, selection.times_seen)]


def _notes(receipt: Receipt, starts: Sequence[ServerStart], selection: Selection) -> list[str]:
    tallies = set(receipt.tallies)
    notes = []
    if tallies and selection.wanted:
        notes.append(f"These are only the requests {selection.wanted}.{selection.ids_not_found}{selection.times_seen}")
    if any(tally.response_from == SERVER for tally in tallies):
        notes.append(_SERVERS_WORD)
    if any(tally.status == NOT_RECONCILED for tally in tallies):
        notes.append(_WORKERS_WORD)
    return notes + pooled_builds(starts, {tally.engine for tally in tallies}) + caveats(starts)
