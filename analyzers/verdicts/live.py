"""The reasons that only a live verdict can have. All its others come from the rules, as in the analyzer."""

from __future__ import annotations

from markertrace.analyzers.verdicts.codes import Code, Reason


def no_live_verdict() -> Reason:
    """The front end failed before any rule could run, or vLLM put the output together itself, as beam search does."""
    return Reason(Code.TRACER_GAVE_UP, "the front end made no verdict for it. If that was a fault, its log says where")


def not_ended() -> Reason:
    """As with a background response, which is sent at once."""
    return Reason(Code.INCOMPLETE_RESPONSE, "the output had not ended when the response was sent")


def beam_search() -> Reason:
    return Reason(Code.BEAM_SEARCH, "beam search puts each choice together from many requests")
