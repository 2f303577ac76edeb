"""The work of a plan with cases: it sends them, one at a time."""

from __future__ import annotations

import itertools
from collections import defaultdict

from markertrace.analyzers.verdicts.codes import FORCED, RECONCILED, SAMPLED
from markertrace.format.anvil import ANVIL
from markertrace.plans.recording.events import AnswerChecked, CaseSkipped, RunNote
from markertrace.plans.recording.halt import Halt
from markertrace.plans.recording.sender import Exchange
from markertrace.plans.run.context import RunContext
from markertrace.plans.spec.plan import PlanCase
from markertrace.plans.spec.settings import Sweep
from markertrace.plans.spec.trials import REPLACED_MEMBERS, Trial, body_of, changes_to_saved_request, trials_of

_NEEDS_IDS = (
    "marker-trace/v1 has no request ids, which a sweep, a stream and several choices need. "
    "Start the server with `markertrace serve`, or send plain cases."
)


async def send_cases(context: RunContext) -> None:
    prepare(context)
    sent: list[Exchange] = []
    previous: PlanCase | None = None
    for trial in trials_of(context.plan):
        case = trial.case
        if case.only_if and (why := _why_to_skip(context, previous, sent)):
            context.journal.record_after(CaseSkipped(case.name, why))
            previous = None
            continue
        sent.append(await send_trial(context, trial))
        await context.follower.wait_for(sent[-1:], context.plan.limits.trace_s)
        require_reply(sent[-1])
        previous = case


def prepare(context: RunContext) -> None:
    """Refuse what this server's trace cannot show, and note where a saved request is not sent as it was saved."""
    plan = context.plan
    changed: defaultdict[str, set[str]] = defaultdict(set)
    for trial in itertools.islice(trials_of(plan), plan.request_count // (plan.sweep or Sweep()).seed_count):
        body = body_of(plan, trial)
        if context.candidate.format == ANVIL and (plan.sweep or body["stream"] or body.get("n") not in (None, 1)):
            raise Halt("needs_request_ids", _NEEDS_IDS)
        changed[trial.case.name].update(changes_to_saved_request(plan, trial, context.candidate.model))
    for name, members in changed.items():
        if members:
            context.journal.record_after(RunNote(f"{REPLACED_MEMBERS} {name}: {', '.join(sorted(members))}."))


async def send_trial(context: RunContext, trial: Trial) -> Exchange:
    """Send it, and check its answer. Its trace is not waited for."""
    context.follower.before_sending()
    body = body_of(context.plan, trial, context.candidate.model)
    exchange = await context.sender.send(trial.name, body, trial=trial)
    if not exchange.replied.problem and (by_choice := _right_by_choice(context, trial.case, exchange)):
        context.journal.record_after(AnswerChecked(trial.name, all(by_choice), by_choice))
    return exchange


def require_reply(exchange: Exchange) -> None:
    if problem := exchange.replied.problem:
        raise Halt("request_failed", f"{exchange.sending.name} failed, and nothing is retried: {problem}")


def _right_by_choice(context: RunContext, case: PlanCase, exchange: Exchange) -> list[bool]:
    """Empty if there is no answer to check. A reply with no choice has a wrong one."""
    if case.answer is None or context.waive_answers:
        return []
    return [_without_spaces(text) == _without_spaces(case.answer) for text in exchange.reply.answer_texts() or [""]]


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _why_to_skip(context: RunContext, previous: PlanCase | None, sent: list[Exchange]) -> str | None:
    """Why `only_if = "previous_closed_itself"` does not hold, or None if it does."""
    if previous is None:
        return "the case before it was not sent"
    # marker-trace/v1 pairs responses with requests by their order, so the earlier ones are analyzed too.
    entries = context.reconcile(sent)
    choices = [max(exchange.replied.choices, 1) for exchange in sent]
    own_entries = entries[sum(choices[:-1]) : sum(choices)]
    if len(own_entries) < choices[-1] or any(entry.status != RECONCILED for entry in own_entries):
        return f"{previous.name} could not be reconciled with its trace"
    verdicts = {close.verdict for entry in own_entries for close in entry.closes}
    if FORCED in verdicts:
        return f"{previous.name} was closed by the budget"
    if verdicts != {SAMPLED} or not all(entry.closes for entry in own_entries):
        return f"{previous.name} did not close by itself"
    if not all(_right_by_choice(context, previous, sent[-1])):
        return f"{previous.name} had the wrong answer"
    return None
