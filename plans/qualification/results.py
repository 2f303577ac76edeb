"""What the gates found: the stored form, and the words for it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal

import msgspec

from markertrace.plans.qualification.failures import EXHAUSTED, NO_REPLY, UNFINISHED
from markertrace.privacy import Fingerprint, Prose, ResponseId

GATES = ("preflight", "capacity", "quality")
GateStatus = Literal["passed", "failed", "waived"]


class Problem(msgspec.Struct, frozen=True):
    """Why something failed, or a finding from a trace."""

    code: str
    message: Prose


class ExchangeResult(msgspec.Struct, omit_defaults=True):
    """One request and its reply, in brief. The bundle has both in full, under `name`."""

    name: Prose
    elapsed_s: float
    first_token_s: float | None = None
    response_id: ResponseId = ""
    answer: Prose = ""
    tool_calls: list[Prose] = []
    reasoning_characters: int = 0
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    reasoning_tokens: int | None = None
    cached_tokens: int | None = None

    @property
    def has_whole_answer(self) -> bool:
        return bool(self.answer.strip() or self.tool_calls) and self.finish_reason != "length"


class AttemptResult(msgspec.Struct):
    failure: Problem | None = None
    exchanges: list[ExchangeResult] = []
    findings: list[Problem] = []  # from the trace
    #: With no trace, what the replies of a failed attempt show by themselves.
    reply_findings: list[Problem] = []


class Percentiles(msgspec.Struct):
    p50: float
    p95: float

    def __str__(self) -> str:
        return f"p50 {self.p50:.3f} s, p95 {self.p95:.3f} s"


class Figures(msgspec.Struct):
    duration_s: float
    output_tokens: int
    output_tokens_per_s: float
    ttft_s: Percentiles
    e2e_s: Percentiles

    def __str__(self) -> str:
        return f"TTFT {self.ttft_s}; end to end {self.e2e_s}; {self.output_tokens_per_s:.1f} output tokens/s in all"


class CheckResult(msgspec.Struct):
    name: Prose
    #: How many attempts it is to have.
    wanted: int
    attempts: list[AttemptResult] = []
    #: Of the check as a whole, such as a latency limit, or a prompt that could not be sized.
    failure: Problem | None = None
    notes: list[Prose] = []
    figures: Figures | None = None
    #: `grade` sets these last three.
    passed: int = 0
    status: GateStatus = "failed"
    intermittent: bool = False

    def grade(self, waive_answers: bool) -> None:
        self.passed = sum(attempt.failure is None for attempt in self.attempts)
        self.status = self._status(waive_answers)
        self.intermittent = 0 < self.passed < self.wanted and self.has_fault

    def failures(self) -> list[Problem]:
        failures = [attempt.failure for attempt in self.attempts if attempt.failure]
        if self.failure:
            failures.append(self.failure)
        return failures

    @property
    def has_fault(self) -> bool:
        """Whether anything failed, other than by the run's ending first."""
        return any(failure.code != UNFINISHED for failure in self.failures())

    @property
    def score(self) -> str:
        score = f"{self.passed} of {self.wanted}"
        return f"{score}, intermittent" if self.intermittent else score

    def lines(self) -> Iterator[str]:
        """Each kind of failure and finding once, then the figures and notes."""
        failures = self.failures()
        findings = [finding for attempt in self.attempts for finding in attempt.findings if finding not in failures]
        yield from _line_for_each_code(failures)
        yield from (f"trace: {line}" for line in _line_for_each_code(findings))
        yield from (f"reply: {line}" for line in _line_for_each_code(self._reply_findings()))
        if self.figures:
            yield str(self.figures)
        yield from self.notes

    def _reply_findings(self) -> list[Problem]:
        """Those that no failure has named."""
        named = {failure.code for failure in self.failures()}
        return [each for attempt in self.attempts for each in attempt.reply_findings if each.code not in named]

    def _status(self, waive_answers: bool) -> GateStatus:
        if len(self.attempts) < self.wanted:
            return "failed"
        codes = {failure.code for failure in self.failures()}
        if not codes:
            return "passed"
        return "waived" if waive_answers and codes.isdisjoint(NO_REPLY) else "failed"


