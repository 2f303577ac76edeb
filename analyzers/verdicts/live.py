"""The one reason that only a live verdict can have. All its others come from the rules, as in the analyzer."""

from __future__ import annotations

from markertrace.analyzers.verdicts.codes import Code, Reason


def no_live_verdict() -> Reason:
    """The front end failed before any rule could run, or vLLM put the output together itself, as beam search does."""
    return Reason(Code.TRACER_GAVE_UP, "the front end made no verdict for it. If that was a fault, its log says where")
