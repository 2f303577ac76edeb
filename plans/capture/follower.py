"""Follows the candidate's log, and waits for the records of our requests."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from markertrace.analyzers.logs import InMemory, ServerStart, server_starts, trace_lines
from markertrace.bundles.layout import STARTUP_LOG, TRACE_LOG
from markertrace.errors import MarkertraceError
from markertrace.format.anvil import ANVIL
from markertrace.plans.capture import logfiles
from markertrace.plans.capture.anvil_signatures import NO_SIGNATURE, AnvilSignatures
from markertrace.plans.capture.excerpt import Excerpt, SentRequest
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
_LINES_BETWEEN_PAUSES = 1000


class ExcerptLogs(NamedTuple):
    """The excerpt as the two files that a bundle has of it."""

    startup: InMemory
    trace: InMemory


class LogFollower:
    """Reads the whole log again each time it is asked, and keeps an excerpt of it."""

    def __init__(self, site: Site, journal: Journal) -> None:
        self.site = site
        self._journal = journal
        self._excerpt = Excerpt([])
        self._anvil_signatures = AnvilSignatures(journal)
        #: The numbers of the requests that need no more waiting for.
        self._waited_for: set[int] = set()
        self._read_problem: str | None = None

    def logs(self) -> ExcerptLogs:
        return _logs_of(self._excerpt)

    # The server's starts.

    async def newest_start(self, timeout_s: float = READ_S) -> ServerStart | None:
        if not self.site.has_log:
            return None
        await self._update(timeout_s)
        return _newest_start_in(self._excerpt)

    async def peek_at_newest_start(self) -> ServerStart | None:
        """As `newest_start`, but it keeps and records nothing. The log may be an earlier server's, or not exist yet."""
        with contextlib.suppress(Halt):
            return _newest_start_in(await self._read(READ_S))
        return None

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
        """Put the excerpt into the bundle, and what it lacks into the journal."""
        for log in self.logs():
            if log.content and not (self._journal.folder / log.name).exists():
                self._journal.write_or_defer(log.name, log.content)
        if count := self._excerpt.damaged_lines:
            self._journal.record_after(RunNote(f"{count} damaged lines of the log were left out."))
        for text in self._excerpt.anvil.notes():
            self._journal.record_after(RunNote(text))
        if self._is_traced:
            self._record_gaps()

    @property
    def _is_traced(self) -> bool:
        return self.site.has_log and self._journal.candidate.format is not None

    def _sent_requests(self) -> dict[int, SentRequest]:
        replies = {replied.number: replied for replied in self._journal.events_of(Replied)}
        signatures = self._anvil_signatures.by_number()
        sent = {}
        for sending in self._journal.events_of(Sending):
            replied = replies.get(sending.number)
            sent[sending.number] = SentRequest(
                sending.request_id,
                response_id=replied.response_id if replied else None,
                choices=max(replied.choices, 1) if replied else 1,
                anvil_signature=signatures.get(sending.number),
            )
        return sent

    def _gaps(self) -> dict[int, str]:
        """For each request whose trace is not whole, by its number: why."""
        ranks = self._journal.candidate.ranks or 1
        needs_signatures = self._anvil_signatures.are_needed
        gaps = {}
        for number, request in self._sent_requests().items():
            if gap := self._excerpt.gap(request, ranks):
                gaps[number] = NO_SIGNATURE if needs_signatures and not request.anvil_signature else gap
        return gaps

    def _record_gaps(self) -> None:
        analyzable = {request.number for request in self._journal.analyzable()}
        gaps = self._gaps()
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
        for earlier_reads in itertools.count():
            is_last_read = deadline.has_passed
            try:
                await self._update(deadline.seconds_left() if hurry else READ_S)
            except (Halt, OSError) as error:
                may_be_our_hurry = hurry and earlier_reads > 0
                if not may_be_our_hurry:
                    self._read_problem = f"The log could not be read after the request: {error}"
            unfinished = numbers & self._gaps().keys()
            if not unfinished or is_last_read or (hurry and deadline.seconds_left() <= pause_s):
                break
            await asyncio.sleep(deadline.seconds_left(at_most=pause_s))
            pause_s = min(pause_s * 2, 1.0)
        self._waited_for |= numbers if timeout_s >= MIN_FULL_WAIT_S else numbers - unfinished

    async def _update(self, timeout_s: float) -> None:
        try:
            excerpt = await self._read(timeout_s)
        except LogsCommandFailed as error:
            self._journal.record_after(error.result)
            raise
        excerpt.inherit(self._excerpt)
        self._excerpt = excerpt
        self._read_problem = None

    async def _read(self, timeout_s: float) -> Excerpt:
        deadline = Deadline(timeout_s)
        excerpt = Excerpt(list(self._sent_requests().values()))
        async with logfiles.log_paths(self.site, timeout_s) as paths:
            try:
                await _feed(excerpt, paths, deadline)
            except MarkertraceError as error:
                raise Halt("logs_unreadable", str(error)) from None
        return excerpt


async def _feed(excerpt: Excerpt, paths: Sequence[str], deadline: Deadline) -> None:
    for count, line in enumerate(trace_lines(paths), start=1):
        excerpt.feed(line)
        if count % _LINES_BETWEEN_PAUSES == 0:
            await asyncio.sleep(0)  # lets Ctrl-C in
            if deadline.has_passed:
                raise MarkertraceError("The log is too long to read in time. Give only its recent part.")


def _logs_of(excerpt: Excerpt) -> ExcerptLogs:
    return ExcerptLogs(InMemory(STARTUP_LOG, excerpt.startup_log()), InMemory(TRACE_LOG, excerpt.trace_log()))


def _newest_start_in(excerpt: Excerpt) -> ServerStart | None:
    starts = server_starts(InMemory(TRACE_LOG, excerpt.startup_log() + excerpt.trace_log()))
    return starts[-1] if starts else None
