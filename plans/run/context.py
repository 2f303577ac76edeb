"""What a plan's work is handed once the candidate has passed its inspection."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from markertrace.analyzers.analysis import analyze
from markertrace.analyzers.logs import InMemory
from markertrace.analyzers.receipts.entry import Entry
from markertrace.bundles.replay import verdicts_in
from markertrace.plans.api.client import Client
from markertrace.plans.capture.anvil_excerpt import ranks_to_analyze
from markertrace.plans.capture.follower import LogFollower
from markertrace.plans.recording.events import CandidateFacts
from markertrace.plans.recording.journal import Journal
from markertrace.plans.recording.sender import Exchange, Sender
from markertrace.plans.spec.plan import Plan


@dataclass(frozen=True)
class RunContext:
    plan: Plan
    candidate: CandidateFacts
    #: For queries that do not run the model. Every request that does goes through `sender`.
    client: Client
    sender: Sender
    follower: LogFollower
    journal: Journal
    #: In a rehearsal, as the tiny model knows no right answers.
    waive_answers: bool

    def reconcile(self, exchanges: Sequence[Exchange], *, with_requests: bool = False) -> list[Entry]:
        """The analyzer's entries for these replies, from the log as far as it has been read.

        `with_requests` also shows it what was asked for, from which it finds a budget that did not reach the worker.
        It costs only these requests' records. marker-trace/v1 pairs by order, so there give all that were answered.
        """
        logs = self.follower.logs(only=exchanges)
        ranks = ranks_to_analyze(self.candidate, logs.trace.content)
        request_files = [exchange.sending.file for exchange in exchanges if with_requests]
        receipt = analyze(
            logs=logs.trace,
            startup_logs=logs.startup,
            responses=[InMemory(exchange.sending.name, exchange.reply.body) for exchange in exchanges],
            requests=[self.journal.folder / name for name in request_files],
            rules=self.plan.rules,
            ranks=range(ranks) if ranks else None,
        )
        return list(verdicts_in(b"".join(receipt.chunks())).requests)

    def entries_from_trace_alone(self) -> list[Entry]:
        logs = self.follower.logs()
        receipt = analyze(logs=logs.trace, startup_logs=logs.startup)
        return list(verdicts_in(b"".join(receipt.chunks())).requests)

    def entries_from_reply_alone(self, exchange: Exchange) -> list[Entry]:
        response = InMemory(exchange.sending.name, exchange.reply.body)
        receipt = analyze(responses=response, requests=self.journal.folder / exchange.sending.file)
        return list(verdicts_in(b"".join(receipt.chunks())).requests)


#: What a plan does between the two inspections. It reports through the journal, where a failed `Check` fails the
#: run, and raises `Halt` to end early. Limits, restoration, analysis and sealing are the runner's.
Work = Callable[[RunContext], Awaitable[None]]
