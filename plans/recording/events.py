"""The lines of journal.jsonl. All that a bundle says about a run is worked out from these.

Tags and field names are stored, so they never change. Class names may.
"""

from __future__ import annotations

from typing import Literal, Self

import msgspec
from msgspec.structs import replace

from markertrace.format.anvil import ANVIL
from markertrace.plans.api.keys import Redactor
from markertrace.plans.qualification.results import Qualification
from markertrace.privacy import CommandOutput, FileName, Place, ProcessId, Prose, RequestMembers, ResponseId, SentId

Mode = Literal["attach", "swap", "cpu"]
PhaseName = Literal[
    "before", "stop-incumbent", "start-candidate", "inspect", "send", "inspect-again", "restore", "seal"
]  # fmt: skip
CheckStatus = Literal["passed", "failed", "unverified", "waived"]
#: Of the swap.
Moment = Literal["before", "after"]


class _Event(msgspec.Struct, tag_field="event", kw_only=True):
    at: str = ""

    def redacted(self, redactor: Redactor) -> Self:
        """This event, with the key taken out of any command's output in it."""
        return self


# The run as a whole.


class RunStarted(_Event, tag="begun"):
    mode: Mode
    labels: list[str]
    schema: str = "markertrace-journal/1"


class Phase(_Event, tag="phase"):
    """Written before the phase begins."""

    name: PhaseName


class Check(_Event, tag="check"):
    """One thing that was checked about a server or a case. One that failed fails the run."""

    name: Prose
    status: CheckStatus
    detail: Prose

    @property
    def failed(self) -> bool:
        return self.status == "failed"


class RunNote(_Event, tag="noted"):
    """A remark for the bundle's README."""

    text: Prose


class RunStopped(_Event, tag="stopped"):
    """Why the run ended early."""

    code: str
    message: Prose


# Processes.


class ProcessStarted(_Event, tag="started"):
    """A process that the run started, recorded so that it can be ended after a kill."""

    what: str
    pid: ProcessId
    #: Its start time by the kernel's clock, which tells it from a later process with the same id.
    ticks: str | None


class CommandResult(_Event, tag="ran"):
    """One of the site's commands ended. `problem` is None if it succeeded."""

    what: str
    problem: Prose | None
    #: All that it printed, on either stream.
    command_output: CommandOutput
    #: Of a query, the part on standard output. A release did not keep it apart.
    stdout: CommandOutput | None = None

    def redacted(self, redactor: Redactor) -> Self:
        stdout = self.stdout and redactor.in_command_text(self.stdout)
        return replace(self, command_output=redactor.in_command_text(self.command_output), stdout=stdout)

    def printed_the_same_as(self, other: CommandResult) -> bool:
        """Warnings on standard error may have the time in them. It counts only if there is nothing else to go by."""
        if None not in (self.stdout, other.stdout) and (self.stdout or other.stdout):
            return self.stdout == other.stdout
        return sorted(self.command_output.splitlines()) == sorted(other.command_output.splitlines())


# Servers.


class CandidateFacts(_Event, tag="seen"):
    """What the first inspection learnt about the candidate. None stands for not known."""

    model: Place | None = None
    images: list[str] = []
    format: str | None = None
    ranks: int | None = None
    #: The type of device that its selftest ran on.
    selftest: str | None = None
    revision: str | None = None
    topology: dict[str, int | bool] = {}
    patches: list[str] | None = None
    overlay: bool | None = None
    detail: str | None = None

    @property
    def traces_steps(self) -> bool:
        return self.detail == "steps" or self.format == ANVIL


class CandidateStopped(_Event, tag="vacated"):
    """candidate.stop has run. With no problem, the candidate is gone."""

    problem: Prose | None
    #: The candidate may be what answers at the incumbent's address.
    in_the_way: bool = False


class SmokeResult(msgspec.Struct):
    passed: bool
    detail: Prose
    file: str | None
    http_status: int | None = None


class IncumbentState(_Event, tag="incumbent"):
    """The server that a swap displaces, as it was before the swap or after it."""

    when: Moment
    ready: bool
    #: From the server itself: its models and its version.
    served: list[Place]
    engine: dict[str, int] | None
    #: Each of these three is None where the swap file has no such command.
    identity: CommandResult | None
    admission: CommandResult | None
    resources: CommandResult | None
    config_files: list[dict[str, Place | None]]
    smoke: SmokeResult | None

    def redacted(self, redactor: Redactor) -> Self:
        return replace(
            self,
            identity=self.identity and self.identity.redacted(redactor),
            admission=self.admission and self.admission.redacted(redactor),
            resources=self.resources and self.resources.redacted(redactor),
        )


# Requests. `number` counts them from 1.


class LogCheckpoint(_Event, tag="marked"):
    """For marker-trace/v1: how many request_start lines the log had before this request, and their hash."""

    number: int
    starts: int
    sha256: str


class Sending(_Event, tag="sending"):
    """A request is about to go out. It counts against the limit whatever happens next."""

    number: int
    name: Prose
    request_id: SentId
    file: FileName
    #: It asks for token ids, so its reply can be reconciled with a trace.
    traced: bool
    #: Of a plan with cases: which one it is, and what a sweep set in it.
    case: Prose | None = None
    settings: RequestMembers = {}


class Replied(_Event, tag="replied"):
    """A request has ended. `problem` says why there is no usable reply."""

    number: int
    http_status: int | None
    elapsed_s: float
    problem: Prose | None
    file: FileName | None
    response_id: ResponseId | None
    choices: int


class TraceGap(_Event, tag="untraced"):
    """Why the excerpt lacks all or part of an answered request's trace."""

    number: int
    why: Prose


class AnswerChecked(_Event, tag="judged"):
    """Whether a request got its case's right answer, in every choice. A release wrote None where it did not check."""

    name: Prose
    right_answer: bool | None
    #: The same for each choice.
    by_choice: list[bool] = []


class CaseSkipped(_Event, tag="skipped"):
    name: Prose
    why: Prose


class SweepStarted(_Event, tag="sweeping"):
    #: How many it will send, unless it ends early. A rehearsal may have fewer than its plan's file.
    requests: int


class SweepHit(_Event, tag="hit"):
    """A request has the finding that the sweep hunts, so no more are sent."""

    name: Prose
    code: str


class QualificationDone(_Event, tag="examined"):
    """What a plan's gates found, as far as they got."""

    qualification: Qualification


Event = (
    RunStarted
    | Phase
    | Check
    | RunNote
    | RunStopped
    | ProcessStarted
    | CommandResult
    | CandidateFacts
    | CandidateStopped
    | IncumbentState
    | LogCheckpoint
    | Sending
    | Replied
    | TraceGap
    | AnswerChecked
    | CaseSkipped
    | SweepStarted
    | SweepHit
    | QualificationDone
)
