"""Brings an excerpt up to date with the journal's requests and the log's new lines."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from markertrace.analyzers.logs import trace_lines
from markertrace.errors import MarkertraceError
from markertrace.format import records
from markertrace.plans.capture import logfiles
from markertrace.plans.capture.anvil_excerpt import AnvilExcerpt, AnvilSignature
from markertrace.plans.capture.excerpt import Excerpt, SentRequest
from markertrace.plans.capture.reader import Batch, LogReader
from markertrace.plans.recording.deadline import Deadline
from markertrace.plans.recording.events import Replied, Sending
from markertrace.plans.recording.halt import Halt
from markertrace.plans.recording.journal import Journal
from markertrace.plans.spec.site import Site

_LINES_BETWEEN_PAUSES = 1000


class Intake:
    """Our own format is read from where the last read ended. marker-trace/v1 is read whole, as it goes by order."""

    def __init__(self, site: Site, journal: Journal) -> None:
        self._site = site
        self._journal = journal
        self._reader = LogReader()
        self.excerpt = Excerpt()
        self._requests: dict[int, SentRequest] = {}
        self._events_seen = 0
        #: How many a killed run had sent. They will get no reply.
        self._earlier_requests = journal.count(Sending)
        self._has_unread_anvil_lines = False
        #: Hashes, so that a line which is read twice counts once.
        self._damaged: set[int] = set()
        self._cut_lines = 0

    @property
    def damaged_lines(self) -> int:
        return len(self._damaged) + self._cut_lines + self.excerpt.anvil.damaged_lines

    def requests(self) -> dict[int, SentRequest]:
        """All that the journal has, by their numbers."""
        self._note_requests()
        return self._requests

    def rewind(self) -> None:
        """The next read begins at the log's start, and adds to the same excerpt."""
        self._reader.rewind()
        self._damaged.clear()
        self.excerpt.unclaimed.needs_earlier_lines = False

    def close(self) -> None:
        self._reader.close()

    async def read(self, timeout_s: float, anvil_signatures: Sequence[AnvilSignature] = ()) -> None:
        """One at a time. Raises Halt if the log cannot be read."""
        deadline = Deadline(timeout_s)
        try:
            async with logfiles.printed_log(self._site, timeout_s) as printed:
                await self._read_new_lines(printed, deadline)
                if self._has_unread_anvil_lines or anvil_signatures:
                    await self._read_anvil_lines(printed, anvil_signatures, deadline)
        except Halt:
            raise
        except MarkertraceError as error:
            raise Halt("logs_unreadable", str(error)) from None

    async def _read_new_lines(self, printed: str | None, deadline: Deadline) -> None:
        self._note_requests()
        if self.excerpt.unclaimed.needs_earlier_lines:
            self.rewind()
        self._cut_lines = 0
        lines_since_pause = 0
        for batch in self._reader.new_lines(self._site.logs, printed):
            self._note_requests()  # more may have been sent during a pause
            self._take(batch)
            lines_since_pause += len(batch.lines)
            if lines_since_pause >= _LINES_BETWEEN_PAUSES:
                lines_since_pause = 0
                await _pause(deadline)

    def _take(self, batch: Batch) -> None:
        for line in batch.lines:
            if not line.startswith(records.SENTINEL):
                self._has_unread_anvil_lines = True
            elif not self.excerpt.feed(line):
                self._note_damage(line, batch)

    def _note_damage(self, line: bytes, batch: Batch) -> None:
        if batch.may_be_cut:
            self._cut_lines += 1
        else:
            self._damaged.add(hash(line))

    async def _read_anvil_lines(
        self, printed: str | None, signatures: Sequence[AnvilSignature], deadline: Deadline
    ) -> None:
        anvil = AnvilExcerpt(signatures)
        for count, line in enumerate(trace_lines(logfiles.log_paths(self._site, printed)), start=1):
            if not line.startswith(records.SENTINEL):
                anvil.feed(line)
            if count % _LINES_BETWEEN_PAUSES == 0:
                await _pause(deadline)
        anvil.inherit(self.excerpt.anvil)
        self.excerpt.anvil = anvil
        self._has_unread_anvil_lines = False

    def _note_requests(self) -> None:
        for event in self._journal.events[self._events_seen :]:
            if isinstance(event, Sending):
                self._expect(event.number, SentRequest(event.request_id))
                if event.number > self._earlier_requests:
                    self.excerpt.unclaimed.sent(event.number)
            elif isinstance(event, Replied):
                request_id = self._requests[event.number].request_id
                self._expect(event.number, SentRequest(request_id, event.response_id, max(event.choices, 1)))
                self.excerpt.unclaimed.replied(event.number)
        self._events_seen = len(self._journal.events)

    def _expect(self, number: int, request: SentRequest) -> None:
        self._requests[number] = request
        self.excerpt.expect(request)


async def _pause(deadline: Deadline) -> None:
    await asyncio.sleep(0)  # lets replies and Ctrl-C in
    if deadline.has_passed:
        raise MarkertraceError("The log is too long to read in time. Give only its recent part.")
