"""Capacity: whether long prompts complete under load, and how quickly."""

from __future__ import annotations

import secrets
import time
from collections.abc import Sequence

import numpy as np

from markertrace.plans.qualification import lengths, prompts
from markertrace.plans.qualification.cases import user
from markertrace.plans.qualification.examiner import STREAMED, Body, Examiner, Trial, open_check
from markertrace.plans.qualification.failures import Failed, quoted
from markertrace.plans.qualification.results import Check, Exchange, Figures, Finding, Gate, Spread
from markertrace.plans.qualification.settings import Capacity, Level

#: Below this median, prefill and scheduling take too much of the time for the rate to say anything of decoding.
SHORT_OUTPUT_TOKENS = 256
NO_CLAIM = "The server traces at step detail, which slows it, so this run makes no performance claim."


async def run(examiner: Examiner, gate: Gate, settings: Capacity) -> None:
    for level in settings.levels:
        check = open_check(gate, level.name, level.requests)
        with lengths.sized(check):
            await _measure(examiner, gate, check, level, settings)


async def _measure(examiner: Examiner, gate: Gate, check: Check, level: Level, settings: Capacity) -> None:
    # Not seeded: an earlier run's prompts would still be in the prefix cache.
    def request(sentences: int) -> Body:
        return {"messages": [user(prompts.load(secrets.token_hex(8), sentences))]}

    size = await lengths.fit(examiner, gate, check, settings.prompt_tokens, request)
    bodies = [
        request(size.sentences) | STREAMED | {"max_tokens": settings.output_tokens} for _ in range(level.requests)
    ]

    async def step(trial: Trial) -> None:
        turn = await trial.send(trial.body(bodies[trial.number]))
        if turn.finish_reason not in ("stop", "length"):
            raise Failed("bad_finish", f"The reply's finish_reason is {quoted(str(turn.finish_reason))}.")
        size.judge(turn)
        if not turn.output_tokens or trial.record.exchanges[0].first_token_s is None:
            raise Failed("no_answer", "The stream ended without a token, or without a count of them.")

    began = time.monotonic()
    await examiner.attempt(gate, check, step, level.concurrency)
    duration = time.monotonic() - began
    if completed := [attempt.exchanges[0] for attempt in check.attempts if attempt.failure is None]:
        check.figures = figures_of(completed, duration)
        check.failure = _past_a_limit(check.figures, level)
        check.notes += _caveats(completed)


def figures_of(completed: Sequence[Exchange], duration_s: float) -> Figures:
    """Percentiles interpolate, and the rate is over the whole level's wall time, as in `vllm bench serve`."""
    tokens = sum(exchange.output_tokens or 0 for exchange in completed)
    ttft, e2e = _spread([e.first_token_s or 0 for e in completed]), _spread([e.elapsed_s for e in completed])
    return Figures(duration_s, tokens, tokens / duration_s, ttft, e2e)


def withdraw_figures(gate: Gate, settings: Capacity) -> None:
    """Counts of completed requests stand. A limit on speed cannot be met by a run that claims none."""
    gate.notes.append(NO_CLAIM)
    for check, level in zip(gate.checks, settings.levels, strict=False):
        if check.figures and (level.max_ttft_p95_s or level.max_e2e_p95_s or level.min_output_tokens_per_s):
            check.failure = Finding("no_performance_claim", "The plan limits speed. Run it without step detail.")
        check.figures = None


def _spread(seconds: list[float]) -> Spread:
    return Spread(*map(float, np.percentile(seconds, (50, 95))))


def _past_a_limit(figures: Figures, level: Level) -> Finding | None:
    ceilings = {
        "TTFT": (figures.ttft_s.p95, level.max_ttft_p95_s),
        "End-to-end": (figures.e2e_s.p95, level.max_e2e_p95_s),
    }
    faults = [
        f"{name} p95 is {p95:.3f} s, over {most:g}." for name, (p95, most) in ceilings.items() if most and p95 > most
    ]
    if (least := level.min_output_tokens_per_s) and figures.output_tokens_per_s < least:
        faults.append(f"The output rate is {figures.output_tokens_per_s:.1f} tokens/s, under {least:g}.")
    return Finding("too_slow", " ".join(faults)) if faults else None


def _caveats(completed: Sequence[Exchange]) -> list[str]:
    caveats = []
    if (median := float(np.median([e.output_tokens or 0 for e in completed]))) < SHORT_OUTPUT_TOKENS:
        caveats.append(
            f"Outputs are short (median {median:g} tokens), so the rate is no measure of decode throughput. "
            "Use `vllm bench serve` for that."
        )
    if cached := sum((e.cached_tokens or 0) > (e.prompt_tokens or 0) / 2 for e in completed):
        caveats.append(f"{cached} prompts came mostly from the prefix cache, which flatters TTFT.")
    return caveats
