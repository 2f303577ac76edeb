"""What a plan's work is handed once the candidate has passed its checks."""

from __future__ import annotations

import tempfile
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from markertrace.analyzers.analysis import analyze
from markertrace.bundles.replay import Verdicts, verdicts_in
from markertrace.format.anvil import ANVIL
from markertrace.plans.api.client import Client
from markertrace.plans.capture.anvil_excerpt import ranks_in
from markertrace.plans.capture.follower import Trail
from markertrace.plans.recording.events import Seen
from markertrace.plans.recording.journal import Journal
from markertrace.plans.recording.sender import Exchange, Sender
from markertrace.plans.spec.plan import Plan


@dataclass(frozen=True)
class Session:
    plan: Plan
    candidate: Seen
    #: For questions that do not run the model. All that does goes through `sender`.
    client: Client
    sender: Sender
    trail: Trail
    journal: Journal
    #: The tiny model knows no right answers.
    waive_answers: bool

    def judge(self, exchanges: Sequence[Exchange]) -> Verdicts:
        """An analysis of what is in hand, to decide what to send next. Give every traced exchange so far."""
        contents = [self.trail.excerpt.trace_log(), self.trail.excerpt.startup_log()]
        contents += [exchange.reply.body for exchange in exchanges]
        with tempfile.TemporaryDirectory(prefix="markertrace-") as scratch:
            trace, startup, *responses = paths = [Path(scratch, str(number)) for number in range(len(contents))]
            for path, content in zip(paths, contents, strict=True):
                path.write_bytes(content)
            ranks = [*range(ranks_in(contents[0], self.candidate.ranks))] if self.candidate.format == ANVIL else None
            receipt = analyze(
                logs=[trace], startup_logs=[startup], responses=responses, rules=self.plan.rules, ranks=ranks
            )
            return verdicts_in(b"".join(receipt.chunks()))


#: What a plan does between the two inspections. It reports through the journal, where a failed `Check` fails the
#: run, and raises `Halt` to end early. Limits, restoration, analysis and sealing are the runner's.
Work = Callable[[Session], Awaitable[None]]
