"""A receipt, for people at a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from markertrace.analyzers.findings.finding import POST_STOP_TAIL
from markertrace.analyzers.receipts.entries import Entry
from markertrace.analyzers.receipts.receipt import Receipt
from markertrace.text import printable, shorten

MOST_REQUESTS = 20
_MOST_CLOSES = 5
_LEGEND = "r reasoning, a answer, X close, ! forced, ? store lost, | budget, $ end, ( ) never received"


def render(document: Mapping[str, Any]) -> str:
    return _render(document, _chosen(document["requests"], list(map(_is_healthy, document["requests"]))))


def render_receipt(receipt: Receipt) -> str:
    """The same, without holding every request in memory."""
    healthy = [
        all(key.startswith(("requests", "closes")) or key.endswith(POST_STOP_TAIL) for key in t)
        for t in receipt.tallies()
    ]
    return _render(receipt.head, [receipt.entry(number) for number in _chosen(range(len(receipt)), healthy)])


def _is_healthy(entry: Entry) -> bool:
    return not entry["reasons"] and all(finding["code"] == POST_STOP_TAIL for finding in entry["findings"])


def _chosen(requests: Sequence[Any], healthy: list[bool]) -> list[Any]:
    """In their own order, but with the troubled ones sure of a place."""
    return [requests[number] for number in sorted(sorted(range(len(healthy)), key=healthy.__getitem__)[:MOST_REQUESTS])]


def _render(head: Mapping[str, Any], shown: list[Entry]) -> str:
    summary = head["summary"]
    total = sum(summary["requests"].values())
    closes = ", ".join(f"{count} {verdict}" for verdict, count in summary["closes"].items())
    status = head["status"].replace("_", " ")
    lines = [f"{status} under {head['rules']}: {total} request{'s' * (total != 1)}; closes: {closes}"]
    lines += [f"  {reason['code']}: {reason['message']}" for reason in head["reasons"]]
    if shown:
        names = [_name(entry, number) for number, entry in enumerate(shown, start=1)]
        width = max(len("REQUEST"), *map(len, names))
        lines += ["", f"{'REQUEST':<{width}}  {'CLOSE':>6}  {'VERDICT':<8} EVIDENCE"]
        for name, entry in zip(names, shown, strict=True):
            lines += _request(f"{name:<{width}}", entry, head["reasons"])
    if total > len(shown):
        lines.append(f"... and {total - len(shown)} more. --output keeps them all.")
    if total > 1:
        lines += [f"{group}: {_counts(summary[group])}" for group in ("reasons", "findings") if summary[group]]
    legend = [_LEGEND] if any("output" in entry for entry in shown) else []
    if legend or head["notes"]:
        lines += ["", *legend, *head["notes"]]
    return "\n".join(printable(line.rstrip()) for line in lines)


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{code} {count}" for code, count in counts.items())


def _name(entry: Entry, number: int) -> str:
    name = shorten(printable(entry["id"]), 40) if entry["id"] else f"response {number}"
    return f"{name}[{entry['choice']}]" if entry["choice"] else name


def _request(name: str, entry: Entry, said: list[Any]) -> Iterator[str]:
    for close in entry["closes"][:_MOST_CLOSES]:
        yield f"{name}  {close['index']:>6}  {close['verdict']:<8} {evidence(close)}"
        name = " " * len(name)
    if not entry["closes"]:
        yield f"{name}  {'-':>6}  {'unknown' if entry['reasons'] else 'no close'}"
    if len(entry["closes"]) > _MOST_CLOSES:
        yield f"  ... and {len(entry['closes']) - _MOST_CLOSES} more closes"
    if "output" in entry:
        yield f"  {strip(entry)}"
    if entry["ended"] and entry["ended"]["proof"] == "response":
        yield f"  ended by {entry['ended']['by'].replace('_', ' ')}, on the response's word"
    yield from (f"  {reason['code']}: {reason['message']}" for reason in entry["reasons"] if reason not in said)
    for finding in [finding for finding in entry["findings"] if finding["code"] != POST_STOP_TAIL][:_MOST_CLOSES]:
        yield f"  {finding['code']}: {finding['message']} {finding['next_step']}"


def evidence(close: Mapping[str, Any]) -> str:
    if "ranks" not in close:
        return ""
    ranks = [rank for rank in close["ranks"] if rank["saw"] != "nothing"]
    where = f"rank{'s' * (len(ranks) > 1)} {','.join(str(rank['rank']) for rank in ranks)}"
    if close["verdict"] == "sampled":
        parts = [f"{ranks[0]['saw'].replace('_', ' ')} on {where}"]
    else:
        parts = [f"stored on {where}", f"{ranks[0]['stores_kept']} of {ranks[0]['stores']} stores kept"]
        if isinstance(close["probability"], float):
            parts.append(f"p={close['probability']:.2g} before the store")
        if close["was_argmax"]:
            parts.append("the model's top choice anyway")
    return "; ".join([*parts, *(f"shaped by {name}" for name in close["shaping"])])


def strip(entry: Entry) -> str:
    """The output in a line, such as `r*64 | X! a*10 $ (a)`."""
    output, received = entry["output"], entry["tokens"]
    symbols = ["a"] * len(output["token_ids"])
    for first, until in output["spans"]:
        symbols[max(first - 1, 0) : until] = "r" * (until - max(first - 1, 0))
    for close in entry["closes"]:
        symbols[close["index"] : close["index"] + len(close["origins"])] = "X" * len(close["origins"])
    symbols[received:] = "a" * (len(symbols) - received)
    stored = {store["index"]: store["token"] for rank in output["ranks"] for store in rank["stores"] if store["kept"]}
    for index, token in stored.items():
        symbols[index] += "!" if output["token_ids"][index] == token else "?"
    for index in output["budget_lines"]:
        symbols[index] = f"| {symbols[index]}"
    tail = f" ({_runs(symbols[received:])})" if len(symbols) > received else ""
    return shorten(f"{_runs(symbols[:received])} ${tail}", 110)


def _runs(symbols: Iterable[str]) -> str:
    counted = ((symbol, len(list(run))) for symbol, run in groupby(symbols))
    return " ".join(symbol if count == 1 else f"{symbol}*{count}" for symbol, count in counted)
