"""Receipts of promotions and rollbacks. Each is added to the bundle, beside those before it."""

from __future__ import annotations

import datetime
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec

from markertrace.bundles import seal
from markertrace.bundles.manifest import encode, read_document
from markertrace.bundles.verify import Bundle
from markertrace.plans.api.keys import Redactor
from markertrace.plans.promotion.router import Sighting
from markertrace.plans.recording.events import Check, Ran
from markertrace.text import shorten

ROLE, FIRST = "promotion", "promotions/promotion.json"
State = Literal["switching", "promoted", "rolled_back", "rollback_failed"]
_HEADINGS = {
    "switching": "Switching to",
    "promoted": "Promoted",
    "rolled_back": "Rolled back from",
    "rollback_failed": "ROLLBACK NOT VERIFIED. Clients may still be reaching",
}


class Record(msgspec.Struct, tag_field="schema", tag="markertrace-promotion/1", kw_only=True):
    """`switching` is on disk before the first command runs, so a kill leaves a way back."""

    state: State
    at: str = ""
    image: str
    revision: str
    switch_sha256: str
    #: Why it was rolled back.
    cause: str | None = None
    commands: list[Ran] = []
    checks: list[Check] = []
    rollback_checks: list[Check] = []
    before: Sighting | None = None
    switched: Sighting | None = None
    restored: Sighting | None = None
    notes: list[str] = []

    def lines(self) -> Iterator[str]:
        yield f"{_HEADINGS[self.state]} {self.image} at revision {self.revision}"
        if self.cause:
            yield f"Cause: {self.cause}"
        for ran in self.commands:
            if ran.problem:
                last_line = ran.command_output.rpartition("\n")[2]
                yield f"  {ran.what} {ran.problem}{': ' * bool(last_line)}{shorten(last_line, 200)}"
        for moment, checks in (("after the switch", self.checks), ("after the rollback", self.rollback_checks)):
            yield from (f"  {c.name} {moment}: {c.status}{'. ' * bool(c.detail)}{c.detail}" for c in checks)
        yield from self.notes


def latest(bundle: Bundle) -> Record | None:
    names = bundle.with_role(ROLE)
    return read_document(bundle.folder, names[-1], Record) if names else None


def add(folder: Path, record: Record, redactor: Redactor) -> None:
    record.at = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    seal.add(folder, FIRST, ROLE, redactor.in_evidence(encode(record)))
