"""The only way in which a plan's requests go out: counted, recorded first, and inside the window."""

from __future__ import annotations

import asyncio
import json
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from markertrace.bundles.seal import plain_name
from markertrace.errors import Refused
from markertrace.plans.api.client import Client, Reply
from markertrace.plans.recording.events import Replied, Sending
from markertrace.plans.recording.journal import Journal
from markertrace.plans.spec.plan import Limits

CHAT = "/v1/chat/completions"


class Halt(Refused):
    """The run cannot go on. It still restores and seals."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class Exchange:
    sending: Sending
    replied: Replied
    body: Mapping[str, Any]
    reply: Reply


class Sender:
    """The window opens when this is made."""

    def __init__(self, client: Client, journal: Journal, limits: Limits) -> None:
        self._client, self._journal, self._limits = client, journal, limits
        self._closes_at = time.monotonic() + limits.window_s
        self._slots = asyncio.Semaphore(limits.concurrency)
        self._count = len(journal.all(Sending))

    @property
    def seconds_left(self) -> float:
        return max(self._closes_at - time.monotonic(), 0)

    async def send(self, name: str, body: Mapping[str, Any], path: str = CHAT) -> Exchange:
        """A request that fails is returned like any other. One that asks for token ids is analyzed."""
        async with self._slots:
            content = json.dumps(body, indent=2).encode() + b"\n"
            sending = self._record(name, content, traced=bool(body.get("return_token_ids")))
            deadline_s = min(self._limits.request_s, self.seconds_left)
            reply = await self._client.post(path, content, deadline_s, {"X-Request-Id": sending.request_id})
            return Exchange(sending, self._save(sending, reply), body, reply)

    def _record(self, name: str, content: bytes, traced: bool) -> Sending:
        if self._count >= self._limits.requests:
            raise Halt("request_limit", f"{name} was not sent: the plan allows {self._limits.requests} requests.")
        if not self.seconds_left:
            raise Halt("window_closed", f"{name} was not sent: the window of {self._limits.window_s:g} s has closed.")
        number, plain = self._count + 1, plain_name(name)[:48]
        file = f"requests/{number:03d}-{plain}.json"
        # Random, so that no other client's request can share it.
        sending = Sending(number, name, f"{plain}.{secrets.token_hex(5)}", file, traced)
        self._journal.write(file, content)
        try:
            self._journal.commit(sending)
        except OSError:
            (self._journal.folder / file).unlink()
            raise
        self._count = number
        return sending

    def _save(self, sending: Sending, reply: Reply) -> Replied:
        whole = reply.first_object()
        problem = reply.problem if not reply.ok else None if whole else "the reply is not a JSON object"
        suffix = "txt" if problem else "sse" if reply.streamed else "json"
        file = (
            f"responses/{sending.file.removeprefix('requests/').removesuffix('json')}{suffix}" if reply.body else None
        )
        if file:
            self._journal.keep(file, reply.body)
        response_id, choices = whole.get("id"), whole.get("choices")
        replied = Replied(
            sending.number,
            reply.status,
            round(reply.elapsed_s, 3),
            problem,
            file,
            ascii(response_id)[1:-1] if isinstance(response_id, str) else None,
            len(choices) if isinstance(choices, list) else 1,
        )
        self._journal.note(replied)
        return replied
