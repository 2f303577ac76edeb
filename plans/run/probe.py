"""Sends a plan's cases, one at a time."""

from __future__ import annotations

import re
from typing import Any

from markertrace.plans.recording.events import Judged, Skipped
from markertrace.plans.recording.sender import Exchange, Halt
from markertrace.plans.run.context import Session
from markertrace.plans.servers.incumbent import content_of
from markertrace.plans.spec.plan import Case


async def probe(session: Session) -> None:
    sent: list[Exchange] = []
    previous: Case | None = None
    for case in session.plan.cases:
        if case.only_if and (why := _why_not(session, previous, sent)):
            session.journal.note(Skipped(case.name, why))
            previous = None
            continue
        session.trail.mark()
        exchange = await session.sender.send(case.name, _body(session, case))
        if not exchange.replied.problem:
            session.journal.note(Judged(case.name, _is_right(session, case, exchange)))
        await session.trail.wait([exchange], session.plan.limits.trace_s)
        if exchange.replied.problem:
            raise Halt("request_failed", f"{case.name} failed, and nothing is retried: {exchange.replied.problem}")
        sent.append(exchange)
        previous = case


def _body(session: Session, case: Case) -> dict[str, Any]:
    return {
        **({"model": session.candidate.model} if session.candidate.model else {}),
        "messages": [{"role": "user", "content": case.prompt}],
        **session.plan.constants.members(),
        **case.settings.members(),
        "stream": False,
        "return_token_ids": True,
        "include_reasoning": True,  # without it, vLLM leaves out the token ids
    }


def _is_right(session: Session, case: Case, exchange: Exchange) -> bool | None:
    if case.answer is None or session.waive_answers:
        return None
    return re.sub(r"\s+", "", content_of(exchange.reply)) == re.sub(r"\s+", "", case.answer)


def _why_not(session: Session, previous: Case | None, sent: list[Exchange]) -> str | None:
    """A sampled close came under the budget: at the budget, the kernel would have stored to its row."""
    if previous is None:
        return "the case before it was not sent"
    judged = session.judge(sent).requests[len(sent) - 1 :]
    if not judged or judged[0].status != "reconciled":
        return f"{previous.name} could not be reconciled with its trace"
    verdicts = {close.verdict for close in judged[0].closes}
    if verdicts != {"sampled"}:
        return f"{previous.name} {'was closed by the budget' if 'forced' in verdicts else 'did not close by itself'}"
    if _is_right(session, previous, sent[-1]) is False:
        return f"{previous.name} had the wrong answer"
    return None
