"""The lines of journal.jsonl. All that a bundle says about a run is worked out from these."""

from __future__ import annotations

from typing import Literal

import msgspec

from markertrace.format.anvil import ANVIL
from markertrace.plans.api.keys import Redactor
from markertrace.plans.qualification.results import Qualification

Status = Literal["passed", "failed", "unverified", "waived"]


class _Event(msgspec.Struct, tag_field="event", kw_only=True):
    """Each kind states its own tag. Stored journals have that tag, so it never changes."""

    at: str = ""


class Begun(_Event, tag="begun"):
    mode: Literal["attach", "swap", "cpu"]
    labels: list[str]
    schema: str = "markertrace-journal/1"


class Phase(_Event, tag="phase"):
    """Written before the phase begins."""

    name: Literal["before", "stop-incumbent", "start-candidate", "inspect", "send", "inspect-again", "restore", "seal"]


class Started(_Event, tag="started"):
    """A process of ours. `ticks` tells it from a later one with the same id."""

    what: str
    pid: int
    ticks: str | None


class Ran(_Event, tag="ran"):
    """One of the site's commands ended."""

    what: str
    problem: str | None
    command_output: str

    def redacted(self, redactor: Redactor) -> Ran:
        """A site's command may print its environment or its arguments."""
        return msgspec.structs.replace(self, command_output=redactor.in_command_text(self.command_output))


class Check(_Event, tag="check"):
    """One that failed fails the run."""

    name: str
    status: Status
    detail: str


class Seen(_Event, tag="seen"):
    """The candidate, as far as it could be inspected. None is not known."""

    model: str | None = None
    images: list[str] = []
    format: str | None = None
    ranks: int | None = None
    selftest: str | None = None
    revision: str | None = None
    topology: dict[str, int | bool] = {}
    patches: list[str] | None = None
    overlay: bool | None = None
    detail: str | None = None

    @property
    def traces_steps(self) -> bool:
        return self.detail == "steps" or self.format == ANVIL


class Marked(_Event, tag="marked"):
    """On marker-trace/v1: how many request_start lines the log had before this request, and their hash."""

    number: int
    starts: int
    sha256: str


class Sending(_Event, tag="sending"):
    """On disk before the first byte goes out. It counts against the limit whatever happens next."""

    number: int
    name: str
    request_id: str
    file: str
    traced: bool


class Replied(_Event, tag="replied"):
    number: int
    http_status: int | None
    elapsed_s: float
    problem: str | None
    file: str | None
    response_id: str | None
    choices: int


class Untraced(_Event, tag="untraced"):
    """Why the excerpt lacks all or part of an answered request's trace."""

    number: int
    why: str


class Judged(_Event, tag="judged"):
    name: str
    right_answer: bool | None


class Examined(_Event, tag="examined"):
    """What a plan's suites found, as far as they got."""

    qualification: Qualification


class Skipped(_Event, tag="skipped"):
    name: str
    why: str


class Noted(_Event, tag="noted"):
    text: str


class Stopped(_Event, tag="stopped"):
    """Why the run ended early."""

    code: str
    message: str


class Vacated(_Event, tag="vacated"):
    """What was seen after candidate.stop. With no problem, the candidate is gone."""

    problem: str | None
    #: The candidate may be what answers at the incumbent's address.
    in_the_way: bool = False


class Smoke(msgspec.Struct):
    passed: bool
    detail: str
    file: str | None
    http_status: int | None = None


class Incumbent(_Event, tag="incumbent"):
    when: Literal["before", "after"]
    ready: bool
    #: From the server itself: its models and its version.
    served: list[str]
    engine: dict[str, int] | None
    #: Each of these is None where the swap file has no such command.
    identity: Ran | None
    admission: Ran | None
    resources: Ran | None
    config_files: list[dict[str, str | None]]
    smoke: Smoke | None


Event = (
    Begun
    | Phase
    | Started
    | Ran
    | Check
    | Seen
    | Marked
    | Sending
    | Replied
    | Untraced
    | Judged
    | Examined
    | Skipped
    | Noted
    | Stopped
    | Vacated
    | Incumbent
)
