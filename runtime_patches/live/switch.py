"""The MARKERTRACE_LIVE setting."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum

from markertrace.errors import MarkertraceError

SWITCH = "MARKERTRACE_LIVE"


class LiveMode(Enum):
    """Who gets to see live verdicts. Each value is its spelling in the environment."""

    OFF = "0"
    METRICS = "metrics"  # /metrics alone, so that no client can ask
    OUTPUTS = "1"  # the outputs too


def live_mode(environment: Mapping[str, str]) -> LiveMode:
    """It needs no MARKERTRACE=1, which adds the trace. An explicit MARKERTRACE=0 turns it off with all else."""
    if environment.get("MARKERTRACE") == "0":
        return LiveMode.OFF
    value = environment.get(SWITCH) or LiveMode.OFF.value
    try:
        return LiveMode(value)
    except ValueError:
        raise MarkertraceError(
            f"{SWITCH} is {value!r}. Set it to 1 for verdicts on outputs and in /metrics, "
            "to metrics for /metrics alone, or unset it."
        ) from None
