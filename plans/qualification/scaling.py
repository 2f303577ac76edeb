"""Shrinks the suites for a rehearsal, which shows that vLLM takes their requests and nothing of the answers."""

from __future__ import annotations

from msgspec.structs import replace

from markertrace.plans.qualification.settings import Capacity, Checks, Level, Preflight, Quality

PROMPT_TOKENS, OUTPUT_TOKENS, REPEATS = 512, 4, 2
#: vLLM refuses a request with tools unless it has a parser for them.
SERVER_FLAGS = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
NOTE = f"prompts were cut to {PROMPT_TOKENS} tokens, replies to {2 * OUTPUT_TOKENS} and repeats to {REPEATS}"


def scaled(checks: Checks) -> Checks:
    budget = _budget(checks.thinking.budget)
    return Checks(
        replace(checks.thinking, budget=budget, answer_tokens=OUTPUT_TOKENS, headroom_tokens=OUTPUT_TOKENS),
        checks.preflight and _preflight(checks.preflight),
        checks.capacity and _capacity(checks.capacity),
        checks.quality and _quality(checks.quality),
    )


def _budget(budget: int | None) -> int | None:
    return budget and min(budget, OUTPUT_TOKENS)


def _preflight(suite: Preflight) -> Preflight:
    controls = [replace(control, budget=_budget(control.budget)) for control in suite.controls]
    return replace(
        suite,
        needle_tokens=PROMPT_TOKENS,
        shared_prefix_tokens=PROMPT_TOKENS,
        concurrent_calls=min(suite.concurrent_calls, REPEATS),
        repeats=min(suite.repeats, REPEATS),
        controls=list({control.label: control for control in controls}.values()),
    )


def _capacity(suite: Capacity) -> Capacity:
    concurrencies = sorted({min(level.concurrency, REPEATS) for level in suite.levels})
    return Capacity(PROMPT_TOKENS, OUTPUT_TOKENS, [Level(each, each) for each in concurrencies])


def _quality(suite: Quality) -> Quality:
    return replace(suite, attempts=1, context_tokens=[PROMPT_TOKENS])
