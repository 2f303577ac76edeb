"""What the suites found: the stored form, and the words for it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal

import msgspec

from markertrace.plans.qualification.failures import EXHAUSTED, NO_REPLY, UNFINISHED

GATES = ("preflight", "capacity", "quality")
Status = Literal["passed", "failed", "waived"]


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

    def settle(self, waive: bool) -> None:
        self.passed = sum(attempt.failure is None for attempt in self.attempts)
        codes = {failure.code for failure in self.failures()}
        if len(self.attempts) < self.wanted or (codes and not waive) or not codes.isdisjoint(NO_REPLY):
            self.status = "failed"
        else:
            self.status = "waived" if codes else "passed"
        self.intermittent = 0 < self.passed < self.wanted and self.has_a_fault

    @property
    def has_a_fault(self) -> bool:
        return any(failure.code != UNFINISHED for failure in self.failures())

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
    finished: bool = False
    status: Status = "failed"

    def settle(self, waive: bool) -> None:
        for check in self.checks:
            check.settle(waive)
        self.status = _worst(self.checks) if self.finished else "failed"

    def lines(self) -> Iterator[str]:
        yield f"{self.name}: {self.status}{'' if self.finished else ', as the run ended first'}"
        width = max((len(check.name) for check in self.checks), default=0)
        for check in self.checks:
            status = "FAILED" if check.status == "failed" else check.status
            yield f"  {check.name:{width}}  {status}  {check.score}"
            for line in check.notes if check.status == "waived" else check.lines():
                yield f"      {line}"
        if self.skipped:
            yield f"  The plan skips: {', '.join(self.skipped)}"
        yield from (f"  {note}" for note in self.notes)


class Exhaustion(msgspec.Struct):
    """Counted over the whole run, because a check with one attempt cannot show that a fault comes and goes."""

    exhausted: int
    answered: int
    intermittent: bool

    def __str__(self) -> str:
        others = f": intermittent, as {self.answered} others had an answer" if self.intermittent else ""
        return f"{EXHAUSTED} in {self.exhausted} {'reply' if self.exhausted == 1 else 'replies'}{others}."


class Qualification(msgspec.Struct):
    status: Status = "failed"
    gates: list[Gate] = []
    exhaustion: Exhaustion | None = None
    #: vLLM's digest of its version and configuration, from the first reply.
    system_fingerprint: str = ""
    #: The replies had more than one fingerprint, as from a router that spreads requests over unlike servers.
    mixed_servers: bool = False

    def attempts(self) -> list[Attempt]:
        return [attempt for gate in self.gates for check in gate.checks for attempt in check.attempts]

    def lines(self) -> Iterator[str]:
        for gate in self.gates:
            yield from gate.lines()
        if self.exhaustion:
            yield str(self.exhaustion)
        if self.mixed_servers:
            yield "The replies have more than one system_fingerprint, so they are not all from one server."

    def settle(self, waive: bool = False) -> None:
        for gate in self.gates:
            gate.settle(waive)
        self.status = _worst(self.gates)
        judged = [a for gate in self.gates if gate.name != "capacity" for check in gate.checks for a in check.attempts]
        exhausted = [attempt for attempt in judged if attempt.failure and attempt.failure.code == EXHAUSTED]
        answered = sum(
            bool(exchange.answer.strip() or exchange.tool_calls) and exchange.finish_reason != "length"
            for attempt in judged
            for exchange in attempt.exchanges
        )
        self.exhaustion = Exhaustion(len(exhausted), answered, answered > 0) if exhausted and not waive else None


def _worst(parts: Sequence[Check | Gate]) -> Status:
    statuses = {part.status for part in parts}
    return "failed" if "failed" in statuses or not parts else "waived" if "waived" in statuses else "passed"


def _once_each(findings: list[Finding], prefix: str) -> list[str]:
    counts = Counter(finding.code for finding in findings)
    first = {finding.code: finding.message for finding in reversed(findings)}
    return [f"{prefix}{code}{f' ({n} times)' * (n > 1)}: {first[code]}" for code, n in counts.items()]
