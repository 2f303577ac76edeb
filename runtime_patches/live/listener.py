"""What the front end tells those who pass verdicts on, such as the HTTP field and the metrics."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from markertrace.runtime_patches.live.verdict import LiveVerdict


@dataclass(slots=True, eq=False)
class LiveOutput:
    """One output of one request, from its admission on."""

    request_id: str  # the caller's, which need not be unique
    index: int  # among the request's `n` outputs
    params: Any  # vLLM's SamplingParams
    #: Set before vLLM hands on the output's last part. It stays None if the engine dies or rejects the request.
    verdict: LiveVerdict | None = None


class LiveListener:
    """Override what you need. Calls come on the event loop, so be quick. What one raises is logged, and no more."""

    def output_began(self, output: LiveOutput) -> None:
        """Called in the context of the task that made the request."""

    def output_judged(self, output: LiveOutput, verdict: LiveVerdict) -> None:
        """Called once for each output that ended, by an abort too."""

    def records_dropped(self, count: int) -> None:
        """The tracer of the rank that returns tokens gave up this many more requests and lines of its trace."""
