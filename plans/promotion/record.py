"""The record of a promotion or a rollback. Each is added to the bundle, beside those before it."""

from __future__ import annotations

import datetime
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec

from markertrace.bundles import layout, seal
from markertrace.bundles.manifest import encode, read_document
from markertrace.bundles.verify import Bundle
from markertrace.plans.api.keys import Redactor
from markertrace.plans.promotion.router import RouterSnapshot
from markertrace.plans.recording.events import Check, CommandResult
from markertrace.privacy import Place, Prose
from markertrace.text import shorten

PromotionState = Literal["switching", "promoted", "rolled_back", "rollback_failed"]
_HEADINGS = {
    "switching": "Switching to",
    "promoted": "Promoted",
    "rolled_back": "Rolled back from",
    "rollback_failed": "ROLLBACK NOT VERIFIED. Clients may still be reaching",
}


class PromotionRecord(msgspec.Struct, tag_field="schema", tag="markertrace-promotion/1", kw_only=True):
    #: A record in state `switching` is on disk before the first command runs, so a kill leaves a way back.
    state: PromotionState
    at: str = ""
    image: Place
    revision: str
    switch_sha256: str
    #: Why it was rolled back.
    cause: Prose | None = None
    commands: list[CommandResult] = []
    checks: list[Check] = []
    rollback_checks: list[Check] = []
    before: RouterSnapshot | None = None
    switched: RouterSnapshot | None = None
    restored: RouterSnapshot | None = None
    notes: list[Prose] = []

    def redacted(self, redactor: Redactor) -> PromotionRecord:
        """A copy without the key."""
        copy = msgspec.json.decode(redactor.in_evidence(encode(self)), type=PromotionRecord)
        copy.image, copy.revision = self.image, self.revision  # a rollback compares these, and they are no secret
        copy.commands = [result.redacted(redactor) for result in copy.commands]
        for snapshot in (copy.before, copy.switched, copy.restored):
            if snapshot:
                snapshot.identity = snapshot.identity.redacted(redactor)
        return copy

    def command_results(self) -> list[CommandResult]:
        snapshots = (self.before, self.switched, self.restored)
        return [*self.commands, *(snapshot.identity for snapshot in snapshots if snapshot)]

    def lines(self) -> Iterator[str]:
        yield f"{_HEADINGS[self.state]} {self.image} at revision {self.revision}"
        if self.cause:
            yield f"Cause: {self.cause}"
        yield from (_failed_command_line(result) for result in self.commands if result.problem)
        yield from (_check_line(check, "after the switch") for check in self.checks)
        yield from (_check_line(check, "after the rollback") for check in self.rollback_checks)
        yield from self.notes


def latest_record(bundle: Bundle) -> PromotionRecord | None:
    names = bundle.with_role(layout.Role.PROMOTION)
    return read_document(bundle.folder, names[-1], PromotionRecord) if names else None


def add_record(folder: Path, record: PromotionRecord, redactor: Redactor) -> None:
    record.at = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    seal.add(folder, layout.FIRST_PROMOTION, layout.Role.PROMOTION, encode(record.redacted(redactor)))


def _failed_command_line(result: CommandResult) -> str:
    line = f"  {result.what} {result.problem}"
    last_output = result.command_output.rpartition("\n")[2]
    return f"{line}: {shorten(last_output, 200)}" if last_output else line


def _check_line(check: Check, when: str) -> str:
    line = f"  {check.name} {when}: {check.status}"
    return f"{line}. {check.detail}" if check.detail else line
