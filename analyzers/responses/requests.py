"""Reads the budgets that clients asked for, and pairs them with responses. Only findings use them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from markertrace.analyzers.facts.client import BUDGET_FIELD, RequestedBudget
from markertrace.analyzers.facts.flaws import Flaw, FlawKind
from markertrace.analyzers.facts.survey import ClientSurvey
from markertrace.analyzers.inputs.bodies import Body, read_bodies
from markertrace.analyzers.inputs.sources import Digest, OnChunk, Source
from markertrace.format.records import LARGEST_BUDGET
from markertrace.strict_json import Malformed, require

#: vLLM's name, and those of other servers and APIs, which vLLM ignores without a word.
_BUDGET_NAME = re.compile(
    r"(?i)(?:^|\.)(?:(?:max_?)?(?:thinking|reasoning)_?(?:token_?)?(?:budget|tokens)(?:_?tokens)?"
    r"|budget_tokens|reasoning\.max_tokens)$"
)
#: vLLM checks the type only at the top level, so elsewhere 32.0 and "32" go through as well.
_WHOLE_NUMBER = re.compile(r"([0-9]{1,18})(\.0)?")
#: These hold the user's own schemas, where any name may stand.
_SCHEMAS = ("tools", "response_format", "structured_outputs")


class Requests:
    """The request files. One that is unusable loses the order of all, so then none is used."""

    def __init__(self, files: Sequence[Source], on_chunk: OnChunk) -> None:
        self.hashes: list[str] = []
        self._flaw: Flaw | None = None
        budgets = []
        for source in files:
            digest = Digest(on_chunk)
            for body in read_bodies(source, digest.update):
                budgets += self._read(body)
            self.hashes.append(digest.hexdigest())
        self._budgets = [] if self._flaw else budgets
        self._by_custom_id = {budget.custom_id: budget for budget in self._budgets if budget.custom_id}
        self._responses = self._pairs = 0

    def _read(self, body: Body) -> list[RequestedBudget]:
        try:
            require(not (body.flaw or body.events), "it holds no JSON request")
            return [_requested_budget(value) for value in body.values()]
        except Malformed as error:
            message = f"{body.where} cannot be used as a request: {error}. Pass the body as it was sent."
            self._flaw = self._flaw or Flaw(FlawKind.MALFORMED, message)
            return []

    def pair_with_next_response(self, custom_id: str | None) -> RequestedBudget | None:
        """Batch files pair by custom_id, and all others by order."""
        budget = None
        if custom_id and self._by_custom_id:
            budget = self._by_custom_id.get(custom_id)
        elif self._responses < len(self._budgets):
            budget = self._budgets[self._responses]
        self._responses += 1
        self._pairs += budget is not None
        return budget

    def survey(self, response_files: int) -> ClientSurvey:
        """The pairing so far."""
        return ClientSurvey(response_files, self._responses, len(self._budgets), self._pairs, self._flaw)


def _requested_budget(value: Any) -> RequestedBudget:
    require(type(value) is dict, "it is not a JSON object")
    in_batch = type(value.get("body")) is dict and type(value.get("custom_id")) is str
    body = value["body"] if in_batch else value
    require(any(key in body for key in ("messages", "prompt", "token_ids")), "it has no messages and no prompt")
    found = list(_budgets(body, ""))
    in_the_right_place = [budget for budget in found if budget.path == BUDGET_FIELD]
    chosen = next(iter(in_the_right_place or found), RequestedBudget(None, ""))
    return chosen._replace(custom_id=value["custom_id"] if in_batch else None)


def _budgets(settings: dict[str, Any], prefix: str) -> Iterator[RequestedBudget]:
    for key, value in settings.items():
        path = prefix + key
        if type(value) is dict:
            if key not in _SCHEMAS:
                yield from _budgets(value, f"{path}.")
        elif _BUDGET_NAME.search(path) and (number := _WHOLE_NUMBER.fullmatch(str(value))):
            yield RequestedBudget(min(int(number[1]), LARGEST_BUDGET), path)
