"""The three ways to get a candidate, and to put things back afterwards."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import httpx

from markertrace.analyzers.logs import ServerStart
from markertrace.errors import Refused
from markertrace.format.anvil import ANVIL
from markertrace.plans.api import endpoint
from markertrace.plans.api.client import Client, base_url
from markertrace.plans.api.keys import KEY_VARIABLES, Redactor
from markertrace.plans.capture import logfiles
from markertrace.plans.capture.follower import SERVER_LOG, Trail
from markertrace.plans.recording.commands import run_command, ticks_of
from markertrace.plans.recording.events import Phase, Ran, Started, Stopped, Vacated
from markertrace.plans.recording.journal import Journal
from markertrace.plans.recording.sender import Halt
from markertrace.plans.servers import incumbent
from markertrace.plans.spec.plan import Limits
from markertrace.plans.spec.site import SwapFile, argvs
from markertrace.rehearsal.model import write_model
from markertrace.rehearsal.server import CpuServer

CPU_SERVER = "the CPU server"
#: The longest waits for a server that was told to stop, and for one whose start command failed.
SILENCE_S, AFTER_FAILED_START_S = 60.0, 15.0


class Stage(Protocol):
    async def set_up(self, journal: Journal, trail: Trail) -> None:
        """Return once the candidate answers."""

    async def put_back(self, journal: Journal) -> None:
        """Called however far `set_up` got, and safe to call again. It needs no free disk."""


class Attached:
    """A server that is running already, and is left so."""

    async def set_up(self, journal: Journal, trail: Trail) -> None:
        return

    async def put_back(self, journal: Journal) -> None:
        return


@dataclass
class OnCpu:
    """Real vLLM with the tiny model. `waiting` is called while it starts, and may raise to give up."""

    server: CpuServer
    waiting: Callable[[], None]

    async def set_up(self, journal: Journal, trail: Trail) -> None:
        journal.commit(Phase("start-candidate"))
        write_model(Path(self.server.model))

        @functools.cache
        def record_once() -> None:
            if process := self.server.process:
                journal.note(Started(CPU_SERVER, process.pid, ticks_of(process.pid)))

        def waiting() -> None:
            record_once()
            self.waiting()

        try:
            self.server.start(waiting)
        except Refused as error:
            # The log is about to go with its folder, and nobody else's requests are in it.
            journal.keep(SERVER_LOG, self.server.log.read_bytes()[-(1 << 20) :])
            message = str(error).replace(str(self.server.log), str(journal.folder / SERVER_LOG))
            raise Halt("candidate_failed", message) from None

    async def put_back(self, journal: Journal) -> None:
        self.server.stop()


@dataclass
class Swapped:
    file: SwapFile
    limits: Limits
    key: str | None
    #: Called often, with what is being waited for.
    waiting: Callable[[str], None]

    async def set_up(self, journal: Journal, trail: Trail) -> None:
        journal.commit(Phase("before"))
        await self._record_incumbent(journal)
        stale = await _start_in(trail)
        journal.commit(Phase("stop-incumbent"))
        deadline = time.monotonic() + self.limits.startup_s
        if failed := await self._run("incumbent.stop", self.file.swap.incumbent.stop, journal, deadline):
            raise _failure(failed, "The candidate was not started")
        # However the addresses are spelt, whatever answers now would be taken for the candidate.
        if await endpoint.until(self._answers, min(SILENCE_S, deadline - time.monotonic())):
            advice = "Check incumbent.stop, and that no earlier candidate is running."
            raise Halt("incumbent_still_up", f"A server answers at the candidate's address already. {advice}")
        endings = await logfiles.endings(trail.site)
        journal.commit(Phase("start-candidate"))
        try:
            if failed := await self._run("candidate.start", self.file.swap.candidate.start, journal, deadline):
                raise _failure(failed, "Nothing was sent")
            await self._wait_for_candidate(deadline)
        except Halt as halt:
            raise Halt(halt.code, f"{halt} {await self._why_it_failed(journal, trail, endings)}") from None
        if stale and await _is_still(stale, trail, endings):
            raise Halt(
                "stale_log", "The log shows no start since the swap. Check that it is the candidate's, and traced."
            )

    async def _record_incumbent(self, journal: Journal) -> None:
        async with Client(self.file.swap.incumbent.endpoint, self.key) as client:
            refused = (await client.get("/v1/models", endpoint.ASK_S)).status in endpoint.KEY_REFUSED
            before = await incumbent.observe("before", self.file, client, journal, self.limits.startup_s)
        if refused or (before.smoke and before.smoke.http_status in endpoint.KEY_REFUSED):
            advice = f"Put the right one in {KEY_VARIABLES[0]}."
            raise Halt("unauthorized", f"The incumbent refused the API key, so nothing was touched. {advice}")
        if not before.ready:
            raise Halt("incumbent_not_ready", "The incumbent does not answer, so nothing was touched. Start it first.")
        if before.identity and before.identity.problem:
            raise _failure(before.identity, "Nothing was touched")

    async def _answers(self) -> str | None:
        self.waiting("Waiting for the candidate's address to go silent")
        async with Client(self.file.swap.candidate.endpoint, self.key) as client:
            return None if await endpoint.unready(client, 5) else "A server still answers at its address."

    async def _is_alive(self) -> bool | None:
        alive = self.file.swap.candidate.alive
        return not (await run_command("alive", alive, 30, self.file.folder)).problem if alive else None

    async def _wait_for_candidate(self, deadline: float) -> None:
        async def unready() -> str | None:
            self.waiting("Waiting for the candidate to answer")
            problem = await endpoint.unready(client, min(endpoint.ASK_S, max(deadline - time.monotonic(), 0.1)))
            if problem and await self._is_alive() is False:
                raise Halt("candidate_failed", "The candidate died while starting.")
            return problem

        async with Client(self.file.swap.candidate.endpoint, self.key) as client:
            if problem := await endpoint.until(unready, deadline - time.monotonic()):
                raise Halt(
                    "candidate_failed", f"The candidate was not ready in {self.limits.startup_s:g} s ({problem})."
                )

    async def _why_it_failed(self, journal: Journal, trail: Trail, endings: list[logfiles.Ending]) -> str:
        """candidate.stop may remove the log, so its end is kept now."""
        reason, where = "", "See the server's own log."
        with contextlib.suppress(Halt):
            if tail := (await logfiles.added_since(endings, trail.site, endpoint.ASK_S)).tail:
                journal.keep(SERVER_LOG, Redactor(self.key).in_command(tail))
                where = f"The end of its log is in {SERVER_LOG}."
            start = await trail.newest_start(endpoint.ASK_S) if trail.exists else None
            reason = f"{start.reasons[0].message} " if start and start.reasons else ""
        return reason + where

    async def put_back(self, journal: Journal) -> None:
        if not journal.reached("stop-incumbent"):
            return
        seconds = self.limits.restore_s
        deadline = time.monotonic() + seconds
        # A stop that hangs gets only part of the time: the rest is the incumbent's.
        vacated = await self._stop_candidate(journal, deadline - seconds * 0.75)
        async with Client(self.file.swap.incumbent.endpoint, self.key) as client:
            await self._start_incumbent(client, journal, deadline - seconds * 0.1)
            if not vacated.in_the_way:
                await incumbent.observe("after", self.file, client, journal, deadline - time.monotonic())

    async def _stop_candidate(self, journal: Journal, deadline: float) -> Vacated:
        if not journal.reached("start-candidate"):
            return Vacated(None)
        swap = self.file.swap
        await self._run("candidate.stop", swap.candidate.stop, journal, deadline, True)
        shared = len({httpx.URL(base_url(side.endpoint)).port for side in (swap.incumbent, swap.candidate)}) == 1
        # On a later try the incumbent may be back at a shared address, where an answer then proves nothing.
        was_gone = any(not each.problem for each in journal.all(Vacated))
        again = bool(journal.all(Vacated)) or any(stop.code == "killed" for stop in journal.all(Stopped))
        ask_the_address = not (shared and (was_gone or (again and swap.candidate.alive)))

        async def lingers() -> str | None:
            problem = await self._answers() if ask_the_address else None
            return problem or ("candidate.alive still succeeds." if await self._is_alive() else None)

        problem = await endpoint.until(lingers, min(SILENCE_S, deadline - time.monotonic()))
        advice = "If that is the incumbent, stop it or give candidate.alive. Otherwise, check" if again else "Check"
        vacated = Vacated(problem and f"{problem} {advice} candidate.stop.", bool(problem and shared))
        journal.note(vacated)
        return vacated

    async def _start_incumbent(self, client: Client, journal: Journal, deadline: float) -> None:
        side, tenth = self.file.swap.incumbent, self.limits.restore_s / 10

        async def unready() -> str | None:
            self.waiting("Waiting for the incumbent to answer")
            return await endpoint.unready(client, min(endpoint.ASK_S, tenth))

        async def not_admitted() -> str | None:
            self.waiting("Waiting for the router to admit the incumbent")
            return (await run_command("admission", side.admission or [], min(30, tenth), self.file.folder)).problem

        for _ in range(2):  # the candidate may only just have let go of the GPU
            failed = await self._run("incumbent.start", side.start, journal, deadline, True)
            patience = min(AFTER_FAILED_START_S, tenth) if failed else self.limits.restore_s
            problem = await endpoint.until(unready, min(patience, deadline - time.monotonic()))
            if not (failed and problem) or time.monotonic() >= deadline:
                break
        before = incumbent.restoration_of(journal).before
        if not problem and before and before.admission and not before.admission.problem:
            await endpoint.until(not_admitted, min(patience, deadline - time.monotonic()))

    async def _run(
        self, what: str, steps: list[str | list[str]], journal: Journal, deadline: float, despite_failures: bool = False
    ) -> Ran | None:
        """Returns the first that failed."""
        failures = []
        for argv in argvs(steps):
            ran = await run_command(
                what, argv, max(deadline - time.monotonic(), 1), self.file.folder, started=journal.note
            )
            journal.note(ran)
            failures += [ran] if ran.problem else []
            if failures and not despite_failures:
                break
        return failures[0] if failures else None


def _failure(ran: Ran, consequence: str) -> Halt:
    return Halt("command_failed", f"{ran.what} {ran.problem}. {consequence}; its output is in journal.jsonl.")


async def _start_in(trail: Trail) -> ServerStart | None:
    """The newest start that the log shows. Before the candidate starts, there may be no log."""
    with contextlib.suppress(Halt):
        return await trail.peek() if trail.exists else None
    return None


async def _is_still(stale: ServerStart, trail: Trail, endings: list[logfiles.Ending]) -> bool:
    start = await _start_in(trail)
    if start is None or start.engine != stale.engine:
        return False
    # marker-trace/v1 does not name its starts, and its receipts are all alike. Only their place tells them apart.
    return not (await logfiles.added_since(endings, trail.site)).has_v1_receipt if start.format == ANVIL else True
