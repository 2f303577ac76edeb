"""Follows the candidate's log, and waits for the records of our requests."""

from __future__ import annotations

import asyncio
import itertools
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from markertrace.analyzers.model import ServerStart, Unreadable
from markertrace.analyzers.readers.carriers import trace_lines
from markertrace.analyzers.readers.starts import server_starts
from markertrace.errors import MarkertraceError
from markertrace.plans.commands import run_command
from markertrace.plans.events import Noted, Ran, Replied, Seen, Sending
from markertrace.plans.excerpt import Excerpt, Ours
from markertrace.plans.journal import Journal
from markertrace.plans.sender import Exchange, Halt
from markertrace.plans.site import Site

TRACE_LOG, STARTUP_LOG = "logs/trace.log", "logs/startup.log"
AFTER_FAILURE_S = 5.0
READ_S = 120.0


class Trail:
    def __init__(self, site: Site, journal: Journal, quiet: bool = False) -> None:
        self._site, self._journal, self._quiet = site, journal, quiet
        self._marked: Counter[bytes] | None = None
        self._known: dict[int, Ours] = {}
        self._awaited: set[int] = set()
        self.excerpt = Excerpt([])

    @property
    def exists(self) -> bool:
        return bool(self._site.logs or self._site.logs_command)

    async def newest_start(self, deadline_s: float = READ_S) -> ServerStart | None:
        await self._read(deadline_s)
        with tempfile.NamedTemporaryFile(prefix="markertrace-") as file:
            file.write(self.excerpt.startup_log() + self.excerpt.trace_log())
            file.flush()
            starts = server_starts([file.name])
        return starts[-1] if starts else None

    async def peek(self) -> ServerStart | None:
        """As `newest_start`, but keeps nothing: this may still be the log of an earlier server."""
        return await Trail(self._site, self._journal, quiet=True).newest_start()

    def mark(self) -> None:
        """Call before sending: on marker-trace/v1, a request that had begun by the last read is not ours."""
        self._marked = self.excerpt.v1_starts.copy()

    async def wait(self, exchanges: Sequence[Exchange], seconds: float) -> None:
        """Until every rank has ended these requests. If one of them failed, for 5 s at most."""
        if not self.exists:
            return
        for exchange in exchanges:
            self._learn(exchange)
        if any(exchange.replied.problem for exchange in exchanges):
            seconds = min(seconds, AFTER_FAILURE_S)
        await self._wait_for([exchange.sending.number for exchange in exchanges], seconds)

    async def catch_up(self) -> None:
        """For requests that an interruption left without a `wait`."""
        numbers = [each.number for each in self._journal.all(Sending) if each.number not in self._awaited]
        if numbers and self.exists:
            await self._wait_for(numbers, AFTER_FAILURE_S)

    def save(self) -> None:
        """Before the candidate is stopped: its log may go with it."""
        for name, content in ((STARTUP_LOG, self.excerpt.startup_log()), (TRACE_LOG, self.excerpt.trace_log())):
            if content and not (self._journal.folder / name).exists():
                self._journal.keep(name, content)
        if self.excerpt.damaged:
            self._journal.note(Noted(f"{self.excerpt.damaged} damaged lines of the log were left out."))
        for number, place in self.excerpt.renumbered:
            self._journal.note(Noted(f"The log's request {number} is numbered {place} here, as others were left out."))

    async def _wait_for(self, numbers: list[int], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        ranks = next((seen.ranks for seen in self._journal.all(Seen) if seen.ranks), 1)
        problem = f"Not every rank had ended its trace {seconds:.3g} s after the request."
        for attempt in itertools.count():
            try:
                await self._read(deadline - time.monotonic())
            except (Halt, OSError) as error:
                problem = problem if attempt else f"The log could not be read after the request: {error}"
            ours = self._ours()
            if all(self.excerpt.has_ended(ours[number], ranks) for number in numbers if number in ours):
                break
            pause = min(0.05 * 2**attempt, 1.0)
            if time.monotonic() + pause >= deadline:
                self._journal.note(Noted(problem))
                break
            await asyncio.sleep(pause)
        self._awaited.update(numbers)

    def _learn(self, exchange: Exchange) -> None:
        sending, replied, reply = exchange.sending, exchange.replied, exchange.reply
        prompt = (next(reply.events(), {}) if reply.streamed else reply.json()).get("prompt_token_ids")
        if isinstance(prompt, list) and not replied.problem:
            budget = exchange.body.get("thinking_token_budget")
            known = Ours(sending.request_id, prompt_length=len(prompt), budget=budget, starts=self._marked)
            self._known[sending.number] = known

    def _ours(self) -> dict[int, Ours]:
        replies = {replied.number: replied for replied in self._journal.all(Replied)}
        places = {sending.number: place for place, (sending, _) in enumerate(analyzable(self._journal), start=1)}
        ours = {}
        for sending in self._journal.all(Sending):
            mine = self._known.get(sending.number, Ours(sending.request_id))
            if replied := replies.get(sending.number):
                mine = mine._replace(response_id=replied.response_id, choices=max(replied.choices, 1))
            ours[sending.number] = mine._replace(place=places.get(sending.number, 0))
        return ours

    async def _read(self, seconds: float) -> None:
        deadline, excerpt = time.monotonic() + seconds, Excerpt(list(self._ours().values()))
        with tempfile.NamedTemporaryFile(prefix="markertrace-") as printed:
            paths = [*self._site.logs]
            if self._site.logs_command:
                ran = await run_command(
                    "logs", self._site.logs_command, seconds, Path(self._site.folder), output=printed
                )
                if ran.problem:
                    if not self._quiet:
                        self._journal.note(Ran(ran.what, ran.problem, _without_records(ran.command_output)))
                    raise Halt("logs_unreadable", f"The logs command {ran.problem}. It must print the log and end.")
                paths.append(printed.name)
            try:
                await _feed(excerpt, paths, deadline)
            except (Unreadable, MarkertraceError) as error:
                raise Halt(
                    "logs_unreadable", error.reason.message if isinstance(error, Unreadable) else str(error)
                ) from None
        excerpt.inherit(self.excerpt)
        self.excerpt = excerpt


async def _feed(excerpt: Excerpt, paths: Sequence[str], deadline: float) -> None:
    for count, line in enumerate(itertools.chain.from_iterable(map(trace_lines, paths)), start=1):
        excerpt.feed(line)
        if count % 1000 == 0:
            await asyncio.sleep(0)  # lets Ctrl-C in
            if time.monotonic() > deadline:
                raise MarkertraceError("The log is too long to read in time. Give only its recent part.")


def _without_records(output: str) -> str:
    """A command that fails halfway has printed other people's records. Only a complaint on its own is kept."""
    return output if "\n" not in output and "MARKER" not in output else ""


def analyzable(journal: Journal) -> list[tuple[Sending, Replied]]:
    """The requests that asked for token ids and got a whole reply, in the order sent."""
    replies = {each.number: each for each in journal.all(Replied) if each.file and not each.problem}
    return [(each, replies[each.number]) for each in journal.all(Sending) if each.traced and each.number in replies]
