"""The `[checks]` table of a plan. A gate runs when its table is there."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct, field

from markertrace.plans.qualification import prompts
from markertrace.plans.qualification.cases import GateCase
from markertrace.plans.qualification.thinking import ThinkingControl, ThinkingSettings

Times = Annotated[int, Meta(ge=1, le=1000)]
Tokens = Annotated[int, Meta(ge=64, le=2_000_000)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]

PreflightCheck = Literal[
    "health", "identity", "coding", "json", "needle", "tools", "regression", "round-trip", "streaming", "responses",
    "thinking",
]  # fmt: skip
QualityCheck = Literal["retrieval", "recall", "tool", "diff", "triage"]
#: So many requests go before each check whose prompts have a requested length, to find their size.
SIZING_REQUESTS = 2
DEFAULT_CONTROLS = (
    ThinkingControl(reasoning="required"),
    ThinkingControl(enable_thinking=False, reasoning="forbidden"),
    ThinkingControl(reasoning_effort="low", reasoning="required"),
    ThinkingControl(budget=16, reasoning="required"),
)


class PreflightSettings(Struct, frozen=True):
    skip: list[PreflightCheck] = []
    needle_tokens: Tokens = 16384
    concurrent_calls: Times = 20
    shared_prefix_tokens: Tokens = 4096
    repeats: Times = 10
    regression: GateCase = prompts.REGRESSION
    controls: Annotated[list[ThinkingControl], Meta(min_length=1, max_length=100)] = field(
        default_factory=lambda: [*DEFAULT_CONTROLS]
    )

    def __post_init__(self) -> None:
        _require_distinct(control.label for control in self.controls)
        if any(control.reasoning == "any" for control in self.controls):
            raise ValueError('each of the controls needs reasoning = "required" or "forbidden", or it verifies nothing')

    @property
    def requests(self) -> int:
        where_not_one = {
            "health": 0,
            "needle": SIZING_REQUESTS + 1,
            "tools": SIZING_REQUESTS + self.concurrent_calls,
            "regression": self.repeats,
            "round-trip": 2,
            "thinking": len(self.controls),
        }
        return sum(where_not_one.get(name, 1) for name in get_args(PreflightCheck) if name not in self.skip)


class LoadLevel(Struct, frozen=True):
    requests: Times
    concurrency: Times
    max_ttft_p95_s: Positive | None = None
    max_e2e_p95_s: Positive | None = None
    min_output_tokens_per_s: Positive | None = None

    def __post_init__(self) -> None:
        if self.concurrency > self.requests:
            raise ValueError(f"{self.requests} requests cannot reach concurrency {self.concurrency}; send more")

    @property
    def limits_speed(self) -> bool:
        return bool(self.max_ttft_p95_s or self.max_e2e_p95_s or self.min_output_tokens_per_s)

    @property
    def name(self) -> str:
        return f"concurrency-{self.concurrency}"


class CapacitySettings(Struct, frozen=True):
    prompt_tokens: Tokens = 8192
    output_tokens: Annotated[int, Meta(ge=1, le=100_000)] = 64
    levels: Annotated[list[LoadLevel], Meta(min_length=1, max_length=100)] = field(
        default_factory=lambda: [LoadLevel(10, 1), LoadLevel(40, 8)]
    )

    def __post_init__(self) -> None:
        _require_distinct(level.name for level in self.levels)

    @property
    def requests(self) -> int:
        return sum(SIZING_REQUESTS + level.requests for level in self.levels)


class QualitySettings(Struct, frozen=True):
    skip: list[QualityCheck] = []
    attempts: Times = 3
    context_tokens: Annotated[list[Tokens], Meta(min_length=1, max_length=100)] = field(
        default_factory=lambda: [1024, 8192, 24576]
    )
    cases: Annotated[list[GateCase], Meta(max_length=1000)] = []

    def __post_init__(self) -> None:
        retrievals = (f"retrieval-{tokens}" for tokens in self.context_tokens)
        _require_distinct([*retrievals, *(case.name.lower() for case in self.all_cases)])

    @property
    def all_cases(self) -> list[GateCase]:
        built_in = (prompts.RECALL, prompts.TOOL, prompts.DIFF, prompts.TRIAGE)
        return [*(case for case in built_in if case.name not in self.skip), *self.cases]

    @property
    def requests(self) -> int:
        lengths = 0 if "retrieval" in self.skip else len(self.context_tokens)
        return lengths * (SIZING_REQUESTS + self.attempts) + len(self.all_cases) * self.attempts


class CheckSettings(Struct, frozen=True):
    thinking: ThinkingSettings = ThinkingSettings()
    preflight: PreflightSettings | None = None
    capacity: CapacitySettings | None = None
    quality: QualitySettings | None = None

    def __post_init__(self) -> None:
        if not (self.preflight or self.capacity or self.quality):
            raise ValueError("there is no gate to run; add [checks.preflight], [checks.capacity] or [checks.quality]")
        if self.preflight and "thinking" not in self.preflight.skip:
            for control in self.preflight.controls:
                self.thinking.require_room_for(control)

    @property
    def requests(self) -> int:
        return sum(gate.requests for gate in (self.preflight, self.capacity, self.quality) if gate)

    @property
    def concurrency(self) -> int:
        needed = [1]
        if self.preflight and "tools" not in self.preflight.skip:
            needed.append(self.preflight.concurrent_calls)
        if self.capacity:
            needed += [level.concurrency for level in self.capacity.levels]
        return max(needed)


def _require_distinct(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"two checks would both be named {name}; drop or rename one")
