"""Repeats a bundle's analyses with the installed analyzer. A bundle supplies data, never code."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import msgspec

from markertrace.analyzers.analysis import analyze
from markertrace.analyzers.receipts.entry import Entry
from markertrace.analyzers.verdicts.codes import RECONCILED, UNKNOWN, Code, Reason
from markertrace.bundles.manifest import Analysis, damaged, member, read_index
from markertrace.bundles.stored_entry import DECODE_ERRORS, StoredEntry, decode_receipt
from markertrace.bundles.verify import Bundle

MAX_DIFFERENCES_SHOWN = 5
#: A release gave verdicts to some responses from a trace that may have been another request's. They now get these.
_CORRECTING_CODES = {Code.AMBIGUOUS_REQUEST, Code.NO_MATCHING_TRACE}


class Verdicts(msgspec.Struct, frozen=True):
    """The part of a receipt that plans and bundles read."""

    status: str
    rules: str
    analyzer_sha256: str
    reasons: list[Reason] = []
    requests: list[StoredEntry] = []

    def outline(self) -> list[str]:
        """What a replay must repeat: statuses, verdicts and reason codes. The first line is about the whole."""
        lines = [" ".join([self.status, *_codes(self.reasons)])]
        lines += [f"#{number} {outline_of(entry)}" for number, entry in enumerate(self.requests, start=1)]
        return lines


def outline_of(entry: Entry) -> str:
    closes = [f"{close.index}:{close.verdict}" for close in entry.closes]
    return " ".join([entry.status, *closes, *_codes(entry.reasons)])


def _codes(reasons: list[Reason]) -> list[str]:
    return [reason.code for reason in reasons]


@dataclass(frozen=True)
class ChangedRequest:
    number: int  # from 1
    sealed: Entry
    repeated: Entry

    @property
    def new_reasons(self) -> list[Reason]:
        sealed_codes = _codes(self.sealed.reasons)
        return [reason for reason in self.repeated.reasons if reason.code not in sealed_codes]

    @property
    def is_correction(self) -> bool:
        """It had verdicts, and now has none only because no trace is surely its own."""
        if not _has_verdicts(self.sealed) or _has_verdicts(self.repeated):
            return False
        new_codes = _codes(self.new_reasons)
        return bool(new_codes) and _CORRECTING_CODES.issuperset(new_codes)


def _has_verdicts(entry: Entry) -> bool:
    """An unknown request can have some: a store that was not honoured leaves the other closes judged."""
    return entry.status == RECONCILED or any(close.verdict != UNKNOWN for close in entry.closes)


@dataclass(frozen=True)
class Replay:
    """One analysis: what the bundle holds, and what the installed analyzer says."""

    analysis: Analysis
    sealed: Verdicts
    repeated: Verdicts

    @property
    def matches(self) -> bool:
        return self.sealed.outline() == self.repeated.outline()

    @property
    def by_another_analyzer(self) -> bool:
        return self.sealed.analyzer_sha256 != self.repeated.analyzer_sha256

    @property
    def difference(self) -> str:
        before, after = self.sealed.outline(), self.repeated.outline()
        was = [line for line in before if line not in after][:MAX_DIFFERENCES_SHOWN]
        now = [line for line in after if line not in before][:MAX_DIFFERENCES_SHOWN]
        return f"sealed as [{'; '.join(was)}], and now [{'; '.join(now)}]"

    def corrections(self) -> list[ChangedRequest]:
        """The requests that lose their verdicts to a correction. It is empty if anything else differs too."""
        sealed, repeated = self.sealed, self.repeated
        if not self.by_another_analyzer or len(sealed.requests) != len(repeated.requests):
            return []
        if _codes(sealed.reasons) != _codes(repeated.reasons):
            return []
        changed = [
            ChangedRequest(number, before, after)
            for number, (before, after) in enumerate(zip(sealed.requests, repeated.requests, strict=True), start=1)
            if outline_of(before) != outline_of(after)
        ]
        return changed if all(request.is_correction for request in changed) else []


def replay(bundle: Bundle) -> list[Replay]:
    replays = []
    for analysis in bundle.analyses:
        sealed = sealed_verdicts(bundle, analysis)
        repeated = verdicts_in(receipt_of(bundle.folder, analysis))
        replays.append(Replay(analysis, sealed, repeated))
    return replays


def sealed_verdicts(bundle: Bundle, analysis: Analysis) -> Verdicts:
    try:
        return verdicts_in(read_index(bundle.folder, analysis.receipt))
    except DECODE_ERRORS as error:
        raise damaged(bundle.folder / analysis.receipt, error) from None


def verdicts_in(receipt: bytes) -> Verdicts:
    return decode_receipt(receipt, Verdicts)


def receipt_of(folder: Path, analysis: Analysis) -> bytes:
    """Run the analysis. A receipt names files by their base names, so it is the same wherever the folder lies."""

    def paths(names: list[str]) -> list[Path]:
        return [member(folder, name) for name in names]

    receipt = analyze(
        logs=paths(analysis.logs),
        responses=paths(analysis.responses),
        startup_logs=paths(analysis.startup_logs),
        requests=paths(analysis.requests),
        rules=analysis.rules,
        planned_rules=analysis.planned_rules,
        ranks=list(range(analysis.ranks)) if analysis.ranks else None,
    )
    return b"".join(receipt.chunks())


def command_of(analysis: Analysis) -> list[str]:
    """The same analysis for a Python with nothing installed, one flag a line. Members need no escaping."""
    inputs = {
        "--logs": analysis.logs,
        "--startup-logs": analysis.startup_logs,
        "--response": analysis.responses,
        "--request": analysis.requests,
    }
    lines = ["python3 analyzers/analyze.py"]
    for flag, names in inputs.items():
        if names:
            paths = " ".join(f'"$BUNDLE/{name}"' for name in names)
            lines.append(f"{flag} {paths}")
    if analysis.ranks:
        lines.append(f"--ranks {analysis.ranks}")
    lines.append(f"--rules {analysis.rules} --planned-rules {analysis.planned_rules}")
    return lines
