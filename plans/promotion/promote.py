"""Switches a router to a qualified image with the site's own commands, and back again."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import hashlib
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from markertrace.bundles.manifest import require_folder
from markertrace.bundles.verify import verify
from markertrace.errors import MarkertraceError, Refused
from markertrace.plans.api.client import Client
from markertrace.plans.api.keys import Redactor
from markertrace.plans.promotion import record as promotion_record
from markertrace.plans.promotion.evidence import Evidence, caveats, evidence_in, objections
from markertrace.plans.promotion.record import Record
from markertrace.plans.promotion.router import Router, Sighting, verdict
from markertrace.plans.promotion.switch import DIGEST, SwitchFile
from markertrace.plans.recording.commands import run_command
from markertrace.plans.recording.events import Check
from markertrace.plans.recording.interruption import Interruption
from markertrace.plans.recording.progress import Progress

#: `nginx -s reload` and its like return before the last request has gone to the old server.
SETTLE_S = 2.0
_COMMAND_ALONE = "The two servers' replies look alike, so this rests on the identity command alone."


def cleared(folder: Path, file: SwitchFile) -> Evidence:
    """Raises Refused, with every reason, unless the bundle clears what the file would promote."""
    bundle, switch = verify(folder), file.switch
    evidence = evidence_in(bundle)
    if found := objections(evidence, switch):
        raise Refused(f"{folder} does not clear this promotion:" + "".join(f"\n  {o.code}: {o.message}" for o in found))
    file.require_programs(switch=switch.forward, rollback=switch.back, identity=[switch.identity])
    if (last := promotion_record.latest(bundle)) and last.state != "rolled_back":
        state = "is promoted already" if last.state == "promoted" else "has a switch that was left half done"
        raise Refused(f"{folder} {state}, since {last.at}. To go back: markertrace rollback {folder}")
    return evidence


def steps(file: SwitchFile, evidence: Evidence) -> Iterator[str]:
    switch = file.switch
    yield f"Every gate passed on {switch.digest} at revision {switch.revision}."
    yield from caveats(evidence)
    yield f"1. Check the key at {switch.router}, and record what serves now: {shlex.join(switch.identity)}"
    yield f"2. Switch, in {file.path.parent}:"
    yield from (f"     {shlex.join(argv)}" for argv in switch.forward)
    yield f"3. Through the router, check readiness (within {switch.ready_s:g} s), identity and a tool call."
    yield "4. If any of that fails, roll back:"
    yield from (f"     {shlex.join(argv)}" for argv in switch.back)


def promote(folder: Path, file: SwitchFile, key: str | None) -> Record:
    with _alone(file), Interruption() as interruption:
        evidence = cleared(folder, file)
        change = _Change(folder, file, key, evidence)
        change.record.notes += caveats(evidence)
        asyncio.run(change.promote(evidence, interruption))
        return change.keep()


def roll_back(folder: Path, file: SwitchFile, key: str | None) -> Record:
    """The way back must stay open in an emergency, so a damaged bundle or a wrong key does not bar it."""
    require_folder(folder)
    if not file.switch.back:
        raise Refused(f"{file.path} declares no rollback. Add the commands that undo the switch.")
    with _alone(file), Interruption():
        change = _Change(folder, file, key)
        try:
            bundle = verify(folder)
            last, change.evidence = promotion_record.latest(bundle), evidence_in(bundle)
        except Refused:
            if not (folder / promotion_record.FIRST).is_file():
                raise
            change.record.notes.append("The bundle does not verify, so what served before is unknown.")
        else:
            _require_promoted(folder, last, change.record)
            if last:
                change.record.before, change.record.switched = last.before, last.switched
                # An earlier version stored short keys, and the identity is compared with a redacted one.
                for seen in filter(None, (last.before, last.switched)):
                    seen.identity = seen.identity.redacted(change.redactor)
                if last.state == "promoted":
                    asyncio.run(change.require_no_successor())
        asyncio.run(change.roll_back())
        return change.keep()


def _require_promoted(folder: Path, last: Record | None, wanted: Record) -> None:
    if last is None or last.state == "rolled_back":
        state = f"was rolled back at {last.at}" if last else "was never promoted"
        raise Refused(f"{folder} {state}, so there is nothing to undo. No command was run.")
    if last.image != wanted.image or last.revision != wanted.revision:
        raise Refused(
            f"{folder} promoted {last.image} at revision {last.revision}, and this switch file is for another. "
            "Give the one that was used, with --switch."
        )


@contextlib.contextmanager
def _alone(file: SwitchFile) -> Iterator[None]:
    with file.path.open("rb") as held:
        try:
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Refused(f"Another promotion or rollback is using {file.path}. Wait for it to end.") from None
        yield


def _differ(one: str, other: str) -> bool:
    return bool(one and other and one != other)


def _tells_apart(one: Sighting, other: Sighting) -> bool:
    """By what the router itself returned, with no help from the identity command."""
    listed = bool(one.models and other.models and one.models != other.models)
    return (
        listed
        or _differ(one.system_fingerprint, other.system_fingerprint)
        or _differ(one.answered_by, other.answered_by)
    )


@dataclass
class _Change:
    folder: Path
    file: SwitchFile
    key: str | None
    evidence: Evidence | None = None
    progress: Progress = field(default_factory=Progress)

    def __post_init__(self) -> None:
        switch, digest = self.file.switch, hashlib.sha256(self.file.content).hexdigest()
        self.record = Record(state="switching", image=switch.digest, revision=switch.revision, switch_sha256=digest)
        self.redactor = Redactor(self.key)
        self.router = Router(self.file, Client(switch.router, self.key), self.redactor)

    @property
    def model(self) -> str | None:
        return self.file.switch.model or (self.evidence.candidate.model if self.evidence else None)

    async def _sight(self) -> Sighting:
        return await self.router.sight(self.evidence.plan if self.evidence else None, self.model)

    async def promote(self, evidence: Evidence, interruption: Interruption) -> None:
        record = self.record
        async with self.router.client:
            try:
                await interruption.allow(self._record_the_incumbent(evidence))
            except asyncio.CancelledError:
                raise Refused(f"{interruption.name} came before the switch. Nothing was touched.") from None
            promotion_record.add(self.folder, record, self.redactor)
            try:
                await interruption.allow(self._switch(evidence))
            except asyncio.CancelledError:
                record.cause = f"{interruption.name} came during the switch."
            except Exception as error:  # whatever it was, clients must not be left on an unchecked server
                record.cause = f"{error!a}. This is a fault in markertrace; please report it."
            if record.cause:
                await self._go_back()
            else:
                record.state = "promoted"

    async def require_no_successor(self) -> None:
        """These commands lead to what served before this image, and not to what served before a later one."""
        now, before = await self.router.identity(), self.record.before
        digests = set() if now.problem else set(DIGEST.findall(now.command_output))
        known = {self.file.switch.digest, *DIGEST.findall(before.identity.command_output if before else "")}
        if digests and digests.isdisjoint(known):
            raise Refused(
                f"{min(digests)} serves now, and {self.folder} did not promote it. No command was run. "
                "Roll back the later promotion first."
            )

    async def roll_back(self) -> None:
        self.record.cause = "It was asked for."
        async with self.router.client:
            await self._go_back()

    def keep(self) -> Record:
        try:
            promotion_record.add(self.folder, self.record, self.redactor)
        except (OSError, MarkertraceError) as error:
            self.record.notes.append(f"This could not be recorded in the bundle: {error}")
        return self.record

    async def _record_the_incumbent(self, evidence: Evidence) -> None:
        self.progress.say("Recording what serves now")
        if problem := await self.router.shut_out():
            raise Refused(f"{problem} Nothing was touched.")
        self.record.before = before = await self._sight()
        if before.identity.problem:
            raise Refused(f"The identity command {before.identity.problem}. Nothing was touched; make it work first.")
        switch = self.file.switch
        # The same image with other flags is a real change, which the fingerprint can confirm.
        other_flags = _differ(before.system_fingerprint, evidence.fingerprint)
        if before.shows(switch.digest) and before.shows(switch.revision) and not other_flags:
            raise Refused(
                "The identity command prints the candidate before the switch, so nothing could show that the "
                "switch worked. Either it serves already, or the command does not follow the router. "
                "Nothing was touched."
            )

    async def _switch(self, evidence: Evidence) -> None:
        record, switch = self.record, self.file.switch
        for number, argv in enumerate(switch.forward, start=1):
            if not await self._run(f"switch command {number}", argv):
                record.cause = f"Switch command {number} of {len(switch.forward)} failed."
                return
        self.progress.say("Checking through the router")
        await asyncio.sleep(min(SETTLE_S, switch.ready_s))
        record.checks.append(await self.router.ready())
        if record.checks[-1].status == "passed":
            record.switched = now = await self._sight()
            record.checks += [self._is_the_candidate(now, evidence), verdict("tool call", now.tool_call_problem)]
        if failed := [check.name for check in record.checks if check.status == "failed"]:
            record.cause = f"Failed through the router: {', '.join(failed)}."

    def _is_the_candidate(self, now: Sighting, evidence: Evidence) -> Check:
        switch, model, qualified = self.file.switch, self.model, evidence.fingerprint
        if now.identity.problem:
            return verdict("identity", f"The identity command {now.identity.problem}.")
        if absent := [text for text in (switch.digest, switch.revision) if not now.shows(text)]:
            return verdict("identity", f"The identity command does not print {' or '.join(absent)}.")
        if model not in now.models:
            return verdict("identity", f"The router lists {', '.join(now.models) or 'no model'}, not {model}.")
        if now.answered_by not in ("", model, evidence.candidate.model):
            return verdict("identity", f"A request for {model} was answered by {now.answered_by}.")
        if _differ(now.system_fingerprint, qualified):
            found = f"Replies have the system_fingerprint {now.system_fingerprint}, and {qualified} was qualified"
            # It also covers flags that may rightly differ, so only the incumbent's own is taken as proof.
            if self.record.before and now.system_fingerprint == self.record.before.system_fingerprint:
                return verdict("identity", f"{found}: the router still sends to the old server.")
            return Check("identity", "passed", f"{found}: check that the server's flags are the same.")
        if self.record.before and not _tells_apart(self.record.before, now):
            return Check("identity", "passed", _COMMAND_ALONE)
        return verdict("identity", None)

    async def _go_back(self) -> None:
        record, switch = self.record, self.file.switch
        self.progress.say("Rolling back. Ctrl-C does not interrupt this")
        # All of them, even after one fails: a switch that stopped halfway leaves some with nothing to undo.
        ran = [await self._run(f"rollback command {number}", argv) for number, argv in enumerate(switch.back, start=1)]
        await asyncio.sleep(min(SETTLE_S, switch.ready_s))
        record.rollback_checks.append(await self.router.ready())
        if record.rollback_checks[-1].status == "passed":
            record.restored = await self._sight()
            record.rollback_checks += self._is_as_before(record.restored)
            # An identity command may read a file that the failed command was to load.
            if not all(ran) and not self._is_not_the_candidate(record.restored):
                problem = "A rollback command failed, and the replies do not show that the candidate is gone."
                record.rollback_checks.append(verdict("commands", problem))
        failed = any(check.status == "failed" for check in record.rollback_checks)
        record.state = "rollback_failed" if failed else "rolled_back"

    def _is_not_the_candidate(self, now: Sighting) -> bool:
        switched, evidence = self.record.switched, self.evidence
        if switched and switched.answered_by:
            return _tells_apart(now, switched)
        return evidence is not None and (
            _differ(now.system_fingerprint, evidence.fingerprint) or bool(now.models and self.model not in now.models)
        )

    def _is_as_before(self, now: Sighting) -> Iterator[Check]:
        before, switched, switch = self.record.before, self.record.switched, self.file.switch
        if before is None:
            still = now.identity.problem or (now.shows(switch.digest) and now.shows(switch.revision))
            yield verdict(
                "identity", "The identity command does not show that the candidate is gone." if still else None
            )
        elif now.identity.problem or now.identity.command_output != before.identity.command_output:
            yield verdict("identity", "The identity command does not print what it did before the switch.")
        elif before.models and now.models != before.models:
            yield verdict("identity", f"The router lists {now.models}, and before the switch {before.models}.")
        elif switched and before.system_fingerprint != now.system_fingerprint == switched.system_fingerprint != "":
            yield verdict("identity", "By its replies' system_fingerprint, the router still sends to the candidate.")
        elif not self._is_not_the_candidate(now):
            yield Check("identity", "passed", _COMMAND_ALONE)
        else:
            yield verdict("identity", None)
        if now.tool_call_problem and (before is None or before.tool_call_problem):
            # The old server's own fault is often the reason for the promotion.
            yield Check("tool call", "waived", f"It is not known to have passed before: {now.tool_call_problem}")
        else:
            yield verdict("tool call", now.tool_call_problem)

    async def _run(self, what: str, argv: list[str]) -> bool:
        self.progress.say(f"Running {what}")
        seconds, folder = self.file.switch.command_s, self.file.path.parent
        ran = await run_command(what, argv, seconds, folder, started=lambda _: None)
        self.record.commands.append(ran.redacted(self.redactor))
        return ran.problem is None
