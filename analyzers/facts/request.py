"""What a client's request asked for. Only findings use it, and no verdict does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Asked(Generic[T]):
    """A setting in a request's body, which may stand where vLLM does not look."""

    value: T
    path: str  # of its key, such as extra_body.thinking_token_budget


class SentRequest(NamedTuple):
    custom_id: str | None = None  # in a batch file
    #: Each of these lists every place in the body that has the setting.
    budgets: Sequence[Asked[int]] = ()
    thinking_switches: Sequence[Asked[bool]] = ()
    json_fields: Sequence[str] = ()

    stop_token_ids: Sequence[int] = ()
    has_stop_strings: bool = False
    ignore_eos: bool = False
    #: What besides the budget can decide a token, by the names that a trace uses.
    shaping: Sequence[str] = ()
    #: The response repeats the last message before its own text.
    echo: bool = False
    #: The model goes on from the last message, which the client wrote for it.
    is_prefilled: bool = False
    #: That message stops within its reasoning.
    prefills_reasoning: bool = False
    hides_reasoning: bool = False
