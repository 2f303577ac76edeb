"""The work of a plan with cases: it sends them, one at a time."""

from __future__ import annotations

from markertrace.analyzers.verdicts.codes import FORCED, RECONCILED, SAMPLED
from markertrace.plans.api.client import JsonObject
from markertrace.plans.recording.events import AnswerChecked, CaseSkipped
from markertrace.plans.recording.halt import Halt
from markertrace.plans.recording.sender import Exchange
from markertrace.plans.run.context import RunContext
from markertrace.plans.spec.plan import PlanCase


async def send_cases(context: RunContext) -> None:
    sent: list[Exchange] = []
    previous: PlanCase | None = None
    for case in context.plan.cases:
        if case.only_if and (why := _why_to_skip(context, previous, sent)):
            context.journal.record_after(CaseSkipped(case.name, why))
            previous = None
        else:
            sent.append(await _send_case(context, case))
            previous = case


async def _send_case(context: RunContext, case: PlanCase) -> Exchange:
    context.follower.before_sending()
    exchange = await context.sender.send(case.name, _request_body(context, case))
    problem = exchange.replied.problem
    if not problem:
        context.journal.record_after(AnswerChecked(case.name, _has_right_answer(context, case, exchange)))
    await context.follower.wait_for([exchange], context.plan.limits.trace_s)
    if problem:
        raise Halt("request_failed", f"{case.name} failed, and nothing is retried: {problem}")
    return exchange


def _request_body(context: RunContext, case: PlanCase) -> JsonObject:
    body: JsonObject = {"model": context.candidate.model} if context.candidate.model else {}
    return body | {
        "messages": [{"role": "user", "content": case.prompt}],
        **context.plan.constants.members(),
        **case.settings.members(),
        "stream": False,
        "return_token_ids": True,
        "include_reasoning": True,  # without it, vLLM leaves out the token ids
    }


def _has_right_answer(context: RunContext, case: PlanCase, exchange: Exchange) -> bool | None:
    if case.answer is None or context.waive_answers:
        return None
    return _without_spaces(exchange.reply.answer_text()) == _without_spaces(case.answer)


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _why_to_skip(context: RunContext, previous: PlanCase | None, sent: list[Exchange]) -> str | None:
    """Why `only_if = "previous_closed_itself"` does not hold, or None if it does."""
    if previous is None:
        return "the case before it was not sent"
    # marker-trace/v1 pairs responses with requests by their order, so the earlier ones are analyzed too.
    entries = context.reconcile(sent)
    entry = entries[len(sent) - 1] if len(entries) >= len(sent) else None
    if entry is None or entry.status != RECONCILED:
        return f"{previous.name} could not be reconciled with its trace"
    verdicts = {close.verdict for close in entry.closes}
    if FORCED in verdicts:
        return f"{previous.name} was closed by the budget"
    if verdicts != {SAMPLED}:
        return f"{previous.name} did not close by itself"
    if _has_right_answer(context, previous, sent[-1]) is False:
        return f"{previous.name} had the wrong answer"
    return None
