"""Replaces the incumbent with the candidate by the site's own commands, and brings the incumbent back."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import httpx

from markertrace.bundles.layout import SERVER_LOG
from markertrace.plans.api import endpoint
from markertrace.plans.api.client import Client, base_url, is_key_refusal
from markertrace.plans.api.endpoint import QUERY_S
from markertrace.plans.api.keys import KEY_ADVICE
from markertrace.plans.capture import logfiles
from markertrace.plans.capture.follower import LogFollower
from markertrace.plans.capture.logfiles import FileTail
from markertrace.plans.recording.commands import run_action, run_query
from markertrace.plans.recording.deadline import Deadline
from markertrace.plans.recording.events import CandidateStopped, CommandResult, Phase, RunStopped
from markertrace.plans.recording.halt import Halt
from markertrace.plans.recording.journal import Journal
from markertrace.plans.servers.incumbent import record_incumbent
from markertrace.plans.servers.restoration import restoration_of
from markertrace.plans.spec.argv import Commands, each_argv
from markertrace.plans.spec.plan import Limits
from markertrace.plans.spec.swap import Swap, SwapFile

#: The longest wait for a server that was told to stop.
SILENCE_S = 60.0
#: The longest wait for an incumbent whose start command failed.
AFTER_FAILED_START_S = 15.0
#: The candidate may only just have let go of the GPU, so a failed incumbent.start gets a second try.
MAX_START_TRIES = 2
#: By these shares of limits.restore_s, the candidate must have stopped and the incumbent started. So a stop that hangs
#: leaves time for the start, and a start that hangs leaves time to record what came of it.
STOP_SHARE, START_SHARE = 0.25, 0.9
_POLLED_COMMAND_S = 30
_POLLED_ADDRESS_S = 5


@dataclass
class SwapLifecycle:
    file: SwapFile
    limits: Limits
    key: str | None
    journal: Journal
    #: Called often, with what is being waited for.
    on_wait: Callable[[str], None]

    async def set_up(self, follower: LogFollower) -> None:
        self.journal.record_before(Phase("before"))
        await self._record_and_vet_incumbent()
        earlier_start = await follower.peek_at_newest_start()

        self.journal.record_before(Phase("stop-incumbent"))
        deadline = Deadline(self.limits.startup_s)
        await self._stop_incumbent(deadline)
        earlier_tails = await logfiles.tails(follower.site)

        self.journal.record_before(Phase("start-candidate"))
        try:
            await self._start_candidate(deadline)
        except Halt as halt:
            explanation = await self._save_why_candidate_failed(follower, earlier_tails)
            raise Halt(halt.code, f"{halt} {explanation}") from None
        if earlier_start and await follower.still_shows(earlier_start, earlier_tails):
            advice = "Check that it is the candidate's, and traced."
            raise Halt("stale_log", f"The log shows no start since the swap. {advice}")

    async def put_back(self) -> None:
        if not self.journal.reached("stop-incumbent"):
            return
        stop_by = Deadline(self.limits.restore_s * STOP_SHARE)
        start_by = Deadline(self.limits.restore_s * START_SHARE)
        finish_by = Deadline(self.limits.restore_s)
        candidate_is_in_the_way = False
        if self.journal.reached("start-candidate"):
            stopped = await self._stop_candidate(stop_by)
            self.journal.record_after(stopped)
            candidate_is_in_the_way = stopped.in_the_way
        async with Client(self._swap.incumbent.endpoint, self.key) as client:
            await self._start_incumbent(client, start_by)
            if not candidate_is_in_the_way:
                await record_incumbent("after", self.file, client, self.journal, finish_by)

    @property
    def _swap(self) -> Swap:
        return self.file.swap

    # Swapping in.

    async def _record_and_vet_incumbent(self) -> None:
        """An incumbent that cannot be checked now could not be shown to be back later, so it is left alone."""
        async with Client(self._swap.incumbent.endpoint, self.key) as client:
            key_refused = await endpoint.refuses_key(client)
            before = await record_incumbent("before", self.file, client, self.journal, Deadline(self.limits.startup_s))
        if key_refused or (before.smoke and is_key_refusal(before.smoke.http_status)):
            raise Halt("unauthorized", f"The incumbent refused the API key, so nothing was touched. {KEY_ADVICE}")
        if not before.ready:
            raise Halt("incumbent_not_ready", "The incumbent does not answer, so nothing was touched. Start it first.")
        if before.identity and before.identity.problem:
            raise _command_failed(before.identity, "Nothing was touched")

    async def _stop_incumbent(self, deadline: Deadline) -> None:
        if failure := await self._run("incumbent.stop", self._swap.incumbent.stop, deadline):
            raise _command_failed(failure, "The candidate was not started")
        # However the addresses are spelt, whatever answers now would be taken for the candidate.
        if await endpoint.poll(self._answer_at_candidates_address, deadline.seconds_left(at_most=SILENCE_S)):
            advice = "Check incumbent.stop, and that no earlier candidate is running."
            raise Halt("incumbent_still_up", f"A server answers at the candidate's address already. {advice}")

    async def _start_candidate(self, deadline: Deadline) -> None:
        if failure := await self._run("candidate.start", self._swap.candidate.start, deadline):
            raise _command_failed(failure, "Nothing was sent")

        async def readiness_problem() -> str | None:
            self.on_wait("Waiting for the candidate to answer")
            problem = await endpoint.readiness_problem(client, deadline.seconds_left(at_least=0.1, at_most=QUERY_S))
            if problem and await self._candidate_is_alive() is False:
                raise Halt("candidate_failed", "The candidate died while starting.")
            return problem

        async with Client(self._swap.candidate.endpoint, self.key) as client:
            problem = await endpoint.poll(readiness_problem, deadline.seconds_left())
        if problem:
            raise Halt("candidate_failed", f"The candidate was not ready in {self.limits.startup_s:g} s ({problem}).")

    async def _save_why_candidate_failed(self, follower: LogFollower, earlier_tails: list[FileTail]) -> str:
        """Keep the end of its log, which candidate.stop may remove. Returns what to tell the user."""
        reason = ""
        where = "See the server's own log."
        with contextlib.suppress(Halt):
            growth = await logfiles.growth_since(earlier_tails, follower.site, QUERY_S)
            if growth.printed:
                self.journal.write_or_defer(SERVER_LOG, self.journal.redactor.in_command(growth.printed))
                where = f"The end of its log is in {SERVER_LOG}."
            start = await follower.newest_start(QUERY_S)
            if start and start.reasons:
                reason = f"{start.reasons[0].message} "
        return reason + where

    # Swapping back.

    async def _stop_candidate(self, deadline: Deadline) -> CandidateStopped:
        await self._run("candidate.stop", self._swap.candidate.stop, deadline, despite_failures=True)
        ask_the_address = self._address_can_show_the_candidate()

        async def sign_of_life() -> str | None:
            if ask_the_address and (answer := await self._answer_at_candidates_address()):
                return answer
            return "candidate.alive still succeeds." if await self._candidate_is_alive() else None

        sign = await endpoint.poll(sign_of_life, deadline.seconds_left(at_most=SILENCE_S))
        if not sign:
            return CandidateStopped(problem=None)
        advice = "Check candidate.stop."
        if self._is_a_later_try():
            advice = "If that is the incumbent, stop it or give candidate.alive. Otherwise, check candidate.stop."
        return CandidateStopped(f"{sign} {advice}", in_the_way=self._share_a_port())

    def _address_can_show_the_candidate(self) -> bool:
        """On a later try, an answer at a shared port may come from an incumbent that is back already.

        The address is then left unasked, provided that something else can show that the candidate is gone.
        """
        if not self._share_a_port():
            return True
        seen_gone = any(not stopped.problem for stopped in self.journal.events_of(CandidateStopped))
        alive_can_tell = self._is_a_later_try() and self._swap.candidate.alive is not None
        return not (seen_gone or alive_can_tell)

    def _share_a_port(self) -> bool:
        incumbent = httpx.URL(base_url(self._swap.incumbent.endpoint))
        candidate = httpx.URL(base_url(self._swap.candidate.endpoint))
        return incumbent.port == candidate.port

    def _is_a_later_try(self) -> bool:
        was_killed = any(stopped.code == "killed" for stopped in self.journal.events_of(RunStopped))
        return was_killed or self.journal.first(CandidateStopped) is not None

    async def _start_incumbent(self, client: Client, deadline: Deadline) -> None:
        async def readiness_problem() -> str | None:
            self.on_wait("Waiting for the incumbent to answer")
            return await endpoint.readiness_problem(client, self._while_restoring(QUERY_S))

        for _ in range(MAX_START_TRIES):
            failure = await self._run("incumbent.start", self._swap.incumbent.start, deadline, despite_failures=True)
            patience_s = self._while_restoring(AFTER_FAILED_START_S) if failure else self.limits.restore_s
            problem = await endpoint.poll(readiness_problem, deadline.seconds_left(at_most=patience_s))
            if not problem:
                await self._wait_for_admission(deadline.seconds_left(at_most=patience_s))
                return
            if not failure or deadline.has_passed:
                return

    async def _wait_for_admission(self, timeout_s: float) -> None:
        """Wait until the router admits the incumbent, if it did so before the swap."""
        before = restoration_of(self.journal).before
        argv = self._swap.incumbent.admission
        if not (argv and before and before.admission) or before.admission.problem:
            return

        async def admission_problem() -> str | None:
            self.on_wait("Waiting for the router to admit the incumbent")
            result = await run_query("admission", argv, self._while_restoring(_POLLED_COMMAND_S), self.file.folder)
            return result.problem

        await endpoint.poll(admission_problem, timeout_s)

    def _while_restoring(self, timeout_s: float) -> float:
        """No single wait may take more than a tenth of the time for the restoration."""
        return min(timeout_s, self.limits.restore_s / 10)

    # Both ways.

    async def _answer_at_candidates_address(self) -> str | None:
        self.on_wait("Waiting for the candidate's address to go silent")
        async with Client(self._swap.candidate.endpoint, self.key) as client:
            is_silent = await endpoint.readiness_problem(client, _POLLED_ADDRESS_S)
        return None if is_silent else "A server still answers at its address."

    async def _candidate_is_alive(self) -> bool | None:
        """None if the swap file has no candidate.alive."""
        argv = self._swap.candidate.alive
        if not argv:
            return None
        result = await run_query("alive", argv, _POLLED_COMMAND_S, self.file.folder)
        return not result.problem

    async def _run(
        self, what: str, commands: Commands, deadline: Deadline, *, despite_failures: bool = False
    ) -> CommandResult | None:
        """Run the commands in turn, and return the first that failed."""
        first_failure = None
        for argv in each_argv(commands):
            timeout_s = deadline.seconds_left(at_least=1)
            result = await run_action(what, argv, timeout_s, self.file.folder, on_start=self.journal.record_after)
            self.journal.record_after(result)
            if result.problem and first_failure is None:
                first_failure = result
            if first_failure and not despite_failures:
                break
        return first_failure


def _command_failed(result: CommandResult, consequence: str) -> Halt:
    return Halt("command_failed", f"{result.what} {result.problem}. {consequence}; its output is in journal.jsonl.")
