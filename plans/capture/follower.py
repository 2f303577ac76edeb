"""Follows the candidate's log, and waits for the records of our requests."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from markertrace.analyzers.logs import InMemory, ServerStart, server_starts
from markertrace.bundles.layout import STARTUP_LOG, TRACE_LOG
from markertrace.format.anvil import ANVIL
from markertrace.plans.capture import logfiles
from markertrace.plans.capture.anvil_signatures import NO_SIGNATURE, AnvilSignatures
from markertrace.plans.capture.excerpt import Excerpt
from markertrace.plans.capture.intake import Intake
from markertrace.plans.capture.logfiles import READ_S, FileTail, LogsCommandFailed
from markertrace.plans.recording.deadline import Deadline
from markertrace.plans.recording.events import Replied, RunNote, Sending, TraceGap
from markertrace.plans.recording.halt import Halt
from markertrace.plans.recording.journal import Journal
from markertrace.plans.recording.sender import Exchange
from markertrace.plans.spec.site import Site

#: The longest wait for the records of a request that failed, and before a server is stopped.
AFTER_FAILURE_S = 5.0
#: A worker writes a request's end about a second late, and SIGTERM kills it with that unwritten. A wait that was
#: shorter than this is therefore made up for before the server is stopped.
MIN_FULL_WAIT_S = 3.0


class ExcerptLogs(NamedTuple):
    """The excerpt as the two files that a bundle has of it."""

    startup: InMemory
    trace: InMemory


class LogFollower:
    """Keeps an excerpt of the log. Several tasks may wait at once, and while other requests are in flight."""

    def __init__(self, site: Site, journal: Journal) -> None:
        self.site = site
        self._journal = journal
        self._intake = Intake(site, journal)
        self._excerpt = self._intake.excerpt
        self._reading = asyncio.Lock()
        self._anvil_signatures = AnvilSignatures(journal)
        #: The numbers of the requests that need no more waiting for.
        self._waited_for: set[int] = set()
        self._read_problem: str | None = None

    def logs(self, only: Sequence[Exchange] | None = None) -> ExcerptLogs:
        """With `only`, it holds what is needed to judge those exchanges, however many others there were."""
        requests = self._intake.requests()
        wanted = None if only is None else [requests[exchange.sending.number] for exchange in only]
        startup = InMemory(STARTUP_LOG, self._excerpt.startup_log())
        return ExcerptLogs(startup, InMemory(TRACE_LOG, self._excerpt.trace_log(wanted)))

    # The server's starts.

    async def newest_start(self, timeout_s: float = READ_S) -> ServerStart | None:
        """It reads the whole log. So after a run's last inspection, the excerpt has even what was changed in place."""
        if not self.site.has_log:
            return None
        async with self._reading:
            self._intake.rewind()
            await self._update(timeout_s)
        return _newest_start_in(self._excerpt)

    async def peek_at_newest_start(self) -> ServerStart | None:
        """As `newest_start`, but it keeps and records nothing. The log may be an earlier server's, or not exist yet."""
        intake = Intake(self.site, self._journal)
        try:
            await intake.read(READ_S)
        except Halt:
            return None
        finally:
            intake.close()
        return _newest_start_in(intake.excerpt)

    def identity_of(self, start: ServerStart | None) -> Hashable:
        """A value that a restart changes. marker-trace/v1 does not name its starts, but each adds a selftest."""
        engine = start.engine if start else None
        return engine, self._excerpt.anvil.selftest_count

    async def still_shows(self, earlier_start: ServerStart, earlier_tails: list[FileTail]) -> bool:
        """Whether no server has started since the log had these tails."""
        start = await self.peek_at_newest_start()
        if start is None or start.engine != earlier_start.engine:
            return False
        if start.format != ANVIL:
            return True
        # Its selftest receipts are all alike, so only their place in the log tells them apart.
        growth = await logfiles.growth_since(earlier_tails, self.site)
        return not growth.has_anvil_selftest

    # Our requests.

    def before_sending(self) -> None:
        self._anvil_signatures.take_checkpoint(self._excerpt.anvil.start_lines)

    async def wait_for(self, exchanges: Sequence[Exchange], timeout_s: float) -> None:
        """Wait until every rank has ended these requests. If one of them failed, the wait is short."""
        if not self.site.has_log:
            return
        any_failed = any(exchange.replied.problem for exchange in exchanges)
        if any_failed:
            timeout_s = min(timeout_s, AFTER_FAILURE_S)
        numbers = {exchange.sending.number for exchange in exchanges}
        await self._wait_for_ends(numbers, timeout_s, hurry=any_failed)

    async def catch_up(self) -> None:
        """Before a server is stopped, wait for the requests that got no wait, or too short a one."""
        numbers = {sending.number for sending in self._journal.events_of(Sending)} - self._waited_for
        if not numbers or not self._is_traced:
            return
        if self._anvil_signatures.lost_checkpoints:
            await self._update(READ_S)
            self._anvil_signatures.recover_checkpoints(self._excerpt.anvil.start_lines)
        answered = {replied.number for replied in self._journal.events_of(Replied) if not replied.problem}
        await self._wait_for_ends(numbers, AFTER_FAILURE_S, hurry=answered.isdisjoint(numbers))

    def save(self) -> None:
        """Put the excerpt into the bundle, and what it lacks into the journal. The log's files are closed."""
        self._intake.close()
        for log in self.logs():
            if log.content and not (self._journal.folder / log.name).exists():
                self._journal.write_or_defer(log.name, log.content)
        if count := self._intake.damaged_lines:
            self._journal.record_after(RunNote(f"{count} damaged lines of the log were left out."))
        for text in self._excerpt.anvil.notes():
            self._journal.record_after(RunNote(text))
        if self._is_traced:
            self._record_gaps()

    @property
    def _is_traced(self) -> bool:
        return self.site.has_log and self._journal.candidate.format is not None

    def _gaps(self, numbers: Iterable[int]) -> dict[int, str]:
        """For each of these requests whose trace is not whole: why."""
        ranks = self._journal.candidate.ranks or 1
        requests = self._intake.requests()
        signatures = self._anvil_signatures.by_number()
        gaps = {}
        for number in numbers:
            if number in signatures:
                gap = self._excerpt.anvil.gap(signatures[number], ranks)
            elif (gap := self._excerpt.gap(requests[number], ranks)) and self._anvil_signatures.are_needed:
                gap = NO_SIGNATURE
            if gap:
                gaps[number] = gap
        return gaps

    def _record_gaps(self) -> None:
        analyzable = {request.number for request in self._journal.analyzable()}
        gaps = self._gaps(self._intake.requests())
        for number in sorted(gaps.keys() & analyzable):
            self._journal.record_after(TraceGap(number, self._read_problem or gaps[number]))
        if others := len(gaps.keys() - analyzable):
            text = self._read_problem or f"Requests without a whole trace in the log: {others}."
            self._journal.record_after(RunNote(text))

    async def _wait_for_ends(self, numbers: set[int], timeout_s: float, *, hurry: bool) -> None:
        """Read the log again and again, until these requests have ended in it or the time is up.

        In a hurry, the time limit cuts a read short too. Otherwise every read may finish, and one more begins once the
        time is up, so that a slow logs command loses nothing.
        """
        deadline = Deadline(timeout_s)
        pause_s = 0.05
        unfinished = numbers
        for earlier_reads in itertools.count():
            is_last_read = deadline.has_passed
            async with self._reading:
                read_s = deadline.seconds_left() if hurry else READ_S
                await self._try_update(read_s, may_be_our_hurry=hurry and earlier_reads > 0)
            unfinished = set(self._gaps(unfinished))
            if not unfinished or is_last_read or (hurry and deadline.seconds_left() <= pause_s):
                break
            await asyncio.sleep(deadline.seconds_left(at_most=pause_s))
            pause_s = min(pause_s * 2, 1.0)
        self._waited_for |= numbers if timeout_s >= MIN_FULL_WAIT_S else numbers - unfinished

    async def _try_update(self, timeout_s: float, *, may_be_our_hurry: bool) -> None:
        try:
            await self._update(timeout_s)
        except (Halt, OSError) as error:
            if not may_be_our_hurry:
                self._read_problem = f"The log could not be read after the request: {error}"

    async def _update(self, timeout_s: float) -> None:
        try:
            await self._intake.read(timeout_s, list(self._anvil_signatures.by_number().values()))
        except LogsCommandFailed as error:
            self._journal.record_after(error.result)
            raise
        self._read_problem = None


def _newest_start_in(excerpt: Excerpt) -> ServerStart | None:
    starts = server_starts(InMemory(TRACE_LOG, excerpt.startup_log() + excerpt.trace_log()))
    return starts[-1] if starts else None
