"""Counts live verdicts for vLLM's own /metrics.

There are only counters and histograms, which prometheus_client adds up exactly across several API servers.
No name begins with `vllm:`, since vLLM unregisters those when an engine starts.
"""

from __future__ import annotations

import functools

from prometheus_client import Counter, Histogram

from markertrace.analyzers.findings.finding import CODES
from markertrace.analyzers.verdicts.codes import FORCED, SAMPLED, UNKNOWN
from markertrace.runtime_patches.live.listener import LiveListener, LiveOutput
from markertrace.runtime_patches.live.verdict import OBSERVED, LiveVerdict

_MODEL = "model_name"
_LENGTH_BUCKETS = (0, *(2**power for power in range(4, 18)))
_SHARE_BUCKETS = (0.1, 0.25, 0.5, 0.75, 0.9, 0.99, 1.0)


class _Families:
    """The metrics before any label has a value."""

    def __init__(self) -> None:
        self.closes = Counter("markertrace_closes", "Reasoning closes, by verdict.", [_MODEL, "verdict"])
        self.findings = Counter("markertrace_findings", "Findings, by code.", [_MODEL, "code"])
        self.outputs = Counter("markertrace_outputs", "Outputs that ended, by status.", [_MODEL, "status"])
        self.dropped = Counter("markertrace_dropped", "Requests and lines that the trace had to give up.", [_MODEL])
        self.reasoning_tokens = Histogram(
            "markertrace_reasoning_tokens",
            "Reasoning tokens in each observed output.",
            [_MODEL],
            buckets=_LENGTH_BUCKETS,
        )
        self.budget_used = Histogram(
            "markertrace_budget_used_ratio",
            "Reasoning tokens over the budget, for each observed output with a budget above 0.",
            [_MODEL],
            buckets=_SHARE_BUCKETS,
        )


#: A process can register a name only once, and may make several engines.
_families = functools.cache(_Families)


class MetricsListener(LiveListener):
    """One model's metrics. Every series starts at zero, so that `increase()` sees its first event."""

    def __init__(self, model_name: str) -> None:
        families = _families()
        self._closes = {name: families.closes.labels(model_name, name) for name in (FORCED, SAMPLED, UNKNOWN)}
        self._findings = {code: families.findings.labels(model_name, code) for code in CODES}
        self._outputs = {status: families.outputs.labels(model_name, status) for status in (OBSERVED, UNKNOWN)}
        self._dropped = families.dropped.labels(model_name)
        self._reasoning_tokens = families.reasoning_tokens.labels(model_name)
        self._budget_used = families.budget_used.labels(model_name)

    def output_judged(self, output: LiveOutput, verdict: LiveVerdict) -> None:
        self._outputs[verdict.status].inc()
        for close in verdict.closes:
            self._closes[close.verdict].inc()
        for code in verdict.findings:
            self._findings[code].inc()
        if verdict.reasoning_tokens is not None:
            self._reasoning_tokens.observe(verdict.reasoning_tokens)
            if verdict.budget:
                self._budget_used.observe(verdict.reasoning_tokens / verdict.budget)

    def records_dropped(self, count: int) -> None:
        self._dropped.inc(count)
