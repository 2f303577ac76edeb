"""The three ways to get a candidate, and to put things back afterwards."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from markertrace.errors import Refused
from markertrace.plans import endpoint, incumbent
from markertrace.plans.client import Client, base_url
from markertrace.plans.commands import run_command, ticks_of
from markertrace.plans.events import Phase, Ran, Started
from markertrace.plans.journal import Journal
from markertrace.plans.plan import Limits
from markertrace.plans.sender import Halt
from markertrace.plans.site import SwapFile, argvs
from markertrace.plans.trail import Trail
from markertrace.rehearsal.model import write_model
from markertrace.rehearsal.server import CpuServer

CPU_SERVER = "the CPU server"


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
            journal.keep("logs/server.log", self.server.log.read_bytes()[-(1 << 20) :])
            message = str(error).replace(str(self.server.log), str(journal.folder / "logs/server.log"))
            raise Halt("candidate_failed", message) from None

    async def put_back(self, journal: Journal) -> None:
        self.server.stop()


@dataclass
class Swapped:
    file: SwapFile
    limits: Limits
    key: str | None

    async def set_up(self, journal: Journal, trail: Trail) -> None:
        old, new = self.file.swap.incumbent, self.file.swap.candidate
        journal.commit(Phase("before"))
        async with Client(old.endpoint, self.key) as client:
            before = await incumbent.observe("before", self.file, client, journal, self.limits.startup_s)
            if not before.ready:
                raise Halt(
                    "incumbent_not_ready", "The incumbent does not answer, so nothing was touched. Start it first."
                )
            if before.identity and before.identity.problem:
                raise _failure(before.identity, "Nothing was touched")
            stale = await _engine_in(trail)
            journal.commit(Phase("stop-incumbent"))
            deadline = time.monotonic() + self.limits.startup_s
            if failed := await self._run("incumbent.stop", old.stop, journal, deadline):
                raise _failure(failed, "The candidate was not started")
            if base_url(old.endpoint) == base_url(new.endpoint):
                await _require_silence(client, min(60, deadline - time.monotonic()))
        journal.commit(Phase("start-candidate"))
        if failed := await self._run("candidate.start", new.start, journal, deadline):
            raise _failure(failed, "Nothing was sent")
        await self._wait_for_candidate(trail, deadline)
        if stale and await _engine_in(trail) == stale:
            raise Halt(
                "stale_log", "The log shows no start since the swap. Check that it is the candidate's, and traced."
            )

    async def _wait_for_candidate(self, trail: Trail, deadline: float) -> None:
        side = self.file.swap.candidate

        async def unready() -> str | None:
            problem = await endpoint.unready(client, min(endpoint.ASK_S, max(deadline - time.monotonic(), 0.1)))
            if problem and side.alive and (await run_command("alive", side.alive, 30, self.file.folder)).problem:
                raise Halt("candidate_failed", f"The candidate died while starting. {await _why_it_failed(trail)}")
            return problem

        async with Client(side.endpoint, self.key) as client:
            if problem := await endpoint.until(unready, deadline - time.monotonic()):
                late = f"The candidate was not ready in {self.limits.startup_s:g} s ({problem})."
                raise Halt("candidate_failed", f"{late} {await _why_it_failed(trail)}")

    async def put_back(self, journal: Journal) -> None:
        if not journal.reached("stop-incumbent"):
            return
        old, seconds = self.file.swap.incumbent, self.limits.restore_s
        deadline = time.monotonic() + seconds
        if journal.reached("start-candidate"):
            # A stop that hangs gets only part of the time: the rest is the incumbent's.
            await self._run("candidate.stop", self.file.swap.candidate.stop, journal, deadline - seconds * 0.75, True)
        await self._run("incumbent.start", old.start, journal, deadline - seconds * 0.1, True)

        async def unready() -> str | None:
            return await endpoint.unready(client, min(endpoint.ASK_S, seconds / 10))

        async def not_admitted() -> str | None:
            return (
                await run_command("admission", old.admission or [], min(30, seconds / 10), self.file.folder)
            ).problem

        before = incumbent.restoration_of(journal).before
        async with Client(old.endpoint, self.key) as client:
            problem = await endpoint.until(unready, deadline - seconds * 0.1 - time.monotonic())
            if not problem and before and before.admission and not before.admission.problem:
                await endpoint.until(not_admitted, deadline - seconds * 0.1 - time.monotonic())
            await incumbent.observe("after", self.file, client, journal, deadline - time.monotonic())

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


async def _require_silence(client: Client, seconds: float) -> None:
    """On a shared address, an incumbent that lingers would be taken for the candidate."""

    async def still_there() -> str | None:
        return None if await endpoint.unready(client, 2) else "it answers"

    if await endpoint.until(still_there, seconds):
        raise Halt("incumbent_still_up", "The incumbent still answers after incumbent.stop. Check that command.")


async def _engine_in(trail: Trail) -> str | None:
    """The newest start that the log names. Before the candidate starts, there may be no log."""
    with contextlib.suppress(Halt):
        start = await trail.peek() if trail.exists else None
        return start.engine if start and start.headers else None
    return None


async def _why_it_failed(trail: Trail) -> str:
    with contextlib.suppress(Halt):
        start = await trail.newest_start(10) if trail.exists else None
        if start and start.reasons:
            return start.reasons[0].message
    return "See the server's own log."
