"""Adds the `markertrace` field to the responses of requests that opt in, as ASGI middleware."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from markertrace.runtime_patches.live.http_bodies import BODY, START, EventStream, Message, WholeBody, editor_for
from markertrace.runtime_patches.live.http_field import OptIn
from markertrace.runtime_patches.live.listener import LiveListener, LiveOutput

Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Application = Callable[[dict[str, Any], Receive, Send], Awaitable[None]]

#: A path may have `--root-path` before these. The last is SageMaker's door to chat and completions.
ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/invocations")


class _Exchange:
    """Stands between the server and the application for one request. Unless that opts in, it changes nothing."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self.opt_in: OptIn | None = None
        self._receive, self._send = receive, send
        self._request_parts: list[bytes] = []
        self._editor: WholeBody | EventStream | None = None

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.request":
            self._request_parts.append(message.get("body", b""))
            if not message.get("more_body"):
                self.opt_in = OptIn.read(b"".join(self._request_parts))
                self._request_parts.clear()
        return message

    def send(self, message: Message) -> Awaitable[None]:
        return self._send(message) if self.opt_in is None else self._send_edited(message, self.opt_in)

    async def _send_edited(self, message: Message, opt_in: OptIn) -> None:
        if message["type"] == START:
            self._editor = editor_for(message, opt_in)
        if self._editor is None or message["type"] not in (START, BODY):
            await self._send(message)
            return
        for edited in self._editor.edit(message):
            await self._send(edited)


#: Ties outputs to the HTTP request that began them. Ids cannot, as two clients may choose the same one.
_EXCHANGE: ContextVar[_Exchange | None] = ContextVar("markertrace_exchange", default=None)


class FieldMiddleware:
    def __init__(self, app: Application) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or not scope["path"].endswith(ROUTES):
            await self._app(scope, receive, send)
            return
        exchange = _Exchange(receive, send)
        previous = _EXCHANGE.set(exchange)
        try:
            await self._app(scope, exchange.receive, exchange.send)
        finally:
            exchange.opt_in = None  # a task that the request began may outlive it, and keep the exchange
            _EXCHANGE.reset(previous)


class FieldListener(LiveListener):
    """Hands each output to the HTTP request that began it, if that asked for the field."""

    def output_began(self, output: LiveOutput) -> None:
        exchange = _EXCHANGE.get()
        if exchange is not None and exchange.opt_in is not None:
            exchange.opt_in.outputs.append(output)


@functools.cache
def add_middleware_to(app_module: Any) -> None:
    """Make each application that vLLM's module builds have ours innermost: inside any gzip, behind the API key."""
    stock = app_module.init_entrypoints_middleware

    @functools.wraps(stock)
    def init_entrypoints_middleware(args: Any, app: Any, *more: Any, **options: Any) -> None:
        app.add_middleware(FieldMiddleware)
        stock(args, app, *more, **options)

    app_module.init_entrypoints_middleware = init_entrypoints_middleware


@functools.cache
def add_middleware_with_the_first_routes(routes_module: Any) -> None:
    """The same before vLLM 0.29, where the function that builds an application adds its middleware inline."""
    stock = routes_module.register_vllm_serve_api_routers

    @functools.wraps(stock)
    def register_vllm_serve_api_routers(app: Any, *more: Any, **options: Any) -> None:
        app.add_middleware(FieldMiddleware)
        stock(app, *more, **options)

    routes_module.register_vllm_serve_api_routers = register_vllm_serve_api_routers
