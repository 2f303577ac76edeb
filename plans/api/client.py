"""The one HTTP client of every plan: no retries, no redirects, and deadlines by the wall clock."""

from __future__ import annotations

import asyncio
import json
import ssl
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import httpx

from markertrace import sse
from markertrace.errors import MarkertraceError
from markertrace.plans.api.keys import Redactor
from markertrace.text import shorten

MAX_REPLY_BYTES = 64 << 20
MAX_PORT = 65535
#: The members of a chat stream's delta that carry output.
_OUTPUT_MEMBERS = ("content", "reasoning", "reasoning_content", "tool_calls")

JsonObject = dict[str, Any]
TransportFailure = Literal["timeout", "connection", "too_large"]


@dataclass(frozen=True)
class Reply:
    """Whatever arrived. `failure` is None when the whole body did, whatever the HTTP status."""

    status: int | None
    body: bytes
    elapsed_s: float
    failure: TransportFailure | None = None
    failure_detail: str = ""
    streamed: bool = False
    first_token_s: float | None = None

    @property
    def ok(self) -> bool:
        return self.failure is None and self.status == httpx.codes.OK

    @property
    def problem(self) -> str:
        """Why it is not `ok`, for people."""
        if self.failure_detail:
            return self.failure_detail
        beginning = self.body[:1000].decode(errors="replace").strip()
        return f"HTTP {self.status}: {shorten(beginning, 200)}"

    def json(self) -> JsonObject:
        return json_object(self.body)

    def first_object(self) -> JsonObject:
        """The body's object, or the first one of a stream. It is empty if there is none."""
        if not self.streamed:
            return self.json()
        events = map(json_object, sse.stream_data(self.body))
        return next((event for event in events if event), {})

    def answer_text(self) -> str:
        """The content of a chat completion's first choice. It is empty for any other body."""
        match self.json():
            case {"choices": [{"message": {"content": str(content)}}, *_]}:
                return content
        return ""

    def answer_texts(self) -> list[str]:
        """The content of each choice of a chat completion, streamed or not, in the order of their indices."""
        if not self.streamed:
            return [_content_of(choice.get("message")) for choice in _choices_in(self.json())]
        pieces = defaultdict(list)
        for chunk in map(json_object, sse.stream_data(self.body)):
            for choice in _choices_in(chunk):
                index = choice.get("index")
                pieces[index if isinstance(index, int) else 0].append(_content_of(choice.get("delta")))
        return ["".join(pieces[index]) for index in sorted(pieces)]

    def stream_problem(self) -> str | None:
        """A stream has its HTTP 200 before anything can go wrong, so a failure shows only in its events."""
        if not self.streamed:
            return None
        events = sse.stream_data(self.body)
        for data in events:
            if json_object(data).get("error"):
                return f"the stream has an error: {shorten(data.decode(errors='replace'), 200)}"
        return None if sse.DONE in events else "the stream ended before its [DONE]"


def _choices_in(response: JsonObject) -> Iterator[JsonObject]:
    choices = response.get("choices")
    if isinstance(choices, list):
        yield from (choice for choice in choices if isinstance(choice, dict))


def _content_of(message: object) -> str:
    content = message.get("content") if isinstance(message, dict) else None
    return content if isinstance(content, str) else ""


