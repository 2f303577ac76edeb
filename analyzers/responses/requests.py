"""What the client asked for. Only findings use it."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from markertrace.analyzers.inputs.bodies import read_bodies
from markertrace.analyzers.inputs.sources import Source
from markertrace.analyzers.model import Reason
from markertrace.analyzers.responses.choices import values
from markertrace.format.records import LARGEST_BUDGET
from markertrace.strict_json import Malformed, require

BUDGET_FIELD = "thinking_token_budget"
#: vLLM's name, and those of other servers and APIs, which vLLM ignores without a word.
_BUDGET_NAMES = (
    r"(?i)(?:^|\.)(?:(?:max_?)?(?:thinking|reasoning)_?(?:token_?)?(?:budget|tokens)(?:_?tokens)?"
    r"|budget_tokens|reasoning\.max_tokens)$"
)
_SCHEMAS = ("tools", "response_format", "structured_outputs")


class Asked(NamedTuple):
    budget: int | None
    path: str
    custom_id: str | None = None


def read_requests(listed: Sequence[Source]) -> tuple[list[Asked], list[str], Reason | None]:
    """The requests and each file's hash. One that is unusable loses their order, so then there is only a reason."""
    found: list[Asked] = []
    hashes, problem = [], None
    for source in listed:
        digest = hashlib.sha256()
        for body in read_bodies(source, digest.update):
            try:
                require(not (body.problem or body.events), "it holds no JSON request")
                found += map(_asked, values(body))
            except Malformed as error:
                message = f"{body.where} cannot be used as a request: {error}. Pass the body as it was sent."
                problem = problem or Reason("malformed_request", message)
        hashes.append(digest.hexdigest())
    return [] if problem else found, hashes, problem


def _asked(value: Any) -> Asked:
    require(type(value) is dict, "it is not a JSON object")
    in_batch = type(value.get("body")) is dict and type(value.get("custom_id")) is str
    body = value["body"] if in_batch else value
    require(any(key in body for key in ("messages", "prompt", "token_ids")), "it has no messages and no prompt")
    first = min(_budgets(body, ""), key=lambda asked: asked.path != BUDGET_FIELD, default=Asked(None, ""))
    return first._replace(custom_id=value["custom_id"] if in_batch else None)


def _budgets(settings: dict[str, Any], prefix: str) -> Iterator[Asked]:
    for key, value in settings.items():
        if type(value) is dict:
            yield from _budgets(value, f"{prefix}{key}.") if key not in _SCHEMAS else ()
        # vLLM checks the type only at the top level, so elsewhere 32.0 and "32" go through as well.
        elif re.search(_BUDGET_NAMES, prefix + key) and (number := re.fullmatch(r"([0-9]{1,18})(\.0)?", str(value))):
            yield Asked(min(int(number[1]), LARGEST_BUDGET), prefix + key)
