"""A request's output as a strip of tokens. Origins are the receipt's; nothing is judged here."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from markertrace.analyzers.receipts.entry import Entry, Output
from markertrace.analyzers.verdicts.codes import FORCED, NOT_RECONCILED
from markertrace.analyzers.verdicts.judgement import origin_on_stored_row
from markertrace.report.answers import count
from markertrace.report.outcomes import is_unfinished
from markertrace.report.token_text import TokenText
from markertrace.report.windows import windows

MAX_TOKENS = 360


class StripPiece(NamedTuple):
    """A token, a line between two tokens, or a gap."""

    kind: str
    text: str
    at: int = 0
    token: int | None = None
    tag: str = ""


def strip(request: Entry, output: Output, token_text: TokenText) -> list[StripPiece]:
    # Where an unfinished request's ranks stop at different tokens, the extra ones are not past any stop.
    tokens = output.token_ids[: request.tokens] if is_unfinished(request) else output.token_ids
    kinds = _kinds(request, output, tokens)
    lines = _lines(request, output)
    tags = _tags(request)
    pieces: list[StripPiece] = []
    for window, is_shown in windows(len(tokens), _landmarks(request, output, kinds), MAX_TOKENS):
        if not is_shown:
            pieces.append(_gap(window, kinds))
            continue
        texts = token_text.each(tokens[window.start : window.stop])
        for at, text in zip(window, texts, strict=True):
            pieces += lines.get(at, ())
            pieces.append(StripPiece(kinds[at], text, at, tokens[at], tags.get(at, "")))
    return pieces + lines.get(len(tokens), [])


def _kinds(request: Entry, output: Output, tokens: list[int]) -> list[str]:
    """How each token is drawn. Spans and the stop token are painted first, then stores over them, then closes."""
    received = request.tokens
    kinds = ["answer"] * received + ["tail"] * (len(tokens) - received)
    painted = 0
    for span_first, span_until in sorted(output.spans):
        first = max(span_first - 1, painted)  # the open marker goes with its span
        until = min(span_until, received)
        if first < until:
            kinds[first:until] = ["reasoning"] * (until - first)
            painted = until
    if received and request.ended and request.ended.by == "stop_token":
        kinds[received - 1] = "ending"
    for at, kind in _store_kinds(request, output, tokens):
        kinds[at] = kind
    for close in request.closes:
        kinds[close.index : close.index + len(close.origins)] = close.origins
    return kinds


def _store_kinds(request: Entry, output: Output, tokens: list[int]) -> Iterator[tuple[int, str]]:
    """The index and kind of each token whose row had a store."""
    # A request that is not reconciled has verdicts, but no forced_indices. Its stores say which tokens were forced.
    stores_are_verdicts = request.status == NOT_RECONCILED
    forced_indices = set(request.forced_indices or ())
    kept = [store for rank in output.ranks for store in rank.stores if store.kept and 0 <= store.index < len(tokens)]
    for store in kept:
        if store.index >= request.tokens:
            yield store.index, "tail-store"
        elif origin_on_stored_row(tokens[store.index], store.token) != FORCED:
            yield store.index, "lost"
        elif stores_are_verdicts or store.index in forced_indices:
            yield store.index, "forced"
        else:
            yield store.index, "unjudged"  # in an unknown request a store is still evidence, but it is no verdict


def _tags(request: Entry) -> dict[int, str]:
    """The caption under the last token of each close."""
    tags = {}
    for close in request.closes:
        if close.origins:
            last = close.index + len(close.origins) - 1
            tags[last] = f"{close.origins[-1]} \u00b7 {last}"
    return tags


def _lines(request: Entry, output: Output) -> dict[int, list[StripPiece]]:
    """What stands before the token at each index."""
    lines = defaultdict(list)
    for at in set(output.budget_lines):
        lines[at].append(StripPiece("budget", f"budget {request.budget}"))
    faults = ((fault.index, fault.code) for fault in request.faults if fault.index is not None)
    for at, code in dict.fromkeys(faults):
        lines[at].append(StripPiece("finding", code))
    lines[request.tokens].append(_last_line(request))
    return lines


def _last_line(request: Entry) -> StripPiece:
    if is_unfinished(request):
        return StripPiece("gap", "no record of what follows")
    if request.ended is None:
        return StripPiece("gap", "no end was seen")
    return StripPiece("stop", request.ended.by.replace("_", " "))


def _landmarks(request: Entry, output: Output, kinds: list[str]) -> Iterator[int]:
    """The indices that are most worth showing, in that order."""
    yield min(request.tokens, len(kinds) - 1)
    yield from (close.index for close in request.closes[:3])
    yield from (finding.index for finding in request.faults if finding.index is not None)
    yield from output.budget_lines
    yield from (close.index for close in request.closes[3:])
    yield from (at for at, kind in enumerate(kinds) if kind == "forced")


def _gap(window: range, kinds: list[str]) -> StripPiece:
    forced = kinds[window.start : window.stop].count("forced")
    text = f"{count(len(window), 'token')} left out: index {window.start} to {window[-1]}"
    return StripPiece("gap", text + (f", {forced:,} of them forced" if forced else ""))
