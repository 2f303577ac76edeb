"""Logs of markers only: how a client's token ids are checked against them, and which rules cannot judge them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from markertrace.analyzers.facts.native import RankRecords
from markertrace.analyzers.verdicts.codes import Code, Reason
from markertrace.analyzers.verdicts.model import RankTrace, Trace
from markertrace.analyzers.verdicts.served import marks_of
from markertrace.format.bodies import Settings
from markertrace.format.masking import HIDDEN


def log_holds_every_token(records: RankRecords) -> Reason | None:
    """For the sets that compare every token. The release that made them finds such a log malformed."""
    settings = records[0]
    if isinstance(settings, Settings) and settings.masked:
        return Reason(Code.UNSUPPORTED_FORMAT, "logged markers only, which needs the rules stop-aware/2 or later")
    return None


def with_text_from(trace: Trace, received: Sequence[int]) -> Trace:
    """Puts a client's tokens in the place of hidden ones, so that the two can be compared.

    Where the client has a token that the workers would have shown, the place stays hidden, and so will differ.
    """
    if not trace.is_sound or not trace.is_masked:
        return trace
    would_be_shown = {index for index, _ in marks_of(trace, received)}
    for index, store in trace.kept_stores().items():
        if index < len(received) and received[index] == store.token:
            would_be_shown.add(index)

    def filled(view: RankTrace) -> RankTrace:
        tokens = list(view.tokens)
        for index, token in enumerate(received[: len(tokens)]):
            if tokens[index] == HIDDEN and index not in would_be_shown:
                tokens[index] = token
        return replace(view, tokens=tokens)

    return replace(trace, ranks={rank: filled(view) for rank, view in trace.ranks.items()})
