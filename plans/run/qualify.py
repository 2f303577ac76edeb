"""Runs a plan's suites on the runner's sender, and gives each attempt the findings of its trace."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from markertrace.analyzers.analysis import analyze
from markertrace.analyzers.findings.finding import POST_STOP_TAIL
from markertrace.format.records import NATIVE
from markertrace.plans.api.client import Reply
from markertrace.plans.api.endpoint import ASK_S
from markertrace.plans.qualification import capacity, preflight, quality
from markertrace.plans.qualification.examiner import CHAT, Body, Examiner
from markertrace.plans.qualification.results import GATES, Finding, Gate, Qualification
from markertrace.plans.qualification.settings import Checks
from markertrace.plans.recording.events import Examined
from markertrace.plans.recording.sender import Exchange, Halt
from markertrace.plans.run.context import Session

#: Faults of the server that a reply can hide: a tool parser, for one, drops whatever follows the call.
DISQUALIFYING = ("missing_stop_token", "force_lost", "budget_not_applied", "budget_not_received")


@dataclass
class _Recorded:
    session: Session
    token_ids: bool = False
    sent: list[Exchange] = field(default_factory=list)

    async def get(self, path: str) -> Reply:
        return await self.session.client.get(path, ASK_S)

    async def post(self, name: str, path: str, body: Body) -> Reply:
        if self.token_ids and path == CHAT and body["max_tokens"] > 1:
            body = body | {"return_token_ids": True}
        self.sent.append(exchange := await self.session.sender.send(name, body, path))
        return exchange.reply


async def examine(session: Session) -> None:
    checks, model = session.plan.checks, session.candidate.model
    assert checks is not None
    if model is None:
        raise Halt("model_unknown", "The server does not list its models. Name one with --model.")
    channel = _Recorded(session)
    examiner = Examiner(channel, model, checks.thinking, session.plan.constants.members())
    result = Qualification(gates=[Gate(name) for name in GATES if getattr(checks, name)])
    # The older format has no request ids, so its records cannot be told apart under concurrency.
    traced = session.candidate.format == NATIVE
    try:
        for gate in result.gates:
            # Thousands of prompt ids ahead of the first token would be counted in its time.
            channel.token_ids, channel.sent = traced and gate.name != "capacity", []
            await _run(examiner, gate, checks)
            if traced:
                await session.trail.wait(channel.sent, session.plan.limits.trace_s)
                _attach_findings(gate, channel.sent, session)
            gate.finished = True
    finally:
        for gate in result.gates:
            if checks.capacity and gate.name == "capacity" and session.candidate.traces_steps:
                capacity.withdraw_figures(gate, checks.capacity)
        result.system_fingerprint = examiner.first.fingerprint if examiner.first else ""
        result.mixed_servers = len(examiner.fingerprints) > 1
        result.settle(session.waive_answers)
        session.journal.note(Examined(result))


async def _run(examiner: Examiner, gate: Gate, checks: Checks) -> None:
    if gate.name == "preflight" and checks.preflight:
        await preflight.run(examiner, gate, checks.preflight)
    elif gate.name == "capacity" and checks.capacity:
        await capacity.run(examiner, gate, checks.capacity)
    elif checks.quality:
        await quality.run(examiner, gate, checks.quality)


def _attach_findings(gate: Gate, sent: list[Exchange], session: Session) -> None:
    findings = _findings(sent, session)
    for attempt in (attempt for check in gate.checks for attempt in check.attempts):
        found = [finding for exchange in attempt.exchanges for finding in findings.get(exchange.name, ())]
        faults = [finding for finding in found if finding.code in DISQUALIFYING]
        # A capacity request is meant to end at its cap.
        attempt.findings = faults if gate.name == "capacity" else found
        attempt.failure = attempt.failure or next(iter(faults), None)


def _findings(sent: list[Exchange], session: Session) -> dict[str, list[Finding]]:
    """By request name. A request that got HTTP 500 has no response to reconcile, so there the trace alone speaks."""
    answered = [each for each in sent if each.sending.traced and not each.replied.problem]
    with tempfile.TemporaryDirectory(prefix="markertrace-") as scratch:
        log = Path(scratch, "trace.log")
        log.write_bytes(session.trail.excerpt.startup_log() + session.trail.excerpt.trace_log())
        entries: list[dict[str, Any]] = []
        if answered:
            responses = [Path(scratch, str(each.sending.number)) for each in answered]
            for path, each in zip(responses, answered, strict=True):
                path.write_bytes(each.reply.body)
            requests = [session.journal.folder / each.sending.file for each in answered]
            receipt = analyze(logs=[log], responses=responses, requests=requests, rules=session.plan.rules)
            entries += (entry for entry in receipt.entries() if entry["status"] == "reconciled")
        entries += analyze(logs=[log]).entries()
    found = {}
    for each in sent:
        # A router may give its reply an id of its own, or drop the X-Request-Id that the worker's id is made from.
        names = {each.sending.request_id, each.replied.response_id}
        ours = (entry for entry in entries if any(name in (entry["id"] or "") for name in names if name))
        stated = next(ours, {}).get("findings", ())
        found[each.sending.name] = [
            Finding(f["code"], f"{f['message']} {f['next_step']}") for f in stated if f["code"] != POST_STOP_TAIL
        ]
    return found
