"""Chooses whose account of an output its trace is checked against, and so how strong the answer is.

1. A client's token ids. The request is reconciled, and the server's record is checked too if the logs have it.
2. The server's own record. The request is reconciled, and whatever a client's response states is checked too.
3. Nobody's. The closes have the workers' verdicts, and the request is not reconciled.

A request that failed is never reconciled, as its client may have got only a part of the output.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from markertrace.analyzers.facts.client import Choice
from markertrace.analyzers.verdicts.codes import NOT_RECONCILED, RECONCILED, SERVER, Code, Reason
from markertrace.analyzers.verdicts.endings import engine_stop
from markertrace.analyzers.verdicts.hidden import with_text_from
from markertrace.analyzers.verdicts.judgement import Judgement, judge, may_belong_to, unknown
from markertrace.analyzers.verdicts.model import Trace
from markertrace.analyzers.verdicts.ruleset import RuleSet, first_reason

#: The one ending that can come after any token. It stands in where the true one is not known, and is never reported.
_ANY_ENDING = "abort"


class Judged(NamedTuple):
    """A judgement, with the trace and the output that it is about, as the findings need them."""

    trace: Trace
    choice: Choice
    judgement: Judgement


def judge_response(rule_set: RuleSet, trace: Trace, choice: Choice) -> Judged:
    trace = with_text_from(trace, choice.tokens)
    if failure := first_reason(rule_set.delivery, choice):
        return _failed(rule_set, trace, choice, failure)
    if choice.has_token_ids:
        return Judged(trace, choice, judge(rule_set, trace, choice))

    judged = _by_the_log(rule_set, trace, choice)
    can_be_compared = judged.judgement.describes_output and judged.judgement.is_finished
    if can_be_compared and (reason := _contradiction(rule_set, choice, judged)):
        return Judged(trace, choice, unknown([reason], choice, ()))
    return judged


def _contradiction(rule_set: RuleSet, choice: Choice, judged: Judged) -> Reason | None:
    """Between what a response without token ids states, and the output that the log gives it."""
    reason = first_reason(rule_set.stated, choice, judged.choice)
    if reason is None and judged.trace.served is not None:
        return first_reason(rule_set.recorded, choice, judged.trace.served)
    return reason


def judge_alone(rule_set: RuleSet, trace: Trace) -> Judged:
    """For a request whose response was not given."""
    return _by_the_log(rule_set, trace, Choice("", trace.name, has_prompt_token_ids=False))


def _by_the_log(rule_set: RuleSet, trace: Trace, choice: Choice) -> Judged:
    if not trace.ranks:
        return Judged(trace, choice, judge(rule_set, trace, choice))
    if trace.served is None:
        return _by_the_workers(rule_set, trace, choice)
    return _by_the_servers_record(rule_set, trace, choice)


def _by_the_servers_record(rule_set: RuleSet, trace: Trace, choice: Choice) -> Judged:
    """The record says how many of the committed tokens were returned, and the rules check that they are those."""
    served = trace.served
    assert served is not None
    returned = replace(
        choice,
        tokens=trace.longest.tokens[: served.length],
        has_token_ids=True,
        finish_reason=served.finish_reason,
        stop_reason=served.stop_reason,
    )
    if failure := first_reason(rule_set.delivery, returned):
        judgement = judge(rule_set, trace, replace(returned, finish_reason=_ANY_ENDING))
        judgement.ending = None
        return Judged(trace, returned, _not_reconciled(judgement, failure))
    judgement = judge(rule_set, trace, returned)
    if judgement.status == RECONCILED:
        judgement.response_from = SERVER
    return Judged(trace, returned, judgement)


def _by_the_workers(rule_set: RuleSet, trace: Trace, choice: Choice) -> Judged:
    """Takes the commits up to the first stop token or cap, or as many as a response's usage counts, if that is less."""
    commits = trace.shortest.tokens
    count, finish_reason = engine_stop(trace.shortest) or (len(commits), _ANY_ENDING)
    stated = choice.stated.output_tokens
    stop_string = choice.stop_reason if isinstance(choice.stop_reason, str) else None
    ends_as_stated = stated is not None and 0 <= stated <= count
    if ends_as_stated and (stated != count or finish_reason == _ANY_ENDING):
        count, finish_reason = stated or 0, _ending_before_the_engines(choice)
    assumed = replace(
        choice,
        tokens=commits[:count],
        has_token_ids=True,
        finish_reason=finish_reason,
        stop_reason=stop_string if ends_as_stated else None,
    )

    judgement = _not_reconciled(judge(rule_set, trace, assumed))
    if finish_reason == _ANY_ENDING:
        judgement.ending = None
    if judgement.describes_output:
        unfinished = None if ends_as_stated else first_reason(rule_set.alone, trace)
        lack = unfinished or first_reason(rule_set.lacking, trace)
        judgement.reasons += [lack] if lack else []
        judgement.is_finished = unfinished is None
    return Judged(trace, assumed, judgement)


def _ending_before_the_engines(choice: Choice) -> str:
    """A cap that the trace does not reach is left for the rules to refuse."""
    if choice.finish_reason == "length":
        return "length"
    return "stop" if choice.finish_reason == "stop" and isinstance(choice.stop_reason, str) else _ANY_ENDING


def _failed(rule_set: RuleSet, trace: Trace, choice: Choice, failure: Reason) -> Judged:
    """Shows what the server made, of which the client has only a part, or nothing."""
    if not may_belong_to(trace, choice):
        return Judged(trace, choice, _not_reconciled(judge(rule_set, trace, choice), failure))
    whole = Choice(choice.source, choice.id, choice.number, has_prompt_token_ids=False)
    judged = _by_the_log(rule_set, trace, whole)
    said_by_the_failure = (Code.REQUEST_FAILED, Code.NO_SERVER_RECORD)
    judged.judgement.reasons = [reason for reason in judged.judgement.reasons if reason.code not in said_by_the_failure]
    return judged._replace(judgement=_not_reconciled(judged.judgement, failure))


def _not_reconciled(judgement: Judgement, *causes: Reason) -> Judgement:
    """The closes keep their verdicts. There is no list of forced tokens, as the output may have ended sooner."""
    status = NOT_RECONCILED if judgement.status == RECONCILED else judgement.status
    reasons = [*causes, *judgement.reasons]
    return replace(judgement, status=status, reasons=reasons, forced_indices=None, response_from=None)
