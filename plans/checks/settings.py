"""The `[checks]` table of a plan. A suite runs when its table is there."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec

from markertrace.plans.checks import prompts
from markertrace.plans.checks.cases import Case
from markertrace.plans.checks.thinking import Control, Thinking

Count = Annotated[int, msgspec.Meta(ge=1, le=1000)]
Tokens = Annotated[int, msgspec.Meta(ge=64, le=2_000_000)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e9)]

PreflightCheck = Literal[
    "health", "identity", "coding", "json", "needle", "tools", "regression", "round-trip", "streaming", "responses",
    "thinking",
]  # fmt: skip
QualityCheck = Literal["retrieval", "recall", "tool", "diff", "triage"]
CONTROLS = (
    Control(reasoning="required"),
    Control(enable_thinking=False, reasoning="forbidden"),
    Control(reasoning_effort="low", reasoning="required"),
    Control(budget=16, reasoning="required"),
)


class Preflight(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    skip: tuple[PreflightCheck, ...] = ()
    needle_tokens: Tokens = 16384
    concurrent_calls: Count = 20
    shared_prefix_tokens: Tokens = 4096
    repeats: Count = 10
    regression: Case = prompts.REGRESSION
    controls: Annotated[tuple[Control, ...], msgspec.Meta(min_length=1, max_length=100)] = CONTROLS

    def __post_init__(self) -> None:
        _once_each(control.label for control in self.controls)
        if any(control.reasoning == "any" for control in self.controls):
            raise ValueError('each of the controls needs reasoning = "required" or "forbidden", or it verifies nothing')


class Level(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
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


class Capacity(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    prompt_tokens: Tokens = 8192
    output_tokens: Annotated[int, msgspec.Meta(ge=1, le=100_000)] = 64
    levels: Annotated[tuple[Level, ...], msgspec.Meta(min_length=1, max_length=100)] = (Level(10, 1), Level(40, 8))

    def __post_init__(self) -> None:
        _once_each(level.name for level in self.levels)


class Quality(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    skip: tuple[QualityCheck, ...] = ()
    attempts: Count = 3
    context_tokens: Annotated[tuple[Tokens, ...], msgspec.Meta(min_length=1, max_length=100)] = (1024, 8192, 24576)
    cases: Annotated[tuple[Case, ...], msgspec.Meta(max_length=1000)] = ()

    def __post_init__(self) -> None:
        retrievals = (f"retrieval-{tokens}" for tokens in self.context_tokens)
        _once_each([*retrievals, *(case.name.lower() for case in self.all_cases)])

    @property
    def all_cases(self) -> list[Case]:
        ours = (prompts.RECALL, prompts.TOOL, prompts.DIFF, prompts.TRIAGE)
        return [*(case for case in ours if case.name not in self.skip), *self.cases]


class Checks(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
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


def _once_each(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"two checks would both be named {name}; drop or rename one")