def json_object(text: bytes) -> JsonObject:
    """The object in this text, or an empty one if it holds anything else."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def is_key_refusal(status: int | None) -> bool:
    return status in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN)


def base_url(endpoint: str) -> str:
    """The server's root, from its address with or without /v1."""
    try:
        url = httpx.URL(endpoint.strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.userinfo or url.query or url.fragment:
        raise MarkertraceError("The endpoint has a password or a query in it. Give the key in the environment.")
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > MAX_PORT:
        raise MarkertraceError(f"{shorten(endpoint)!r} is not an address. Give one like http://127.0.0.1:8000.")
    return str(url).rstrip("/").removesuffix("/v1")


class Client:
    """An async context manager. Paths start at the server's root, and a request that fails still gives a `Reply`."""

    def __init__(self, endpoint: str, key: str | None = None) -> None:
        if key and not (key.isascii() and key.isprintable() and key == key.strip()):
            raise MarkertraceError("The API key has a character that HTTP cannot carry. Check how it was pasted.")
        self.url = base_url(endpoint)
        self._redactor = Redactor(key)
        # A compressed reply could unpack to far more than the limit in one piece.
        headers = {"Accept-Encoding": "identity"}
        if key:
            headers["Authorization"] = f"Bearer {key}"
        self._http = httpx.AsyncClient(
            headers=headers,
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

    async def get(self, path: str, timeout_s: float) -> Reply:
        return await self._send(self._http.build_request("GET", self.url + path), timeout_s)

    async def post(self, path: str, body: bytes, timeout_s: float, headers: Mapping[str, str] | None = None) -> Reply:
        """Plans send through `Sender`, which records the request first and counts it against the limits."""
        all_headers = {"Content-Type": "application/json", **(headers or {})}
        request = self._http.build_request("POST", self.url + path, content=body, headers=all_headers)
        return await self._send(request, timeout_s)

    async def _send(self, request: httpx.Request, timeout_s: float) -> Reply:
        reader = _ReplyReader()
        try:
            async with asyncio.timeout(timeout_s):
                response = await self._http.send(request, stream=True)
                try:
                    await reader.read(response)
                finally:
                    await response.aclose()
        except TimeoutError:
            reader.fail("timeout", f"no whole reply in {timeout_s:.3g} s")
        except (httpx.HTTPError, OSError) as error:
            reader.fail("connection", f"the connection failed: {error or type(error).__name__}")
        return reader.reply(self._redactor)


class _ReplyReader:
    """Collects one reply as it arrives, so that a failure halfway keeps what came before it."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._body = bytearray()
        self._status: int | None = None
        self._failure: TransportFailure | None = None
        self._failure_detail = ""
        self._streamed = False
        self._first_token_s: float | None = None
        self._searched_bytes = 0

    async def read(self, response: httpx.Response) -> None:
        self._status = response.status_code
        self._streamed = response.headers.get("content-type", "").startswith("text/event-stream")
        async for chunk in response.aiter_bytes():
            self._body += chunk
            if len(self._body) > MAX_REPLY_BYTES:
                self.fail("too_large", f"the reply is over {MAX_REPLY_BYTES >> 20} MiB")
                return
            if self._streamed and self._first_token_s is None and b"\n" in chunk:
                self._look_for_first_token()

    def fail(self, failure: TransportFailure, detail: str) -> None:
        self._failure = failure
        self._failure_detail = detail

    def reply(self, redactor: Redactor) -> Reply:
        redact = redactor.in_evidence if self._status == httpx.codes.OK else redactor.in_error_page
        return Reply(
            status=self._status,
            elapsed_s=time.monotonic() - self._began,
            body=redact(bytes(self._body)),
            failure=self._failure,
            failure_detail=self._failure_detail,
            streamed=self._streamed,
            first_token_s=self._first_token_s,
        )

    def _look_for_first_token(self) -> None:
        end_of_whole_lines = self._body.rfind(b"\n") + 1
        new_lines = bytes(self._body[self._searched_bytes : end_of_whole_lines])
        self._searched_bytes = end_of_whole_lines
        if any(_has_token(json_object(data)) for data in sse.stream_data(new_lines)):
            self._first_token_s = time.monotonic() - self._began


def _has_token(event: JsonObject) -> bool:
    """The first event of a chat stream only names the role, and may be sent before the model has run."""
    if event.get("delta"):  # the Responses API
        return True
    try:
        return any(map(_choice_has_token, event.get("choices") or ()))
    except (AttributeError, TypeError):
        return False


def _choice_has_token(choice: JsonObject) -> bool:
    if choice.get("text") or choice.get("token_ids"):
        return True
    delta = choice.get("delta") or {}
    return any(delta.get(member) for member in _OUTPUT_MEMBERS)
