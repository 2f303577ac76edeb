"""The one HTTP client of every plan: no retries, no redirects, and deadlines by the wall clock."""

from __future__ import annotations

import asyncio
import json
import re
import ssl
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import httpx

from markertrace.errors import MarkertraceError
from markertrace.text import shorten

MAX_REPLY_BYTES = 64 << 20
HIDDEN_KEY = b"[api-key]"
_DELTAS = ("content", "reasoning", "reasoning_content", "tool_calls")

Failure = Literal["timeout", "connection", "too_large"]


@dataclass(frozen=True)
class Reply:
    """Whatever arrived. `failure` is None when the whole body did, whatever the HTTP status."""

    status: int | None
    body: bytes
    elapsed_s: float
    failure: Failure | None = None
    detail: str = ""
    streamed: bool = False
    first_token_s: float | None = None

    @property
    def ok(self) -> bool:
        return self.failure is None and self.status == httpx.codes.OK

    @property
    def problem(self) -> str:
        """Why it is not `ok`, for people."""
        return self.detail or f"HTTP {self.status}: {shorten(self.body[:1000].decode(errors='replace').strip(), 200)}"

    def json(self) -> dict[str, Any]:
        """The body's object, or an empty one if it is anything else."""
        return _object(self.body)

    def events(self) -> Iterator[dict[str, Any]]:
        """The objects of a stream, in order."""
        return filter(None, (_object(_data(line)) for line in self.body.splitlines()))

    @property
    def done(self) -> bool:
        """Whether the last thing that a stream said was [DONE]."""
        return _data(self.body.rstrip().rpartition(b"\n")[2]) == b"[DONE]"


def base_url(endpoint: str) -> str:
    """The server's root, from its address with or without /v1."""
    try:
        url = httpx.URL(endpoint.strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.userinfo or url.query or url.fragment:
        raise MarkertraceError("The endpoint has a password or a query in it. Give the key in the environment.")
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise MarkertraceError(f"{shorten(endpoint)!r} is not an address. Give one like http://127.0.0.1:8000.")
    return str(url).rstrip("/").removesuffix("/v1")


def without_key(content: bytes, key: str | None) -> bytes:
    """A placeholder such as "EMPTY" or "1234" is left, as it is also an ordinary word or number of the evidence."""
    if not key or len(key) < (12 if key.isalpha() or key.isdigit() else 6):
        return content
    return content.replace(key.encode(), HIDDEN_KEY)


def blanked(content: bytes, key: str | None) -> bytes:
    """For commands and their output, which are no evidence: there even a plain key goes, where it is a whole word."""
    if not key:
        return content
    word = rb"%b|(?<![A-Za-z0-9])%b(?![A-Za-z0-9])" % (re.escape(HIDDEN_KEY), re.escape(key.encode()))
    return re.sub(word, HIDDEN_KEY, without_key(content, key))


class Client:
    """An async context manager. Paths start at the server's root: /health, /v1/models. It raises for no reply."""

    def __init__(self, endpoint: str, key: str | None = None) -> None:
        if key and not (key.isascii() and key.isprintable() and key == key.strip()):
            raise MarkertraceError("The API key has a character that HTTP cannot carry. Check how it was pasted.")
        self.url, self._key = base_url(endpoint), key
        self._http = httpx.AsyncClient(
            # A compressed reply could unpack to far more than the limit in one piece.
            headers={"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {key}"} if key else {}),
            timeout=None,
            trust_env=False,  # a proxy could retry, and would see the key
            verify=ssl.create_default_context() if self.url.startswith("https") else False,
            # Without reuse, no request is lost to a connection that the server has just closed.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )

    async def __aenter__(self) -> Client:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._http.aclose()

    async def get(self, path: str, deadline_s: float) -> Reply:
        return await self._exchange(self._http.build_request("GET", self.url + path), deadline_s)

    async def post(self, path: str, body: bytes, deadline_s: float, headers: Mapping[str, str] | None = None) -> Reply:
        """Plans send through `Sender`, which records the request first and counts it against the limits."""
        sent = {"Content-Type": "application/json", **(headers or {})}
        request = self._http.build_request("POST", self.url + path, content=body, headers=sent)
        return await self._exchange(request, deadline_s)

    async def _exchange(self, request: httpx.Request, deadline_s: float) -> Reply:
        arrival = _Arrival()
        try:
            async with asyncio.timeout(deadline_s):
                response = await self._http.send(request, stream=True)
                try:
                    await arrival.read(response)
                finally:
                    await response.aclose()
        except TimeoutError:
            arrival.failure, arrival.detail = "timeout", f"no whole reply in {deadline_s:.3g} s"
        except (httpx.HTTPError, OSError) as error:
            arrival.failure, arrival.detail = "connection", f"the connection failed: {error or type(error).__name__}"
        return arrival.reply(self._key)


@dataclass
class _Arrival:
    began: float = field(default_factory=time.monotonic)
    body: bytearray = field(default_factory=bytearray)
    status: int | None = None
    failure: Failure | None = None
    detail: str = ""
    streamed: bool = False
    first_token_s: float | None = None
    searched: int = 0

    async def read(self, response: httpx.Response) -> None:
        self.status = response.status_code
        self.streamed = response.headers.get("content-type", "").startswith("text/event-stream")
        async for piece in response.aiter_bytes():
            self.body += piece
            if len(self.body) > MAX_REPLY_BYTES:
                self.failure, self.detail = "too_large", f"the reply is over {MAX_REPLY_BYTES >> 20} MiB"
                return
            if self.streamed and self.first_token_s is None and b"\n" in piece:
                self._look_for_a_token()

    def _look_for_a_token(self) -> None:
        end = self.body.rfind(b"\n") + 1
        if any(_has_token(_object(_data(line))) for line in bytes(self.body[self.searched : end]).splitlines()):
            self.first_token_s = time.monotonic() - self.began
        self.searched = end

    def reply(self, key: str | None) -> Reply:
        body = bytes(self.body)
        # Error pages quote keys, and hold no evidence that a replacement could spoil.
        body = (
            body.replace(key.encode(), HIDDEN_KEY) if key and self.status != httpx.codes.OK else without_key(body, key)
        )
        elapsed = time.monotonic() - self.began
        return Reply(self.status, body, elapsed, self.failure, self.detail, self.streamed, self.first_token_s)


def _data(line: bytes) -> bytes:
    return line[len(b"data:") :].strip() if line.startswith(b"data:") else b""


def _object(text: bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _has_token(event: dict[str, Any]) -> bool:
    """The first event of a chat stream only names the role, and may be sent before the model has run."""
    try:
        return bool(event.get("delta")) or any(
            choice.get("text") or choice.get("token_ids") or any(map((choice.get("delta") or {}).get, _DELTAS))
            for choice in event.get("choices") or ()
        )
    except (AttributeError, TypeError):
        return False
