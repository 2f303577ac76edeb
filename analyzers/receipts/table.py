"""A receipt, for people at a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from markertrace.analyzers.findings.finding import POST_STOP_TAIL
from markertrace.analyzers.receipts.entry import Close, Entry, Output
from markertrace.analyzers.receipts.no_trace import describe_hint
from markertrace.analyzers.receipts.plain_words import answer, shaping, why_forced
from markertrace.analyzers.receipts.receipt import Receipt, Tally
from markertrace.analyzers.verdicts.codes import FORCED, NOT_RECONCILED, RECONCILED, SAMPLED, SERVER, UNKNOWN, Reason
from markertrace.text import printable, shorten

MAX_REQUESTS = 20
MAX_CLOSES = MAX_FINDINGS = 5
_LEGEND = (
    "Tokens: r reasoning, a answer, X close, ! forced, ? force lost, | budget, $ stop, ( ) harmless tail, not sent"
)
_BASES = {
    RECONCILED: "The workers' trace agrees with what was returned.",
    NOT_RECONCILED: "Not all of this was checked against what was returned.",
}


def render(document: Mapping[str, Any]) -> str:
    """For a receipt that we wrote and have loaded again."""
    entries = [Entry.from_json(request) for request in document["requests"]]
    return _render(document, [entries[number] for number in _numbers_to_show(list(map(Tally.of, entries)))])


def render_receipt(receipt: Receipt) -> str:
    """The same, without holding every request in memory."""
    return _render(receipt.head, [receipt.entry(number) for number in _numbers_to_show(receipt.tallies)])


def _numbers_to_show(tallies: Sequence[Tally]) -> list[int]:
    """In their own order, but with the troubled ones sure of a place."""
    troubled_first = sorted(range(len(tallies)), key=lambda number: tallies[number].is_healthy)
    return sorted(troubled_first[:MAX_REQUESTS])


def _render(head: Mapping[str, Any], shown: list[Entry]) -> str:
    summary = head["summary"]
    reasons = [Reason(**reason) for reason in head["reasons"]]
    total = sum(summary["requests"].values())
    lines = [answer(summary["closes"], summary["requests"])]
    lines += [f"  {reason.code}: {reason.message}" for reason in reasons]
    if shown:
        common = _common_reasons(shown)
        lines += [f"  {reason.code}: {reason.message}" for reason in common]
        lines += ["", *_requests(shown, reasons + common)]
    if total > len(shown):
        lines.append(f"... and {total - len(shown)} more. --output keeps them all.")
    lines.append("")
    if any(map(_has_a_strip, shown)):
        lines.append(_LEGEND)
    if total > 1:
        faults = {code: count for code, count in summary["findings"].items() if code != POST_STOP_TAIL}
        groups = {"reasons": summary["reasons"], "findings": faults}
        lines += [f"{group}: {_counts(counts)}" for group, counts in groups.items() if counts]
    lines += [_BASES[head["status"]]] if head["status"] in _BASES else []
    lines += [_totals(head, total), *head["notes"]]
    return "\n".join(printable(line.rstrip()) for line in lines)


def _totals(head: Mapping[str, Any], requests: int) -> str:
    """Scripts may look for this line, so its words stay."""
    closes = ", ".join(f"{count} {verdict}" for verdict, count in head["summary"]["closes"].items())
    status = head["status"].replace("_", " ")
    return f"{status} under {head['rules']}: {requests} request{'' if requests == 1 else 's'}; closes: {closes}"


def _has_a_strip(entry: Entry) -> bool:
    """The picture of an output helps only where something is wrong with it."""
    return entry.output is not None and bool(entry.faults or entry.troubles)


def _common_reasons(entries: list[Entry]) -> list[Reason]:
    """What a whole log lacks is said once, and not under each of its requests."""
    lacks = [reason for entry in entries for reason in entry.reasons if reason not in entry.troubles]
    return lacks[:1] if len(set(lacks)) == 1 and len(lacks) == len(entries) else []


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{code} {count}" for code, count in counts.items())


def _requests(entries: list[Entry], already_said: list[Reason]) -> Iterator[str]:
    names = [_name(entry, number) for number, entry in enumerate(entries, start=1)]
    width = max(len("REQUEST"), *map(len, names))
    yield f"{'REQUEST':<{width}}  {'TOKEN':>6}  {'VERDICT':<8} WHY"
    for name, entry in zip(names, entries, strict=True):
        yield from _closes(name.ljust(width), entry)
        yield from (f"  {line}" for line in _details(entry, already_said))


def _name(entry: Entry, number: int) -> str:
    name = shorten(printable(entry.id), 40) if entry.id else f"response {number}"
    return f"{name}[{entry.choice}]" if entry.choice else name


def _closes(name: str, entry: Entry) -> Iterator[str]:
    if not entry.closes:
        yield f"{name}  {'-':>6}  {_in_place_of_a_close(entry)}"
    for close in entry.closes[:MAX_CLOSES]:
        evidence = describe_hint(close, entry.output) if entry.has_no_trace else _why(close, entry)
        yield f"{name}  {close.index:>6}  {close.verdict:<8} {evidence}"
        name = " " * len(name)
    if len(entry.closes) > MAX_CLOSES:
        yield f"  ... and {len(entry.closes) - MAX_CLOSES} more closes"


def _in_place_of_a_close(entry: Entry) -> str:
    if entry.status == UNKNOWN:
        return "unknown"
    return "unfinished" if entry.tail is None else "no close"


def _details(entry: Entry, already_said: list[Reason]) -> Iterator[str]:
    for reason in entry.reasons:
        if reason not in already_said:
            yield f"{reason.code}: {reason.message}"
    for finding in entry.faults[:MAX_FINDINGS]:
        yield f"{finding.code}: {finding.message} {finding.next_step}"
    if entry.ended and entry.ended.proof == "response" and not entry.has_no_trace:
        witness = "server" if entry.response_from == SERVER else "response"
        yield f"ended by {entry.ended.by.replace('_', ' ')}, as the {witness} says"
    if entry.output and _has_a_strip(entry):
        yield _strip(entry, entry.output)


def _why(close: Close, entry: Entry) -> str:
    if close.verdict == UNKNOWN:
        return ""
    if close.verdict == SAMPLED:
        budget = "this request had no budget" if entry.budget is None else f"the budget was {entry.budget}"
        why = f"the model wrote it{shaping(close)}; {budget}"
    else:
        why = why_forced(close, entry)
    ranks = [str(rank.rank) for rank in close.ranks if rank.saw != "nothing"]
    return f"{why} (ranks {', '.join(ranks)} agree)" if len(ranks) > 1 else why


def _strip(entry: Entry, output: Output) -> str:
    """The output in a line, such as `r*64 | X! a*10 $ (a)`."""
    symbols = _symbols(entry, output)
    received, tail = symbols[: entry.tokens], symbols[entry.tokens :]
    parts = [_runs(received), _end(entry)]
    if tail and entry.tail is not None:  # an unfinished request's longest rank has no tail, only more tokens
        parts.append(f"({_runs(tail)})")
    return shorten(" ".join(filter(None, parts)), 110)


def _end(entry: Entry) -> str:
    """What ended the output, unless that is a stop token, which is drawn in its place."""
    if entry.ended:
        return "" if entry.ended.by == "stop_token" else f"[{entry.ended.by}]"
    return "(unfinished)" if entry.tail is None else "[no end seen]"


def _symbols(entry: Entry, output: Output) -> list[str]:
    symbols = ["a"] * len(output.token_ids)
    for first, until in output.spans:
        for index in range(max(first - 1, 0), until):  # the open marker counts as reasoning
            symbols[index] = "r"
    for close in entry.closes:
        for index in range(close.index, close.index + len(close.origins)):
            symbols[index] = "X"
    if entry.tokens and entry.ended and entry.ended.by == "stop_token":
        last = entry.tokens - 1
        symbols[last] = "X$" if symbols[last] == "X" else "$"  # the close can be a stop token too
    for index, origin in output.stored_origins().items():
        symbols[index] += "!" if origin == FORCED else "?"
    for index in output.budget_lines:
        symbols[index] = f"| {symbols[index]}"
    return symbols


def _runs(symbols: Iterable[str]) -> str:
    counted = ((symbol, len(list(run))) for symbol, run in groupby(symbols))
    return " ".join(symbol if count == 1 else f"{symbol}*{count}" for symbol, count in counted)
