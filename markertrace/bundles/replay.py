"""Repeats a bundle's analyses with the installed analyzer. A bundle supplies data, never code."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from pathlib import Path

import msgspec

from markertrace.analyzers.analysis import analyze
from markertrace.bundles.manifest import Analysis, member, read_document
from markertrace.bundles.verify import Bundle


class Note(msgspec.Struct, frozen=True):
    code: str
    message: str = ""


class Close(msgspec.Struct, frozen=True):
    index: int
    verdict: str
    ordinal: int = 1
    probability: float | str | None = None
    was_argmax: bool | None = None


class Judged(msgspec.Struct, frozen=True):
    status: str
    closes: list[Close] = []
    reasons: list[Note] = []
    findings: list[Note] = []


class Verdicts(msgspec.Struct, frozen=True):
    """The part of a receipt that plans and bundles read."""

    status: str
    rules: str
    analyzer_sha256: str
    reasons: list[Note] = []
    requests: list[Judged] = []

    def outline(self) -> list[str]:
        """What a replay must repeat: statuses, verdicts and reason codes."""
        lines = [" ".join([self.status, *(reason.code for reason in self.reasons)])]
        for number, request in enumerate(self.requests, start=1):
            closes = [f"{close.index}:{close.verdict}" for close in request.closes]
            lines.append(" ".join([f"#{number}", request.status, *closes, *(each.code for each in request.reasons)]))
        return lines


@dataclass(frozen=True)
class Replay:
    analysis: Analysis
    sealed: Verdicts
    repeated: Verdicts

    @property
    def matches(self) -> bool:
        return self.sealed.outline() == self.repeated.outline()

    @property
    def difference(self) -> str:
        before, after = self.sealed.outline(), self.repeated.outline()
        was, now = [line for line in before if line not in after], [line for line in after if line not in before]
        return f"sealed as [{'; '.join(was[:5])}], and now [{'; '.join(now[:5])}]"


def receipt_of(folder: Path, analysis: Analysis) -> bytes:
    def paths(names: list[str]) -> list[Path]:
        return [member(Path(), name) for name in names]

    # From inside the folder, so that a reason which names a file is the same wherever the bundle lies.
    with contextlib.chdir(folder):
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


def verdicts_in(receipt: bytes) -> Verdicts:
    return msgspec.json.decode(receipt, type=Verdicts)


def replay(bundle: Bundle) -> list[Replay]:
    return [
        Replay(each, read_document(bundle.folder, each.receipt, Verdicts), verdicts_in(receipt_of(bundle.folder, each)))
        for each in bundle.analyses
    ]


def command_of(analysis: Analysis) -> list[str]:
    """The same analysis for a Python with nothing installed, one flag a line. Members need no escaping."""
    inputs = {
        "--logs": analysis.logs,
        "--startup-logs": analysis.startup_logs,
        "--response": analysis.responses,
        "--request": analysis.requests,
    }
    flags = [" ".join([flag, *(f'"$BUNDLE/{name}"' for name in names)]) for flag, names in inputs.items() if names]
    return [
        "python3 analyzers/analyze.py",
        *flags,
        *([f"--ranks {analysis.ranks}"] if analysis.ranks else []),
        f"--rules {analysis.rules} --planned-rules {analysis.planned_rules}",
    ]
