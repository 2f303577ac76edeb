"""What any OpenAI-compatible server can be asked without running the model."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Awaitable, Callable

from markertrace.plans.api.client import Client

ASK_S = 10.0
KEY_REFUSED = (401, 403)
_GAUGE = re.compile(rb"^vllm:num_requests_(running|waiting)(?:\{.*\})? ([0-9]+)(?:\.0*)?\s*$", re.MULTILINE)
_NO_SUCH_ROUTE = (404, 405, 501)


async def unready(client: Client, deadline_s: float = ASK_S) -> str | None:
    """Why the server is not ready, or None if it is. A router may have no /health."""
    reply = await client.get("/health", deadline_s)
    if reply.status in _NO_SUCH_ROUTE:
        reply = await client.get("/v1/models", deadline_s)
    return None if reply.ok or reply.status in _NO_SUCH_ROUTE else reply.problem


async def models(client: Client, deadline_s: float = ASK_S) -> dict[str, str] | None:
    """Each served name, and the weights behind it. None if the server does not say."""
    listed = (await client.get("/v1/models", deadline_s)).json().get("data")
    if not isinstance(listed, list):
        return None
    return {
        _text(each["id"]): _text(each.get("root") or "") for each in listed if isinstance(each, dict) and "id" in each
    }


async def engine_load(client: Client, deadline_s: float = ASK_S) -> dict[str, int] | None:
    """Running and waiting requests over all engines. None if the server does not say."""
    load: dict[str, int] = {}
    for state, count in _GAUGE.findall((await client.get("/metrics", deadline_s)).body):
        load[state.decode()] = load.get(state.decode(), 0) + int(count)
    return load if "running" in load else None


async def until(problem_of: Callable[[], Awaitable[str | None]], seconds: float) -> str | None:
    """Ask until there is no problem. Returns the last one if the time runs out."""
    deadline, pause = time.monotonic() + seconds, 0.05
    while (problem := await problem_of()) and time.monotonic() + pause < deadline:
        await asyncio.sleep(pause)
        pause = min(pause * 1.5, 1.0)
    return problem


def _text(value: object) -> str:
    return str(value).encode(errors="replace").decode()
