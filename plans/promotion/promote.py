"""Switches a router to a qualified image with the site's own commands, and back again."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import shlex
from collections.abc import Iterator
from pathlib import Path

from markertrace import files
from markertrace.bundles import layout
from markertrace.bundles.manifest import require_folder
from markertrace.bundles.verify import verify
from markertrace.errors import MarkertraceError, Refused
from markertrace.plans.api.client import Client
from markertrace.plans.api.keys import Redactor
from markertrace.plans.promotion.evidence import Evidence, evidence_in
from markertrace.plans.promotion.identity import CandidateIdentity
from markertrace.plans.promotion.policy import caveats, objections
from markertrace.plans.promotion.record import PromotionRecord, add_record, latest_record
from markertrace.plans.promotion.router import Router, RouterSnapshot
from markertrace.plans.promotion.switch import Switch, SwitchFile
from markertrace.plans.recording.commands import run_action
from markertrace.plans.recording.events import Check
from markertrace.plans.recording.interruption import Interruption
from markertrace.plans.recording.progress import Progress
from markertrace.plans.spec.argv import each_argv

#: `nginx -s reload` and its like return before the last request has gone to the old server.
SETTLE_S = 2.0


def require_qualified(folder: Path, file: SwitchFile) -> Evidence:
    """Raises Refused, with every reason, unless the bundle clears what the file would promote."""
    bundle = verify(folder)
    evidence = evidence_in(bundle)
    if found := objections(evidence, file.switch):
        reasons = "\n".join(f"  {objection.code}: {objection.message}" for objection in found)
        raise Refused(f"{folder} does not clear this promotion:\n{reasons}")
    file.require_programs()
    last = latest_record(bundle)
    if last and last.state != "rolled_back":
        state = "is promoted already" if last.state == "promoted" else "has a switch that was left half done"
        raise Refused(f"{folder} {state}, since {last.at}. To go back: markertrace rollback {folder}")
    return evidence


def describe_steps(file: SwitchFile, evidence: Evidence) -> Iterator[str]:
    """What `promote` would do, for whoever is to confirm it."""
    switch = file.switch
    yield f"Every gate passed on {switch.digest} at revision {switch.revision}."
    yield from caveats(evidence)
    yield f"1. Check the key at {switch.router}, and record what serves now: {shlex.join(switch.identity)}"
    yield f"2. Switch, in {file.folder}:"
    yield from (f"     {shlex.join(argv)}" for argv in each_argv(switch.switch))
    yield f"3. Through the router, check readiness (within {switch.ready_s:g} s), identity and a tool call."
    yield "4. If any of that fails, roll back:"
    yield from (f"     {shlex.join(argv)}" for argv in each_argv(switch.rollback))


def promote(folder: Path, file: SwitchFile, key: str | None) -> PromotionRecord:
    with _only_user_of(file), Interruption() as interruption:
        evidence = require_qualified(folder, file)
        promotion = Promotion(folder, file, key, evidence)
        promotion.record.notes += caveats(evidence)
        asyncio.run(promotion.carry_out(interruption))
        return promotion.save()


def roll_back(folder: Path, file: SwitchFile, key: str | None) -> PromotionRecord:
    """The way back must stay open in an emergency, so a damaged bundle or a wrong key does not bar it."""
    require_folder(folder)
    if not file.switch.rollback:
        raise Refused(f"{file.path} declares no rollback. Add the commands that undo the switch.")
    with _only_user_of(file), Interruption():
        last, evidence = _what_to_undo(folder, file.switch)
        promotion = Promotion(folder, file, key, evidence)
        asyncio.run(promotion.undo(last))
        return promotion.save()


def _what_to_undo(folder: Path, switch: Switch) -> tuple[PromotionRecord | None, Evidence | None]:
    """The last record and the evidence. Both are None for a bundle that was promoted, and no longer verifies."""
    try:
        bundle = verify(folder)
        last = latest_record(bundle)
        evidence = evidence_in(bundle)
    except Refused:
        if (folder / layout.FIRST_PROMOTION).is_file():
            return None, None
        raise
    if last is None or last.state == "rolled_back":
        state = f"was rolled back at {last.at}" if last else "was never promoted"
        raise Refused(f"{folder} {state}, so there is nothing to undo. No command was run.")
    if last.image != switch.digest or last.revision != switch.revision:
        raise Refused(
            f"{folder} promoted {last.image} at revision {last.revision}, and this switch file is for another. "
            "Give the one that was used, with --switch."
        )
    return last, evidence


@contextlib.contextmanager
def _only_user_of(file: SwitchFile) -> Iterator[None]:
    try:
        with files.locked(file.path, wait=False):
            yield
    except files.Busy:
        raise Refused(f"Another promotion or rollback is using {file.path}. Wait for it to end.") from None


class Promotion:
    """One promotion or one rollback in progress. What happens is written into `record`."""

    def __init__(self, folder: Path, file: SwitchFile, key: str | None, evidence: Evidence | None) -> None:
        self._folder = folder
        self._file = file
        self._switch = file.switch
        self._plan = evidence.plan if evidence else None
        self._redactor = Redactor(key)
        #: What commands printed in the promotion that is being undone, as it was stored.
        self._stored_output = ""
        self._candidate = CandidateIdentity(file.switch, evidence, self._redactor)
        self._router = Router(file, Client(file.switch.router, key))
        self._progress = Progress()
        self.record = PromotionRecord(
            state="switching",
            image=file.switch.digest,
            revision=file.switch.revision,
            switch_sha256=hashlib.sha256(file.content).hexdigest(),
        )

    async def carry_out(self, interruption: Interruption) -> None:
        """Switch and check. If anything fails once the switch has begun, roll back."""
        record = self.record
        async with self._router.client:
            try:
                record.before = await interruption.allow(self._snapshot_before_switch())
            except asyncio.CancelledError:
                raise Refused(f"{interruption.signal_name} came before the switch. Nothing was touched.") from None
            add_record(self._folder, record, self._redactor)
            try:
                record.cause = await interruption.allow(self._switch_and_check(record.before))
            except asyncio.CancelledError:
                record.cause = f"{interruption.signal_name} came during the switch."
            except Exception as error:  # whatever it was, clients must not be left on an unchecked server
                record.cause = f"{error!a}. This is a fault in markertrace; please report it."
            if record.cause:
                await self._roll_back_and_check()
            else:
                record.state = "promoted"

    async def undo(self, last: PromotionRecord | None) -> None:
        self.record.cause = "It was asked for."
        if last is None:
            self.record.notes.append("The bundle does not verify, so what served before is unknown.")
        else:
            self._stored_output = "\n".join(result.command_output for result in last.command_results())
            self.record.before = last.before
            self.record.switched = last.switched
        async with self._router.client:
            if last and last.state == "promoted":
                await self._require_no_successor()
            await self._roll_back_and_check()

    def save(self) -> PromotionRecord:
        """Add the record to the bundle. The traffic has moved by now, so a failure here is only noted."""
        try:
            add_record(self._folder, self.record, self._redactor)
        except (OSError, MarkertraceError) as error:
            self.record.notes.append(f"This could not be recorded in the bundle: {error}")
        return self.record.redacted(self._redactor)

    async def _snapshot_before_switch(self) -> RouterSnapshot:
        """Raises Refused if the checks after the switch could not show whether it worked."""
        self._progress.say("Recording what serves now")
        if problem := await self._router.access_problem():
            raise Refused(f"{problem} Nothing was touched.")
        before = await self._snapshot()
        if before.identity.problem:
            raise Refused(f"The identity command {before.identity.problem}. Nothing was touched; make it work first.")
        if self._candidate.seems_to_serve_already(before):
            raise Refused(
                "The identity command prints the candidate before the switch, so nothing could show that the "
                "switch worked. Either it serves already, or the command does not follow the router. "
                "Nothing was touched."
            )
        return before

    async def _switch_and_check(self, before: RouterSnapshot) -> str | None:
        """Returns the cause for a rollback, or None if the candidate serves well."""
        commands = each_argv(self._switch.switch)
        for number, argv in enumerate(commands, start=1):
            if not await self._run(f"switch command {number}", argv):
                return f"Switch command {number} of {len(commands)} failed."
        self._progress.say("Checking through the router")
        checks = self.record.checks
        readiness = await self._check_readiness()
        checks.append(readiness)
        if not readiness.failed:
            now = self.record.switched = await self._snapshot()
            checks.append(self._candidate.check_after_switch(before, now))
            checks.append(_check("tool call", now.tool_call_problem))
        failed = [check.name for check in checks if check.failed]
        return f"Failed through the router: {', '.join(failed)}." if failed else None

    async def _require_no_successor(self) -> None:
        """The rollback commands lead to what served before this image, and not to what served before a later one."""
        if digest := self._candidate.successor(self.record.before, await self._router.identity()):
            raise Refused(
                f"{digest} serves now, and {self._folder} did not promote it. No command was run. "
                "Roll back the later promotion first."
            )

    async def _roll_back_and_check(self) -> None:
        record = self.record
        self._progress.say("Rolling back. Ctrl-C does not interrupt this")
        # All of them, even after one fails: a switch that stopped halfway leaves some with nothing to undo.
        all_succeeded = True
        for number, argv in enumerate(each_argv(self._switch.rollback), start=1):
            if not await self._run(f"rollback command {number}", argv):
                all_succeeded = False
        readiness = await self._check_readiness()
        record.rollback_checks.append(readiness)
        if not readiness.failed:
            record.restored = await self._snapshot()
            record.rollback_checks += self._check_restored(record.restored, all_succeeded)
        any_failed = any(check.failed for check in record.rollback_checks)
        record.state = "rollback_failed" if any_failed else "rolled_back"

    def _check_restored(self, now: RouterSnapshot, commands_succeeded: bool) -> Iterator[Check]:
        before = self.record.before
        switched = self.record.switched
        yield self._candidate.check_after_rollback(before, switched, now)

        passed_before = before is not None and not before.tool_call_problem
        if now.tool_call_problem and not passed_before:
            # The old server's own fault is often the reason for the promotion.
            yield Check("tool call", "waived", f"It is not known to have passed before: {now.tool_call_problem}")
        else:
            yield _check("tool call", now.tool_call_problem)

        # An identity command may read a file that the failed command was to load.
        if not commands_succeeded and not self._candidate.replies_show_it_gone(switched, now):
            problem = "A rollback command failed, and the replies do not show that the candidate is gone."
            yield _check("commands", problem)

    async def _check_readiness(self) -> Check:
        await asyncio.sleep(min(SETTLE_S, self._switch.ready_s))
        return _check("readiness", await self._router.wait_until_ready())

    async def _snapshot(self) -> RouterSnapshot:
        snapshot = await self._router.snapshot(self._plan, self._candidate.model)
        self._redactor.learn(self._stored_output, snapshot.identity.command_output)
        return snapshot

    async def _run(self, what: str, argv: list[str]) -> bool:
        """Returns whether the command succeeded."""
        self._progress.say(f"Running {what}")
        result = await run_action(what, argv, self._switch.command_s, self._file.folder)
        self._redactor.learn(self._stored_output, result.command_output)
        self.record.commands.append(result)
        return result.problem is None


def _check(name: str, problem: str | None) -> Check:
    return Check(name, "failed", problem) if problem else Check(name, "passed", "")
