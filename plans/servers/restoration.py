"""restoration.json: whether the incumbent came back, worked out from the journal alone."""

from __future__ import annotations

from typing import Literal

import msgspec

from markertrace.plans.recording.events import CandidateStopped, Check, CommandResult, IncumbentState, Phase
from markertrace.plans.recording.journal import Journal

_CANDIDATE_STOPPED = "candidate stopped"

Functional = Literal["passed", "regressed", "failed_before_and_after", "failed", "not_run"]


class Restoration(msgspec.Struct, tag_field="schema", tag="markertrace-restoration/1"):
    #: Whether the same server is back.
    operational: Literal["restored", "failed", "not_needed"]
    #: Apart from that, whether it answers the smoke request well.
    functional: Functional
    checks: list[Check]
    before: IncumbentState | None
    after: IncumbentState | None
    #: Of the latest try. They do not decide the result, but may explain it.
    failed_commands: list[CommandResult] = []

    @property
    def acceptable(self) -> bool:
        return self.operational != "failed" and self.functional not in ("regressed", "failed")

    @property
    def candidate_is_gone(self) -> bool:
        return any(check.name == _CANDIDATE_STOPPED and not check.failed for check in self.checks)


def restoration_of(journal: Journal) -> Restoration:
    latest = {state.when: state for state in journal.events_of(IncumbentState)}
    before = latest.get("before")
    after = latest.get("after")
    if before is None or not journal.reached("stop-incumbent"):
        return Restoration("not_needed", "not_run", [], before, None)

    failures = _failures_of_latest_try(journal)
    stopped = journal.last(CandidateStopped)
    stop_checks = [_check_candidate_stopped(stopped, failures)] if stopped else []

    def not_seen(why: str) -> Restoration:
        return Restoration("failed", "not_run", [Check("ready", "failed", why), *stop_checks], before, None, failures)

    if stopped and stopped.in_the_way:
        return not_seen("What answers at the incumbent's address may be the candidate.")
    if after is None:
        return not_seen("It was not seen again.")
    checks = [*_compare(before, after), *stop_checks]
    any_failed = any(check.failed for check in checks)
    functional = _functional(before, after)
    return Restoration("failed" if any_failed else "restored", functional, checks, before, after, failures)


def _failures_of_latest_try(journal: Journal) -> list[CommandResult]:
    """The commands that failed since the last phase began, not counting the sealing."""
    failures: list[CommandResult] = []
    for event in journal.events:
        if isinstance(event, Phase) and event.name != "seal":
            failures = []
        elif isinstance(event, CommandResult) and event.problem:
            failures.append(event)
    return failures


def _check_candidate_stopped(stopped: CandidateStopped, failures: list[CommandResult]) -> Check:
    if not stopped.problem and any(result.what == "candidate.stop" for result in failures):
        return Check(_CANDIDATE_STOPPED, "unverified", "It does not answer, but candidate.stop failed.")
    return _check(_CANDIDATE_STOPPED, not stopped.problem, str(stopped.problem))


def _functional(before: IncumbentState, after: IncumbentState) -> Functional:
    if after.smoke is None:
        return "not_run"
    if after.smoke.passed:
        return "passed"
    if before.smoke is None:
        return "failed"
    return "regressed" if before.smoke.passed else "failed_before_and_after"


def _compare(before: IncumbentState, after: IncumbentState) -> list[Check]:
    return [
        _check("ready", after.ready, "The incumbent does not answer."),
        _check("models", before.served == after.served, f"It served {before.served}, and now {after.served}."),
        _compare_identity(before.identity, after.identity),
        _compare_admission(before.admission, after.admission),
        _compare_config_files(before, after),
    ]


def _compare_identity(before: CommandResult | None, after: CommandResult | None) -> Check:
    if not (before and after):
        return Check("identity", "unverified", "The swap file has no incumbent.identity.")
    same = not after.problem and after.printed_the_same_as(before)
    return _check("identity", same, "incumbent.identity printed something else than before.")


def _compare_admission(before: CommandResult | None, after: CommandResult | None) -> Check:
    if not (before and after):
        return Check("admission", "unverified", "The swap file has no incumbent.admission.")
    lost_admission = after.problem and not before.problem
    return _check("admission", not lost_admission, f"The router admitted it before; now the command {after.problem}.")


def _compare_config_files(before: IncumbentState, after: IncumbentState) -> Check:
    if not before.config_files:
        return Check("configuration", "unverified", "The swap file names no incumbent.config_files.")
    changed = [str(file["path"]) for file in before.config_files if file not in after.config_files]
    return _check("configuration", not changed, f"Changed: {', '.join(changed)}")


def _check(name: str, passed: bool, otherwise: str) -> Check:
    return Check(name, "passed", "As it should be.") if passed else Check(name, "failed", otherwise)
