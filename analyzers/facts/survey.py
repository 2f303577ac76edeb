"""What the input holds as a whole."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from markertrace.analyzers.facts.flaws import Flaw

MAX_EXAMPLES = 3


@dataclass
class LogSurvey:
    has_native_records: bool = False
    has_native_requests: bool = False
    has_server_records: bool = False
    #: The kinds of the lines in the older format.
    anvil_kinds: set[str] = field(default_factory=set)
    #: The limits at which reading stopped.
    limits_passed: list[str] = field(default_factory=list)
    #: What the first few files without a trace line hold instead.
    other_contents: list[str] = field(default_factory=list)
    #: Each file that is no text, with the way to make it so.
    unreadable_files: list[str] = field(default_factory=list)
    #: Where a carrier shows that it dropped lines, and the setting that prevents it.
    carrier_losses: list[str] = field(default_factory=list)
    damaged_lines: int = 0
    first_damaged_line: str = ""
    #: Where a line in a later format is.
    newer_format: str = ""

    @property
    def notes(self) -> list[str]:
        """What was not read. It is said even if every request has a verdict, as others may lie there."""
        if not self.unreadable_files:
            return []
        files = ". ".join(self.unreadable_files[:MAX_EXAMPLES])
        more = len(self.unreadable_files) - MAX_EXAMPLES
        return [f"Not every log could be read: {files}." + (f" So it is with {more} more." if more > 0 else "")]

    @property
    def signs_of_loss(self) -> str:
        """Why a record may be missing, as sentences to end a message with."""
        signs = list(dict.fromkeys(self.carrier_losses))[:MAX_EXAMPLES]
        if self.has_native_records or self.anvil_kinds:  # with no trace at all, other_contents names those files
            signs += self.notes
        if self.damaged_lines:
            signs.append(f"{self.damaged_lines} lines are cut or altered, the first at {self.first_damaged_line}.")
        if self.newer_format:
            signs.append(self.newer_format)
        return "".join(f" {sign}" for sign in signs)

    def merge(self, later: LogSurvey) -> None:
        self.has_native_records |= later.has_native_records
        self.has_native_requests |= later.has_native_requests
        self.has_server_records |= later.has_server_records
        self.anvil_kinds |= later.anvil_kinds
        self.limits_passed += later.limits_passed
        self.other_contents = [*self.other_contents, *later.other_contents][:MAX_EXAMPLES]
        self.unreadable_files += later.unreadable_files
        self.carrier_losses += later.carrier_losses
        self.damaged_lines += later.damaged_lines
        self.first_damaged_line = self.first_damaged_line or later.first_damaged_line
        self.newer_format = later.newer_format or self.newer_format


class ClientSurvey(NamedTuple):
    """The clients' files, once all have been read."""

    response_files: int
    responses: int
    requests: int
    pairs: int
    request_flaw: Flaw | None
