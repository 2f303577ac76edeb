"""What a client sent and received."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from markertrace.analyzers.facts.flaws import Flaw

BUDGET_FIELD = "thinking_token_budget"


class Usage(NamedTuple):
    """A response's output tokens, counted in two ways."""

    stated: int
    returned: int


@dataclass(slots=True)
class Choice:
    """One output that a client received. With a `flaw`, it only stands for something that could not be read."""

    source: str  # where it was found, for messages
    id: str | None = None
    number: int = 0
    siblings: int = 1  # the choices in its response, itself included
    is_completion: bool = False  # from /v1/completions, where one request can hold several prompts
    tokens: list[int] = field(default_factory=list)
    prompt: list[int] = field(default_factory=list)
    has_token_ids: bool = True
    has_prompt_token_ids: bool = True
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    content: str = ""
    reasoning: str = ""
    has_tool_calls: bool = False
    usage: Usage | None = None  # None unless the response states one and all its choices are whole
    flaw: Flaw | None = None

    @property
    def has_prompt(self) -> bool:
        return self.flaw is None and self.has_prompt_token_ids

    @property
    def is_whole(self) -> bool:
        return self.has_token_ids and self.has_prompt and self.finish_reason is not None


class RequestedBudget(NamedTuple):
    """The budget in a request's body, which may stand where vLLM does not look."""

    budget: int | None
    path: str  # of its key, such as extra_body.thinking_token_budget
    custom_id: str | None = None  # in a batch file
