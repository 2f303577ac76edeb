"""A comparison, for people at a terminal."""

from __future__ import annotations

from collections.abc import Iterator

from markertrace.report.answers import count
from markertrace.studies.compare import wording
from markertrace.studies.compare.comparison import Comparison, SideSummary
from markertrace.studies.compare.pairs import Member, worth_showing
from markertrace.text import aligned, printable, shorten

MAX_PAIRS = 8
MAX_LINE = 1000
_ALWAYS_SHOWN = ("vLLM", "patches")


def render(comparison: Comparison) -> str:
    sections = [
        [f"{comparison.headline}.", *(f"  {detail}" for detail in comparison.details)],
        [_side("A", comparison.a), _side("B", comparison.b)],
        _builds(comparison),
        list(_measures(comparison)),
        _pairs(comparison),
        ["Limits:", *(f"- {limit}" for limit in comparison.limits)] if comparison.limits else [],
    ]
    return "\n\n".join("\n".join(printable(shorten(line, MAX_LINE)) for line in lines) for lines in sections if lines)


def _side(label: str, side: SideSummary) -> str:
    return f"{label}: {side.path}, a {side.kind} of {count(side.requests, 'request')}"


def _builds(comparison: Comparison) -> list[str]:
    rows = [
        (shorten(fact.name, 80), wording.build_values(fact, fact.a), wording.build_values(fact, fact.b))
        for fact in comparison.builds
        if fact.result == "differs" or fact.name in _ALWAYS_SHOWN
    ]
    return aligned([("BUILD", "A", "B"), *rows])


def _measures(comparison: Comparison) -> Iterator[str]:
    rows = [
        (shorten(wording.title(each), 40), str(each.a), str(each.b), wording.result(each))
        for each in comparison.measures
    ]
    covered = count(len(comparison.pairs), "pair") if comparison.basis == "pairs" else "all requests"
    yield from aligned([(f"OVER {covered.upper()}", "A", "B", "RESULT"), *rows])
    yield "In brackets are 95% intervals."


def _pairs(comparison: Comparison) -> list[str]:
    unlike = worth_showing(comparison.pairs)
    if not unlike:
        return []
    rows = []
    for pair in unlike[:MAX_PAIRS]:
        parts_at = {"parted": str(pair.parts_at), "same": "never", "not_kept": "not kept"}[pair.tokens]
        sampling = pair.sampling.replace("_", " ")
        rows.append((shorten(pair.a.name, 40), sampling, parts_at, _what_follows(pair.a), _what_follows(pair.b)))
    lines = aligned([("PAIR", "SAMPLING", "PARTS AT", "A", "B"), *rows])
    if len(unlike) > MAX_PAIRS:
        lines.append(f"... and {len(unlike) - MAX_PAIRS:,} more. --json has them all.")
    return lines


def _what_follows(member: Member) -> str:
    """Such as `token 256; forced; missing_stop_token`."""
    parts = ["no close" if member.outcome == "unclosed" else member.outcome, *member.findings]
    if member.then is not None:
        parts.insert(0, f"token {member.then[0]}" if member.then else "ends")
    return shorten("; ".join(parts))
