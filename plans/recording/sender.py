"""The only way in which a plan's requests go out: counted, recorded first, and inside the window."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from markertrace.bundles import layout
from markertrace.bundles.seal import plain_name
from markertrace.files import indented_json
from markertrace.plans.api.client import Client, Reply
from markertrace.plans.api.endpoint import CHAT
from markertrace.plans.recording.deadline import Deadline
from markertrace.plans.recording.events import Replied, Sending
from markertrace.plans.recording.halt import Halt
from markertrace.plans.recording.journal import Journal
from markertrace.plans.spec.plan import Limits
from markertrace.plans.spec.trials import Trial

MAX_NAME_LENGTH = 48
MIN_DIGITS = 3


@dataclass(frozen=True)
class Exchange:
    """One request's two events in the journal, and its reply."""

    sending: Sending
    replied: Replied
    reply: Reply


class Sender:
    """Sends a plan's requests. The plan's window of time opens when this is made."""

    def __init__(self, client: Client, journal: Journal, limits: Limits) -> None:
        self._client = client
        self._journal = journal
        self._limits = limits
        self._window = Deadline(limits.window_s)
        self._slots = asyncio.Semaphore(limits.concurrency)
        self._count = journal.count(Sending)

    async def send(self, name: str, body: Mapping[str, Any], path: str = CHAT, trial: Trial | None = None) -> Exchange:
        """A request that fails is returned like any other. One that the limits forbid raises Halt."""
        async with self._slots:
            self._require_within_limits(name)
            content = indented_json(body)
            sending = self._record_request(name, content, trial, traced=bool(body.get("return_token_ids")))
            timeout_s = self._window.seconds_left(at_most=self._limits.request_s)
            reply = await self._client.post(path, content, timeout_s, {"X-Request-Id": sending.request_id})
            return Exchange(sending, self._record_reply(sending, reply), reply)

    def _require_within_limits(self, name: str) -> None:
        if self._count >= self._limits.requests:
            raise Halt("request_limit", f"{name} was not sent: the plan allows {self._limits.requests} requests.")
        if self._window.has_passed:
            raise Halt("window_closed", f"{name} was not sent: the window of {self._limits.window_s:g} s has closed.")

    def _record_request(self, name: str, content: bytes, trial: Trial | None, traced: bool) -> Sending:
        number = self._count + 1
        short_name = plain_name(name)[:MAX_NAME_LENGTH]
        request_id = f"{short_name}.{secrets.token_hex(5)}"  # random, so that no other client's request can share it
        digits = max(len(str(self._limits.requests)), MIN_DIGITS)  # so that the files sort in the order of sending
        sending = Sending(number, name, request_id, f"{layout.REQUESTS}/{number:0{digits}d}-{short_name}.json", traced)
        if trial:
            sending.case, sending.settings = trial.case.name, trial.settings
        self._journal.write_file(sending.file, content)
        try:
            self._journal.record_before(sending)
        except OSError:
            (self._journal.folder / sending.file).unlink()
            raise
        self._count = number
        return sending

    def _record_reply(self, sending: Sending, reply: Reply) -> Replied:
        response = reply.first_object()
        problem = None
        if not reply.ok:
            problem = reply.problem
        elif not response:
            problem = "the reply is not a JSON object"
        elif sending.case:  # a qualification check judges its streams itself
            problem = reply.stream_problem()

        file = None
        if reply.body:
            file = _response_file(sending, reply, usable=problem is None)
            self._journal.write_or_defer(file, reply.body)

        response_id = response.get("id")
        replied = Replied(
            number=sending.number,
            http_status=reply.status,
            elapsed_s=round(reply.elapsed_s, 3),
            problem=problem,
            file=file,
            response_id=_escaped(response_id) if isinstance(response_id, str) else None,
            choices=len(reply.answer_texts()) or 1,
        )
        self._journal.record_after(replied)
        return replied


def _response_file(sending: Sending, reply: Reply, usable: bool) -> str:
    """It is named after the request's file."""
    suffix = "txt"
    if usable:
        suffix = "sse" if reply.streamed else "json"
    return f"{layout.RESPONSES}/{PurePosixPath(sending.file).stem}.{suffix}"


def _escaped(text: str) -> str:
    """In ASCII, whatever the server sent."""
    return ascii(text)[1:-1]
