"""Shrinks the gates for a rehearsal, which shows that vLLM takes their requests and nothing of the answers."""

from __future__ import annotations

from msgspec.structs import replace

from markertrace.plans.qualification.settings import (
    CapacitySettings,
    CheckSettings,
    LoadLevel,
    PreflightSettings,
    QualitySettings,
)

PROMPT_TOKENS, OUTPUT_TOKENS, REPEATS = 512, 4, 2
#: vLLM refuses a request with tools unless it has a parser for them.
SERVER_FLAGS = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
NOTE = f"prompts were cut to {PROMPT_TOKENS} tokens, replies to {2 * OUTPUT_TOKENS} and repeats to {REPEATS}"


def scaled(checks: CheckSettings) -> CheckSettings:
    budget = at_most(checks.thinking.budget, OUTPUT_TOKENS)
    return CheckSettings(
        thinking=replace(checks.thinking, budget=budget, answer_tokens=OUTPUT_TOKENS, headroom_tokens=OUTPUT_TOKENS),
        preflight=_preflight(checks.preflight) if checks.preflight else None,
        capacity=_capacity(checks.capacity) if checks.capacity else None,
        quality=_quality(checks.quality) if checks.quality else None,
    )


def at_most(value: int | None, limit: int) -> int | None:
    return None if value is None else min(value, limit)


def _preflight(settings: PreflightSettings) -> PreflightSettings:
    controls = [replace(control, budget=at_most(control.budget, OUTPUT_TOKENS)) for control in settings.controls]
    distinct_controls = {control.label: control for control in controls}  # two budgets may have become one
    return replace(
        settings,
        needle_tokens=PROMPT_TOKENS,
        shared_prefix_tokens=PROMPT_TOKENS,
        concurrent_calls=min(settings.concurrent_calls, REPEATS),
        repeats=min(settings.repeats, REPEATS),
        controls=list(distinct_controls.values()),
    )


def _capacity(settings: CapacitySettings) -> CapacitySettings:
    concurrencies = sorted({min(level.concurrency, REPEATS) for level in settings.levels})
    levels = [LoadLevel(requests=concurrency, concurrency=concurrency) for concurrency in concurrencies]
    return CapacitySettings(PROMPT_TOKENS, OUTPUT_TOKENS, levels)


def _quality(settings: QualitySettings) -> QualitySettings:
    return replace(settings, attempts=1, context_tokens=[PROMPT_TOKENS])
