"""Follows the candidate's log, and waits for the records of our requests."""

from __future__ import annotations

import asyncio
import hashlib
import itertools
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from markertrace.analyzers.logs import ServerStart, server_starts, trace_lines
from markertrace.bundles.manifest import read_index
from markertrace.errors import MarkertraceError
from markertrace.format.anvil import ANVIL
from markertrace.plans.api.client import Reply
from markertrace.plans.capture.anvil_excerpt import Likeness
from markertrace.plans.capture.excerpt import Excerpt, Ours
from markertrace.plans.capture.logfiles import READ_S, CommandFailed, log_paths
from markertrace.plans.recording.events import Marked, Noted, Replied, Seen, Sending, Untraced
from markertrace.plans.recording.journal import Journal
from markertrace.plans.recording.sender import Exchange, Halt
from markertrace.plans.spec.site import Site

TRACE_LOG, STARTUP_LOG, SERVER_LOG = "logs/trace.log", "logs/startup.log", "logs/server.log"
AFTER_FAILURE_S = 5.0
#: A worker writes a request's end about a second late, and SIGTERM kills it with that unwritten.
FLUSH_S = 3.0
_NOTHING_TO_GO_BY = (
    "marker-trace/v1 has no ids, and either the reply has no prompt_token_ids or the log was rotated after a kill."
)


