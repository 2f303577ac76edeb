"""What a client sent and received."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from markertrace.analyzers.facts.flaws import Flaw

BUDGET_FIELD = "thinking_token_budget"


class Route(Enum):
    CHAT = auto()
    COMPLETIONS = auto()  # the one route where a request can hold several prompts
    GENERATE = auto()
    RESPONSES = auto()
    MESSAGES = auto()


class Stated(NamedTuple):
    """What a response's usage says of one choice. A count that it gives only as a sum over several is None."""

    prompt_tokens: int | None = None  # cached ones included
    output_tokens: int | None = None
    reasoning_tokens: int | None = None
    turns: int | None = None  # if it lists several outputs, as built-in tools make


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
    route: Route | None = None  # None if that cannot be told, or if it stands for an output that no client saved
    is_a_turn: bool = False  # one of several outputs that built-in tools made behind one response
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
    stated: Stated = field(default_factory=Stated)
    was_streamed: bool = False
    flaw: Flaw | None = None
    #: With a flaw: it is a 5xx, or a stream that ended in an error or broke off inside an event.
    server_failed: bool = False

    @property
    def has_text_fields(self) -> bool:
        """Whether a parser on the server split its text into `reasoning` and `content`."""
        return self.route in (Route.CHAT, Route.RESPONSES, Route.MESSAGES) and not self.is_a_turn

    @property
    def has_prompt(self) -> bool:
        return self.flaw is None and self.has_prompt_token_ids

    @property
    def is_whole(self) -> bool:
        return self.has_token_ids and self.has_prompt and self.finish_reason is not None
