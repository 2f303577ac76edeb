"""A request's output as a strip of tokens. Origins are the receipt's; nothing is judged here."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from markertrace.report.answers import count
from markertrace.report.schema import Output, Request
from markertrace.report.spelling import Speller
from markertrace.report.windows import windows

MOST_TOKENS = 360


class Piece(NamedTuple):
    """A token, a line between two tokens, or a gap."""

    kind: str
    text: str
    at: int = 0
    token: int | None = None
    tag: str = ""


def strip(request: Request, output: Output, speller: Speller) -> list[Piece]:
    kinds, lines = _kinds(request, output), _lines(request, output)
    tags = {
        close.index + len(close.origins) - 1: f"{close.origins[-1]} \u00b7 {close.index + len(close.origins) - 1}"
        for close in request.closes
        if close.origins
    }
    pieces: list[Piece] = []
    for window, shown in windows(len(kinds), _landmarks(request, output), MOST_TOKENS):
        if not shown:
            pieces.append(_gap(window, kinds))
            continue
        tokens = output.token_ids[window.start : window.stop]
        for at, token, text in zip(window, tokens, speller.each(tokens), strict=True):
            pieces += lines.get(at, ())
            pieces.append(Piece(kinds[at], text, at, token, tags.get(at, "")))
    return pieces + lines.get(len(kinds), [])


def _kinds(request: Request, output: Output) -> list[str]:
    received, tokens = request.tokens, output.token_ids
    kinds = ["answer"] * received + ["tail"] * (len(tokens) - received)
    done = 0
    for first, until in sorted(output.spans):
        first, until = max(first - 1, done), min(until, received)  # the open marker goes with its span
        if first < until:
            kinds[first:until], done = ["reasoning"] * (until - first), until
    forced = set(request.forced_indices or ())
    for store in (store for rank in output.ranks for store in rank.stores if store.kept):
        if not 0 <= store.index < len(tokens):
            continue
        if store.index >= received:
            kinds[store.index] = "tail-store"
        elif store.token != tokens[store.index]:
            kinds[store.index] = "lost"
        else:
            # In an unknown request a store is still evidence, but it is no verdict.
            kinds[store.index] = "forced" if store.index in forced else "unjudged"
    for close in request.closes:
        kinds[close.index : close.index + len(close.origins)] = close.origins
    return kinds


def _lines(request: Request, output: Output) -> dict[int, list[Piece]]:
    """What stands before the token at each index."""
    lines = defaultdict(list)
    for at in set(output.budget_lines):
        lines[at].append(Piece("budget", f"budget {request.budget}"))
    for at, code in dict.fromkeys((f.index, f.code) for f in request.faults if f.index is not None):
        lines[at].append(Piece("finding", code))
    lines[request.tokens].append(Piece("stop", request.ended.by.replace("_", " ") if request.ended else "end"))
    return lines


def _landmarks(request: Request, output: Output) -> Iterator[int]:
    yield min(request.tokens, len(output.token_ids) - 1)
    yield from (close.index for close in request.closes[:3])
    yield from (finding.index for finding in request.faults if finding.index is not None)
    yield from output.budget_lines
    yield from (close.index for close in request.closes[3:])
    yield from request.forced_indices or ()


def _gap(window: range, kinds: list[str]) -> Piece:
    forced = kinds[window.start : window.stop].count("forced")
    text = f"{count(len(window), 'token')} left out: index {window.start} to {window[-1]}"
    return Piece("gap", text + (f", {forced:,} of them forced" if forced else ""))
