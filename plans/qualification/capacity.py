"""The capacity gate: whether long prompts complete under load, and how quickly."""

from __future__ import annotations

import secrets
import statistics
import time
from collections.abc import Iterator, Sequence

from markertrace.plans.api.client import JsonObject
from markertrace.plans.qualification import lengths, prompts
from markertrace.plans.qualification.cases import user_message
from markertrace.plans.qualification.check_runner import STREAMED, Attempt, CheckRunner
from markertrace.plans.qualification.failures import AttemptFailed, quoted
from markertrace.plans.qualification.results import (
    CheckResult,
    ExchangeResult,
    Figures,
    GateOutcome,
    Percentiles,
    Problem,
)
from markertrace.plans.qualification.settings import CapacitySettings, LoadLevel

#: Below this median, prefill and scheduling take too much of the time for the rate to say anything of decoding.
SHORT_OUTPUT_TOKENS = 256
NO_CLAIM = "The server traces at step detail, which slows it, so this run makes no performance claim."


async def run(runner: CheckRunner, gate: GateOutcome, settings: CapacitySettings) -> None:
    for level in settings.levels:
        with lengths.sized_check(gate, level.name, level.requests) as check:
            await _measure(runner, gate, check, level, settings)


def withdraw_figures(gate: GateOutcome, settings: CapacitySettings) -> None:
    """For a server that tracing has slowed. Its counts of completed requests stand, but no limit on speed is met."""
    gate.notes.append(NO_CLAIM)
    for check, level in zip(gate.checks, settings.levels, strict=False):
        if check.figures and level.limits_speed:
            check.failure = Problem("no_performance_claim", "The plan limits speed. Run it without step detail.")
        check.figures = None


def percentiles(samples: Sequence[float]) -> Percentiles:
    """They interpolate between samples, as in `vllm bench serve`."""
    if len(samples) == 1:
        return Percentiles(p50=samples[0], p95=samples[0])
    by_percent = dict(enumerate(statistics.quantiles(samples, n=100, method="inclusive"), start=1))
    return Percentiles(p50=by_percent[50], p95=by_percent[95])


async def _measure(
    runner: CheckRunner, gate: GateOutcome, check: CheckResult, level: LoadLevel, settings: CapacitySettings
) -> None:
    size = await lengths.find_size(runner, gate, check, settings.prompt_tokens, _fresh_request)
    streamed = STREAMED | {"max_tokens": settings.output_tokens}
    requests = [_fresh_request(size.sentences) | streamed for _ in range(level.requests)]  # before the clock starts

    async def complete_one(attempt: Attempt) -> None:
        turn = await attempt.send(attempt.body(requests[attempt.number]))
        if turn.finish_reason not in ("stop", "length"):
            raise AttemptFailed("bad_finish", f"The reply's finish_reason is {quoted(str(turn.finish_reason))}.")
        size.judge(turn)
        if not turn.output_tokens or attempt.result.exchanges[0].first_token_s is None:
            raise AttemptFailed("no_answer", "The stream ended without a token, or without a count of them.")

    began = time.monotonic()
    await runner.run_attempts(gate, check, complete_one, level.concurrency)
    duration_s = time.monotonic() - began
    completed = [attempt.exchanges[0] for attempt in check.attempts if attempt.failure is None]
    if not completed:
        return
    check.figures = _figures(completed, duration_s)
    check.notes += _caveats(completed)
    if missed := list(_missed_limits(check.figures, level)):
        check.failure = Problem("too_slow", " ".join(missed))


def _fresh_request(sentences: int) -> JsonObject:
    """It is not seeded, as an earlier run's prompts would still be in the prefix cache."""
    return {"messages": [user_message(prompts.load(secrets.token_hex(8), sentences))]}


def _figures(completed: Sequence[ExchangeResult], duration_s: float) -> Figures:
    """The rate is over the whole level's wall time, as in `vllm bench serve`."""
    output_tokens = sum(exchange.output_tokens or 0 for exchange in completed)
    return Figures(
        duration_s=duration_s,
        output_tokens=output_tokens,
        output_tokens_per_s=output_tokens / duration_s,
        ttft_s=percentiles([exchange.first_token_s or 0.0 for exchange in completed]),
        e2e_s=percentiles([exchange.elapsed_s for exchange in completed]),
    )


def _missed_limits(figures: Figures, level: LoadLevel) -> Iterator[str]:
    if level.max_ttft_p95_s and figures.ttft_s.p95 > level.max_ttft_p95_s:
        yield f"TTFT p95 is {figures.ttft_s.p95:.3f} s, over {level.max_ttft_p95_s:g}."
    if level.max_e2e_p95_s and figures.e2e_s.p95 > level.max_e2e_p95_s:
        yield f"End-to-end p95 is {figures.e2e_s.p95:.3f} s, over {level.max_e2e_p95_s:g}."
    min_rate = level.min_output_tokens_per_s
    if min_rate and figures.output_tokens_per_s < min_rate:
        yield f"The output rate is {figures.output_tokens_per_s:.1f} tokens/s, under {min_rate:g}."


def _caveats(completed: Sequence[ExchangeResult]) -> Iterator[str]:
    median_tokens = statistics.median(exchange.output_tokens or 0 for exchange in completed)
    if median_tokens < SHORT_OUTPUT_TOKENS:
        yield (
            f"Outputs are short (median {median_tokens:g} tokens), so the rate is no measure of decode throughput. "
            "Use `vllm bench serve` for that."
        )
    if cached := [exchange for exchange in completed if _was_mostly_cached(exchange)]:
        yield f"{len(cached)} prompts came mostly from the prefix cache, which flatters TTFT."


def _was_mostly_cached(exchange: ExchangeResult) -> bool:
    return (exchange.cached_tokens or 0) > (exchange.prompt_tokens or 0) / 2
