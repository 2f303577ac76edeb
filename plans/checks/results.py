"""What the suites found: the stored form, and the words for it."""

from __future__ import annotations

from collections import Counter
from typing import Literal

import msgspec

from markertrace.plans.checks.failures import EXHAUSTED

SCHEMA = "markertrace-qualification/1"
GATES = ("preflight", "capacity", "quality")
Status = Literal["passed", "failed"]


class Finding(msgspec.Struct, frozen=True):
    code: str
    message: str


class Exchange(msgspec.Struct, omit_defaults=True):
    """`name` is that of the request and its raw reply in the bundle."""

    name: str
    elapsed_s: float
    first_token_s: float | None = None
    response_id: str = ""
    answer: str = ""
    tool_calls: list[str] = []
    reasoning_characters: int = 0
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    reasoning_tokens: int | None = None
    cached_tokens: int | None = None


class Attempt(msgspec.Struct):
    failure: Finding | None = None
    exchanges: list[Exchange] = []
    findings: list[Finding] = []  # from the trace


class Spread(msgspec.Struct):
    p50: float
    p95: float


class Figures(msgspec.Struct):
    duration_s: float
    output_tokens: int
    output_tokens_per_s: float
    ttft_s: Spread
    e2e_s: Spread


class Check(msgspec.Struct):
    name: str
    wanted: int
    attempts: list[Attempt] = []
    #: Of the check as a whole, such as a latency limit, or a prompt that could not be sized.
    failure: Finding | None = None
    notes: list[str] = []
    figures: Figures | None = None
    passed: int = 0
    status: Status = "failed"
    intermittent: bool = False

    def settle(self) -> None:
        self.passed = sum(attempt.failure is None for attempt in self.attempts)
        self.status = "passed" if self.passed == self.wanted and not self.failure else "failed"
        self.intermittent = 0 < self.passed < len(self.attempts)

    def failures(self) -> list[Finding]:
        return list(filter(None, [*(attempt.failure for attempt in self.attempts), self.failure]))

    def lines(self) -> list[str]:
        """Each kind of failure and finding once, then the figures and notes."""
        failures = self.failures()
        findings = [finding for attempt in self.attempts for finding in attempt.findings if finding not in failures]
        lines = [*_once_each(failures, ""), *_once_each(findings, "trace: ")]
        if figures := self.figures:
            lines.append(
                f"TTFT p50 {figures.ttft_s.p50:.3f} s, p95 {figures.ttft_s.p95:.3f} s; "
                f"end to end p50 {figures.e2e_s.p50:.3f} s, p95 {figures.e2e_s.p95:.3f} s; "
                f"{figures.output_tokens_per_s:.1f} output tokens/s in all"
            )
        return lines + self.notes

    @property
    def score(self) -> str:
        return f"{self.passed} of {self.wanted}" + ", intermittent" * self.intermittent


class Gate(msgspec.Struct):
    name: str
    checks: list[Check] = []
    skipped: list[str] = []
    notes: list[str] = []
    status: Status = "failed"

    def settle(self) -> None:
        for check in self.checks:
            check.settle()
        self.status = "passed" if self.checks and all(check.status == "passed" for check in self.checks) else "failed"


class Exhaustion(msgspec.Struct):
    """Counted over the whole run, because a check with one attempt cannot show that a fault comes and goes."""

    exhausted: int
    answered: int
    intermittent: bool

    def __str__(self) -> str:
        others = f": intermittent, as {self.answered} others had an answer" if self.intermittent else ""
        return f"{EXHAUSTED} in {self.exhausted} {'reply' if self.exhausted == 1 else 'replies'}{others}."


class Qualification(msgspec.Struct, tag_field="schema", tag=SCHEMA):
    status: Status = "failed"
    gates: list[Gate] = []
    exhaustion: Exhaustion | None = None
    notes: list[str] = []

    def attempts(self) -> list[Attempt]:
        return [attempt for gate in self.gates for check in gate.checks for attempt in check.attempts]

    def settle(self) -> None:
        for gate in self.gates:
            gate.settle()
        self.status = "passed" if self.gates and all(gate.status == "passed" for gate in self.gates) else "failed"
        judged = [a for gate in self.gates if gate.name != "capacity" for check in gate.checks for a in check.attempts]
        exhausted = [attempt for attempt in judged if attempt.failure and attempt.failure.code == EXHAUSTED]
        answered = sum(
            bool(exchange.answer.strip() or exchange.tool_calls) and exchange.finish_reason != "length"
            for attempt in judged
            for exchange in attempt.exchanges
        )
        self.exhaustion = Exhaustion(len(exhausted), answered, answered > 0) if exhausted else None


def _once_each(findings: list[Finding], prefix: str) -> list[str]:
    counts = Counter(finding.code for finding in findings)
    first = {finding.code: finding.message for finding in reversed(findings)}
    return [f"{prefix}{code}{f' ({n} times)' * (n > 1)}: {first[code]}" for code, n in counts.items()]
