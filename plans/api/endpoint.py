"""An OpenAI-compatible server's routes, and what it can be asked without running the model."""

from __future__ import annotations

import asyncio
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable

from markertrace.plans.api.client import Client, is_key_refusal

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MODELS = "/v1/models"
HEALTH = "/health"

#: The time allowed for a query that does not run the model.
QUERY_S = 10.0
_NO_SUCH_ROUTE = (404, 405, 501)
_REQUEST_GAUGE = re.compile(rb"^vllm:num_requests_(running|waiting)(?:\{.*\})? ([0-9]+)(?:\.0*)?\s*$", re.MULTILINE)


async def refuses_key(client: Client) -> bool:
    reply = await client.get(MODELS, QUERY_S)
    return is_key_refusal(reply.status)


async def readiness_problem(client: Client, timeout_s: float = QUERY_S) -> str | None:
    """Why the server is not ready, or None if it is."""
    reply = await client.get(HEALTH, timeout_s)
    if reply.status in _NO_SUCH_ROUTE:  # a router may pass on only /v1
        reply = await client.get(MODELS, timeout_s)
    if reply.ok or reply.status in _NO_SUCH_ROUTE:
        return None
    return reply.problem


async def served_models(client: Client, timeout_s: float = QUERY_S) -> dict[str, str] | None:
    """Each served name, and the weights behind it. None if the server does not say."""
    reply = await client.get(MODELS, timeout_s)
    listed = reply.json().get("data")
    if not isinstance(listed, list):
        return None
    models = [model for model in listed if isinstance(model, dict) and "id" in model]
    return {_storable(model["id"]): _storable(model.get("root") or "") for model in models}


async def engine_load(client: Client, timeout_s: float = QUERY_S) -> dict[str, int] | None:
    """The counts of running and of waiting requests, over all engines. None if the server does not say."""
    reply = await client.get("/metrics", timeout_s)
    load: Counter[str] = Counter()
    for state, count in _REQUEST_GAUGE.findall(reply.body):
        load[state.decode()] += int(count)
    return dict(load) if "running" in load else None


async def poll(find_problem: Callable[[], Awaitable[str | None]], timeout_s: float) -> str | None:
    """Call `find_problem` until it finds none. If the time runs out first, return the last problem."""
    deadline = time.monotonic() + timeout_s
    pause_s = 0.05
    while True:
        problem = await find_problem()
        if not problem or time.monotonic() + pause_s >= deadline:
            return problem
        await asyncio.sleep(pause_s)
        pause_s = min(pause_s * 1.5, 1.0)


def _storable(value: object) -> str:
    """JSON can spell half of a surrogate pair, which UTF-8 cannot hold."""
    return str(value).encode(errors="replace").decode()
