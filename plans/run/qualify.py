"""The work of a plan with checks: it runs their gates, and gives each attempt the findings of its evidence."""

from __future__ import annotations

from dataclasses import dataclass, field

from markertrace.analyzers.receipts.entry import Entry
from markertrace.analyzers.verdicts.codes import UNKNOWN
from markertrace.format.records import NATIVE
from markertrace.plans.api.client import JsonObject, Reply
from markertrace.plans.api.endpoint import CHAT, QUERY_S
from markertrace.plans.qualification import capacity, preflight, quality
from markertrace.plans.qualification.check_runner import CheckRunner
from markertrace.plans.qualification.results import GATES, GateOutcome, Problem, Qualification
from markertrace.plans.qualification.settings import CheckSettings
from markertrace.plans.recording.events import QualificationDone
from markertrace.plans.recording.halt import Halt
from markertrace.plans.recording.sender import Exchange
from markertrace.plans.run.context import RunContext

#: Findings that fail an attempt although its reply looked right. A tool parser, for one, drops what follows the call.
DISQUALIFYING = (
    "missing_stop_token",
    "unexpected_turn",
    "budget_not_received",
    "budget_not_applied",
    "span_never_opened",
    "force_lost",
    "force_against_grammar",
    "forced_end_lacks_close",
    "format_not_enforced",
)


@dataclass
class _RecordingChannel:
    """Sends the checks' requests through the run's sender, and remembers those of the current gate."""

    context: RunContext
    ask_for_token_ids: bool = False
    sent: list[Exchange] = field(default_factory=list)

    async def get(self, path: str) -> Reply:
        return await self.context.client.get(path, QUERY_S)

    async def post(self, name: str, path: str, body: JsonObject) -> Reply:
        if self.ask_for_token_ids and path == CHAT and body["max_tokens"] > 1:
            body = body | {"return_token_ids": True}
        exchange = await self.context.sender.send(name, body, path)
        self.sent.append(exchange)
        return exchange.reply


async def run_gates(context: RunContext) -> None:
    checks = context.plan.checks
    assert checks is not None
    if context.candidate.model is None:
        raise Halt("model_unknown", "The server does not list its models. Name one with --model.")
    channel = _RecordingChannel(context)
    runner = CheckRunner(channel, context.candidate.model, checks.thinking, context.plan.constants.members())
    gates = [GateOutcome(name) for name in GATES if getattr(checks, name)]
    # The older format has no request ids, so its records cannot be told apart under concurrency.
    traced = context.candidate.format == NATIVE
    try:
        for gate in gates:
            channel.sent = []
            # Thousands of prompt ids ahead of the first token would be counted in its time.
            channel.ask_for_token_ids = traced and gate.name != "capacity"
            await _run_gate(runner, gate, checks)
            if traced:
                await context.follower.wait_for(channel.sent, context.plan.limits.trace_s)
                _attach_findings(gate, _findings_by_request(channel.sent, context))
            elif gate.name != "capacity":
                _explain_failures(gate, channel.sent, context)
            gate.finished = True
    finally:
        context.journal.record_after(QualificationDone(_conclude(gates, runner, checks, context)))


async def _run_gate(runner: CheckRunner, gate: GateOutcome, checks: CheckSettings) -> None:
    if gate.name == "preflight" and checks.preflight:
        await preflight.run(runner, gate, checks.preflight)
    elif gate.name == "capacity" and checks.capacity:
        await capacity.run(runner, gate, checks.capacity)
    elif checks.quality:
        await quality.run(runner, gate, checks.quality)


def _conclude(
    gates: list[GateOutcome], runner: CheckRunner, checks: CheckSettings, context: RunContext
) -> Qualification:
    for gate in gates:
        if gate.name == "capacity" and checks.capacity and context.candidate.traces_steps:
            capacity.withdraw_figures(gate, checks.capacity)
    qualification = Qualification(
        gates=gates,
        system_fingerprint=runner.first_turn.fingerprint if runner.first_turn else "",
        mixed_servers=len(runner.fingerprints) > 1,
    )
    qualification.grade(context.waive_answers)
    return qualification


def _attach_findings(gate: GateOutcome, findings_by_request: dict[str, list[Problem]]) -> None:
    for attempt in gate.attempts():
        findings = [each for exchange in attempt.exchanges for each in findings_by_request.get(exchange.name, ())]
        disqualifying = [finding for finding in findings if finding.code in DISQUALIFYING]
        # A capacity request is meant to end at its cap, so the findings about that are no news.
        attempt.findings = disqualifying if gate.name == "capacity" else findings
        if disqualifying and not attempt.failure:
            attempt.failure = disqualifying[0]


def _findings_by_request(sent: list[Exchange], context: RunContext) -> dict[str, list[Problem]]:
    """Where a reply cannot be reconciled, as after HTTP 500, the findings come from the trace alone."""
    answered = [exchange for exchange in sent if exchange.sending.traced and not exchange.replied.problem]
    entries = []
    if answered:
        entries = [entry for entry in context.reconcile(answered, with_requests=True) if entry.status != UNKNOWN]
    entries += context.entries_from_trace_alone()
    findings = {}
    for exchange in sent:
        if entry := _first_entry_of(exchange, entries):
            findings[exchange.sending.name] = _problems(entry)
    return findings


def _explain_failures(gate: GateOutcome, sent: list[Exchange], context: RunContext) -> None:
    """With no trace, findings fail no attempt. They say why the last reply of a failed one is as it is."""
    answered = {exchange.sending.name: exchange for exchange in sent if not exchange.replied.problem}
    for attempt in gate.attempts():
        if attempt.failure and attempt.exchanges and (last := answered.get(attempt.exchanges[-1].name)):
            entries = context.entries_from_reply_alone(last)
            attempt.reply_findings = [problem for entry in entries for problem in _problems(entry)]


def _problems(entry: Entry) -> list[Problem]:
    return [Problem(fault.code, f"{fault.message} {fault.next_step}") for fault in entry.faults]


def _first_entry_of(exchange: Exchange, entries: list[Entry]) -> Entry | None:
    # A router may give its reply an id of its own, or drop the X-Request-Id that the worker's id is made from.
    our_ids = [each for each in (exchange.sending.request_id, exchange.replied.response_id) if each]
    for entry in entries:
        if entry.id and any(our_id in entry.id for our_id in our_ids):
            return entry
    return None