class Trail:
    def __init__(self, site: Site, journal: Journal, quiet: bool = False) -> None:
        self.site, self._journal, self._quiet = site, journal, quiet
        self._marks: dict[int, Counter[bytes]] = {}
        self._known: dict[int, Likeness | None] = {}
        self._awaited: set[int] = set()
        self._unreadable: str | None = None
        self.excerpt = Excerpt([])

    @property
    def exists(self) -> bool:
        return bool(self.site.logs or self.site.logs_command)

    async def newest_start(self, deadline_s: float = READ_S) -> ServerStart | None:
        await self._read(deadline_s)
        with tempfile.NamedTemporaryFile(prefix="markertrace-") as file:
            file.write(self.excerpt.startup_log() + self.excerpt.trace_log())
            file.flush()
            starts = server_starts([file.name])
        return starts[-1] if starts else None

    async def peek(self) -> ServerStart | None:
        """As `newest_start`, but keeps nothing: this may still be the log of an earlier server."""
        return await Trail(self.site, self._journal, quiet=True).newest_start()

    def mark(self) -> None:
        """Call before sending: on marker-trace/v1, a request that had begun by the last read is not ours."""
        if self._seen.format == ANVIL:
            number, starts = len(self._journal.all(Sending)) + 1, self.excerpt.v1.starts
            self._marks[number] = Counter(starts)
            self._journal.note(Marked(number, len(starts), _digest(starts)))

    async def wait(self, exchanges: Sequence[Exchange], seconds: float) -> None:
        """Until every rank has ended these requests. If one of them failed, for 5 s at most."""
        if not self.exists:
            return
        failed = any(exchange.replied.problem for exchange in exchanges)
        seconds = min(seconds, AFTER_FAILURE_S) if failed else seconds
        await self._wait_for([exchange.sending.number for exchange in exchanges], seconds, strictly=failed)

    async def catch_up(self) -> None:
        """Call before a server is stopped: for requests that got no `wait`, or one too short for the workers."""
        numbers = [each.number for each in self._journal.all(Sending) if each.number not in self._awaited]
        if numbers and self.exists and self._seen.format:
            await self._recall_marks()
            answered = {each.number for each in self._journal.all(Replied) if not each.problem}
            await self._wait_for(numbers, AFTER_FAILURE_S, strictly=answered.isdisjoint(numbers))

    def save(self) -> None:
        """Before the candidate is stopped: its log may go with it."""
        for name, content in ((STARTUP_LOG, self.excerpt.startup_log()), (TRACE_LOG, self.excerpt.trace_log())):
            if content and not (self._journal.folder / name).exists():
                self._journal.keep(name, content)
        if self.excerpt.damaged:
            self._journal.note(Noted(f"{self.excerpt.damaged} damaged lines of the log were left out."))
        for number, place in self.excerpt.v1.renumbered:
            self._journal.note(Noted(f"The log's request {number} is numbered {place} here, as others were left out."))
        if self.exists and self._seen.format:
            self._explain_gaps()

    @property
    def _seen(self) -> Seen:
        return next(iter(self._journal.all(Seen)), Seen())

    def _explain_gaps(self) -> None:
        answered = {sending.number for sending, _ in analyzable(self._journal)}
        gaps = self._gaps()
        for number in sorted(gaps.keys() & answered):
            self._journal.note(Untraced(number, self._unreadable or gaps[number]))
        if others := len(gaps.keys() - answered):
            self._journal.note(Noted(self._unreadable or f"Requests without a whole trace in the log: {others}."))

    def _gaps(self) -> dict[int, str]:
        seen, gaps = self._seen, {}
        for number, mine in self._ours().items():
            if why := self.excerpt.why_unfinished(mine, seen.ranks or 1):
                blind = seen.format == ANVIL and not mine.likeness
                gaps[number] = _NOTHING_TO_GO_BY if blind else why
        return gaps

    async def _wait_for(self, numbers: list[int], seconds: float, *, strictly: bool) -> None:
        """Unless `strictly`, a slow read may finish, and the last one begins once the time is up."""
        deadline = time.monotonic() + seconds
        for attempt in itertools.count():
            left = deadline - time.monotonic()
            try:
                await self._read(left if strictly else READ_S)
            except (Halt, OSError) as error:
                if not (attempt and strictly):  # cut short by the deadline, it says nothing of the log
                    self._unreadable = f"The log could not be read after the request: {error}"
            unfinished = self._gaps().keys() & numbers
            pause = min(0.05 * 2**attempt, 1.0)
            if not unfinished or left <= 0 or (strictly and time.monotonic() + pause >= deadline):
                break
            await asyncio.sleep(min(pause, max(deadline - time.monotonic(), 0)))
        self._awaited.update(number for number in numbers if seconds >= FLUSH_S or number not in unfinished)

    async def _recall_marks(self) -> None:
        """After a kill. A log that no longer begins as it did cannot show which requests are new."""
        if lost := [mark for mark in self._journal.all(Marked) if mark.number not in self._marks]:
            await self._read(READ_S)
            for mark in lost:
                if _digest(starts := self.excerpt.v1.starts[: mark.starts]) == mark.sha256:
                    self._marks[mark.number] = Counter(starts)

    def _likeness(self, sending: Sending, replied: Replied, place: int) -> Likeness | None:
        if sending.number in self._marks and sending.number not in self._known:
            request, response = self._saved(sending.file), self._saved(str(replied.file))
            match response:
                case {"prompt_token_ids": list(prompt), "choices": [dict(choice), *_]}:
                    limits = request.get("thinking_token_budget"), request.get("max_tokens")
                    tokens = choice["token_ids"] if isinstance(choice.get("token_ids"), list) else []
                    known = Likeness(self._marks[sending.number], len(prompt), *limits, tokens, place)
                    self._known[sending.number] = known
        return self._known.get(sending.number)

    def _saved(self, name: str) -> dict[str, Any]:
        try:
            return Reply(None, self._journal.unsaved.get(name) or read_index(self._journal.folder, name), 0).json()
        except MarkertraceError:  # the disk was full, and then the run was killed
            return {}

    def _ours(self) -> dict[int, Ours]:
        ours = {sending.number: Ours(sending.request_id) for sending in self._journal.all(Sending)}
        for replied in self._journal.all(Replied):
            ours[replied.number] = Ours(ours[replied.number].request_id, replied.response_id, max(replied.choices, 1))
        for place, (sending, replied) in enumerate(analyzable(self._journal), start=1):
            ours[sending.number] = ours[sending.number]._replace(likeness=self._likeness(sending, replied, place))
        return ours

    async def _read(self, seconds: float) -> None:
        deadline, excerpt = time.monotonic() + seconds, Excerpt(list(self._ours().values()))
        try:
            async with log_paths(self.site, seconds) as paths:
                await _feed(excerpt, paths, deadline)
        except CommandFailed as error:
            if not self._quiet:
                self._journal.note(error.ran)
            raise
        except MarkertraceError as error:
            raise Halt("logs_unreadable", str(error)) from None
        excerpt.inherit(self.excerpt)
        self.excerpt, self._unreadable = excerpt, None


async def _feed(excerpt: Excerpt, paths: Sequence[str], deadline: float) -> None:
    for count, line in enumerate(itertools.chain.from_iterable(map(trace_lines, paths)), start=1):
        excerpt.feed(line)
        if count % 1000 == 0:
            await asyncio.sleep(0)  # lets Ctrl-C in
            if time.monotonic() > deadline:
                raise MarkertraceError("The log is too long to read in time. Give only its recent part.")


def _digest(lines: Sequence[bytes]) -> str:
    return hashlib.sha256(b"\n".join(lines)).hexdigest()


def analyzable(journal: Journal) -> list[tuple[Sending, Replied]]:
    """The requests that asked for token ids and got a whole reply, in the order sent."""
    replies = {each.number: each for each in journal.all(Replied) if each.file and not each.problem}
    return [(each, replies[each.number]) for each in journal.all(Sending) if each.traced and each.number in replies]
