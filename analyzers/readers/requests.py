"""What the client asked for. Only findings use it."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from markertrace.analyzers.readers.bodies import read_bodies
from markertrace.analyzers.readers.responses import values
from markertrace.analyzers.readers.sources import Source
from markertrace.analyzers.readers.strict_json import Malformed
from markertrace.errors import MarkertraceError

BUDGET_FIELD = "thinking_token_budget"
#: vLLM's name, and those of other servers and APIs, which vLLM ignores without a word.
_BUDGET_NAMES = (BUDGET_FIELD, "thinking_budget", "reasoning_budget", "max_thinking_tokens", "budget_tokens")
_NOT_SETTINGS = ("tools", "response_format", "structured_outputs", "metadata")


class Asked(NamedTuple):
    budget: int | None
    path: str
    custom_id: str | None = None


def read_requests(listed: Sequence[Source]) -> tuple[list[Asked], list[str]]:
    """The requests, and each file's hash."""
    found: list[Asked] = []
    hashes = []
    for source in listed:
        digest = hashlib.sha256()
        for body in read_bodies(source, digest.update):
            try:
                if body.problem or body.events:
                    raise Malformed("it holds no JSON request")
                found += map(_asked, values(body))
            except Malformed as error:
                raise MarkertraceError(
                    f"Cannot use {body.where} as --request: {error}. Pass the body as sent."
                ) from None
        hashes.append(digest.hexdigest())
    return found, hashes


def _asked(value: Any) -> Asked:
    if type(value) is not dict or "choices" in value:
        raise Malformed("it is not a request")
    in_batch = type(value.get("body")) is dict and type(value.get("custom_id")) is str
    budgets = sorted(_budgets(value["body"] if in_batch else value, ""), key=lambda asked: asked.path != BUDGET_FIELD)
    return (budgets[0] if budgets else Asked(None, ""))._replace(custom_id=value["custom_id"] if in_batch else None)


def _budgets(settings: dict[str, Any], prefix: str) -> Iterator[Asked]:
    for key, value in settings.items():
        if key in _BUDGET_NAMES and type(value) is int and 0 <= value < 1 << 63:
            yield Asked(value, prefix + key)
        elif type(value) is dict and key not in _NOT_SETTINGS:
            yield from _budgets(value, f"{prefix}{key}.")