class GateOutcome(msgspec.Struct):
    name: str
    checks: list[CheckResult] = []
    skipped: list[str] = []
    notes: list[Prose] = []
    finished: bool = False
    status: GateStatus = "failed"

    def add_check(self, name: str, times: int) -> CheckResult:
        check = CheckResult(name, wanted=times)
        self.checks.append(check)
        return check

    def attempts(self) -> list[AttemptResult]:
        return [attempt for check in self.checks for attempt in check.attempts]

    def grade(self, waive_answers: bool) -> None:
        for check in self.checks:
            check.grade(waive_answers)
        self.status = _worst(self.checks) if self.finished else "failed"

    def lines(self) -> Iterator[str]:
        why = "" if self.finished else ", as the run ended first"
        yield f"{self.name}: {self.status}{why}"
        width = max((len(check.name) for check in self.checks), default=0)
        for check in self.checks:
            status = "FAILED" if check.status == "failed" else check.status
            yield f"  {check.name:{width}}  {status}  {check.score}"
            details = check.notes if check.status == "waived" else check.lines()
            yield from (f"      {line}" for line in details)
        if self.skipped:
            yield f"  The plan skips: {', '.join(self.skipped)}"
        yield from (f"  {note}" for note in self.notes)


class Exhaustion(msgspec.Struct):
    """How many replies spent their whole cap on reasoning, and how many had an answer.

    It is counted over the whole run, because a check with one attempt cannot show that a fault comes and goes.
    """

    exhausted: int
    answered: int
    intermittent: bool

    def __str__(self) -> str:
        others = f": intermittent, as {self.answered} others had an answer" if self.intermittent else ""
        replies = "reply" if self.exhausted == 1 else "replies"
        return f"{EXHAUSTED} in {self.exhausted} {replies}{others}."


class Qualification(msgspec.Struct):
    status: GateStatus = "failed"
    gates: list[GateOutcome] = []
    exhaustion: Exhaustion | None = None
    #: vLLM's digest of its version and configuration, from the first reply.
    system_fingerprint: Fingerprint = ""
    #: The replies had more than one fingerprint, as from a router that spreads requests over unlike servers.
    mixed_servers: bool = False

    def lines(self) -> Iterator[str]:
        for gate in self.gates:
            yield from gate.lines()
        if self.exhaustion:
            yield str(self.exhaustion)
        if self.mixed_servers:
            yield "The replies have more than one system_fingerprint, so they are not all from one server."

    def grade(self, waive_answers: bool) -> None:
        for gate in self.gates:
            gate.grade(waive_answers)
        self.status = _worst(self.gates)
        self.exhaustion = None if waive_answers else _count_exhaustion(self.gates)


def _count_exhaustion(gates: list[GateOutcome]) -> Exhaustion | None:
    # A capacity request is meant to end at its cap.
    attempts = [attempt for gate in gates if gate.name != "capacity" for attempt in gate.attempts()]
    exhausted = [attempt for attempt in attempts if attempt.failure and attempt.failure.code == EXHAUSTED]
    if not exhausted:
        return None
    answered = [exchange for attempt in attempts for exchange in attempt.exchanges if exchange.has_whole_answer]
    return Exhaustion(len(exhausted), len(answered), intermittent=bool(answered))


def _worst(parts: Sequence[CheckResult | GateOutcome]) -> GateStatus:
    """With nothing to go by, it is failed."""
    statuses = {part.status for part in parts}
    if not statuses or "failed" in statuses:
        return "failed"
    return "waived" if "waived" in statuses else "passed"


def _line_for_each_code(problems: list[Problem]) -> Iterator[str]:
    for code, count in Counter(problem.code for problem in problems).items():
        first = next(problem for problem in problems if problem.code == code)
        times = f" ({count} times)" if count > 1 else ""
        yield f"{code}{times}: {first.message}"
