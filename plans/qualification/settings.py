"""The `[checks]` table of a plan. A suite runs when its table is there."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct, field

from markertrace.plans.qualification import prompts
from markertrace.plans.qualification.cases import Case
from markertrace.plans.qualification.thinking import Control, Thinking

Count = Annotated[int, Meta(ge=1, le=1000)]
Tokens = Annotated[int, Meta(ge=64, le=2_000_000)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]

PreflightCheck = Literal[
    "health", "identity", "coding", "json", "needle", "tools", "regression", "round-trip", "streaming", "responses",
    "thinking",
]  # fmt: skip
QualityCheck = Literal["retrieval", "recall", "tool", "diff", "triage"]
#: Sent before each check whose prompts have a requested length.
SIZING = 2
CONTROLS = (
    Control(reasoning="required"),
    Control(enable_thinking=False, reasoning="forbidden"),
    Control(reasoning_effort="low", reasoning="required"),
    Control(budget=16, reasoning="required"),
)


class Preflight(Struct, frozen=True):
    skip: list[PreflightCheck] = []
    needle_tokens: Tokens = 16384
    concurrent_calls: Count = 20
    shared_prefix_tokens: Tokens = 4096
    repeats: Count = 10
    regression: Case = prompts.REGRESSION
    controls: Annotated[list[Control], Meta(min_length=1, max_length=100)] = field(default_factory=lambda: [*CONTROLS])

    def __post_init__(self) -> None:
        _once_each(control.label for control in self.controls)
        if any(control.reasoning == "any" for control in self.controls):
            raise ValueError('each of the controls needs reasoning = "required" or "forbidden", or it verifies nothing')

    @property
    def requests(self) -> int:
        counts = dict.fromkeys(get_args(PreflightCheck), 1) | {"health": 0, "round-trip": 2, "needle": SIZING + 1}
        counts |= {"tools": SIZING + self.concurrent_calls, "regression": self.repeats, "thinking": len(self.controls)}
        return sum(count for name, count in counts.items() if name not in self.skip)


class Level(Struct, frozen=True):
    requests: Count
    concurrency: Count
    max_ttft_p95_s: Positive | None = None
    max_e2e_p95_s: Positive | None = None
    min_output_tokens_per_s: Positive | None = None

    def __post_init__(self) -> None:
        if self.concurrency > self.requests:
            raise ValueError(f"{self.requests} requests cannot reach concurrency {self.concurrency}; send more")

    @property
    def name(self) -> str:
        return f"concurrency-{self.concurrency}"


class Capacity(Struct, frozen=True):
    prompt_tokens: Tokens = 8192
    output_tokens: Annotated[int, Meta(ge=1, le=100_000)] = 64
    levels: Annotated[list[Level], Meta(min_length=1, max_length=100)] = field(
        default_factory=lambda: [Level(10, 1), Level(40, 8)]
    )

    def __post_init__(self) -> None:
        _once_each(level.name for level in self.levels)

    @property
    def requests(self) -> int:
        return sum(SIZING + level.requests for level in self.levels)


class Quality(Struct, frozen=True):
    skip: list[QualityCheck] = []
    attempts: Count = 3
    context_tokens: Annotated[list[Tokens], Meta(min_length=1, max_length=100)] = field(
        default_factory=lambda: [1024, 8192, 24576]
    )
    cases: Annotated[list[Case], Meta(max_length=1000)] = []

    def __post_init__(self) -> None:
        retrievals = (f"retrieval-{tokens}" for tokens in self.context_tokens)
        _once_each([*retrievals, *(case.name.lower() for case in self.all_cases)])

    @property
    def all_cases(self) -> list[Case]:
        ours = (prompts.RECALL, prompts.TOOL, prompts.DIFF, prompts.TRIAGE)
        return [*(case for case in ours if case.name not in self.skip), *self.cases]

    @property
    def requests(self) -> int:
        lengths = 0 if "retrieval" in self.skip else len(self.context_tokens)
        return lengths * (SIZING + self.attempts) + len(self.all_cases) * self.attempts


class Checks(Struct, frozen=True):
    thinking: Thinking = Thinking()
    preflight: Preflight | None = None
    capacity: Capacity | None = None
    quality: Quality | None = None

    def __post_init__(self) -> None:
        if not (self.preflight or self.capacity or self.quality):
            raise ValueError("there is no suite to run; add [checks.preflight], [checks.capacity] or [checks.quality]")
        if self.preflight and "thinking" not in self.preflight.skip:
            for control in self.preflight.controls:
                self.thinking.must_hold(control)

    @property
    def requests(self) -> int:
        return sum(suite.requests for suite in (self.preflight, self.capacity, self.quality) if suite)

    @property
    def concurrency(self) -> int:
        calls = self.preflight.concurrent_calls if self.preflight and "tools" not in self.preflight.skip else 1
        return max([calls, *(level.concurrency for level in (self.capacity.levels if self.capacity else ()))])


def _once_each(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"two checks would both be named {name}; drop or rename one")
