"""The members of a request that a plan may set: one value each, or in a sweep a list of them."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from markertrace.analyzers.findings.finding import CODES, POST_STOP_TAIL
from markertrace.plans.spec import tomlfiles
from markertrace.text import shorten

#: Each request is two files of the bundle, and each setting of each case is a row of the table.
MAX_SWEEP_REQUESTS, MAX_SWEEP_ROWS = 20_000, 500
REPEATED_CLOSE = "repeated_close"

Count = Annotated[int, Meta(ge=1, le=1_000_000)]
Budget = Annotated[int, Meta(ge=0)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Temperature = Annotated[float, Meta(ge=0, le=100)]
TopP = Annotated[float, Meta(gt=0, le=1)]
MinP = Annotated[float, Meta(ge=0, le=1)]


class RequestSettings(Struct, frozen=True, omit_defaults=True):
    """Members of the request. They are named, because vLLM ignores a misspelt one without a word."""

    thinking_token_budget: Budget | None = None
    max_tokens: Count | None = None
    reasoning_effort: Effort | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_k: int | None = None
    min_p: MinP | None = None
    seed: int | None = None
    stop: list[str] | None = None
    stop_token_ids: list[int] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    return_token_ids: bool | None = None
    include_reasoning: bool | None = None
    #: Any other member, sent as it is.
    extra: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if "thinking_token_budget" in (self.chat_template_kwargs or {}):
            raise ValueError("vLLM ignores thinking_token_budget in chat_template_kwargs. Move it up one level")
        for key in ("return_token_ids", "include_reasoning"):
            if getattr(self, key) is False:
                raise ValueError(f"`{key}` cannot be false, as the analysis needs what it returns. Remove it")
        reserved = {"model", "messages", "stream", "n", *self.__struct_fields__}
        if taken := reserved.intersection(self.extra or {}):
            raise ValueError(f"`{min(taken)}` cannot go under extra: the plan or the runner sets it. Take it out")
        require_sendable([self.extra, self.chat_template_kwargs])

    def members(self) -> dict[str, Any]:
        """What was set, as it goes into the request's JSON."""
        named: dict[str, Any] = msgspec.to_builtins(self)
        extra: dict[str, Any] = named.pop("extra", {})
        return named | extra


class Sweep(Struct, frozen=True, omit_defaults=True):
    """The `[sweep]` table. Every case is sent with every combination of these lists, once for each seed."""

    thinking_token_budget: list[Budget] | None = None
    max_tokens: list[Count] | None = None
    reasoning_effort: list[Effort] | None = None
    temperature: list[Temperature] | None = None
    top_p: list[TopP] | None = None
    top_k: list[int] | None = None
    min_p: list[MinP] | None = None
    seed: list[int] | None = None
    stop: list[list[str]] | None = None
    stop_token_ids: list[list[int]] | None = None
    chat_template_kwargs: list[dict[str, Any]] | None = None
    extra: list[dict[str, Any]] | None = None
    #: Short for `seed = [0, 1, ...]`, with so many.
    seeds: Annotated[int, Meta(ge=1)] | None = None
    #: The code of a finding. The sweep stops at the first request that has it.
    until: str | None = None

    def __post_init__(self) -> None:
        if self.seeds and self.seed is not None:
            raise ValueError("`seeds` counts the seeds and `seed` lists them. Keep one of the two")
        for key, values in self._lists().items():
            _validate_list(key, values)
        faults = [code for code in CODES if code != POST_STOP_TAIL]
        if self.until is not None and self.until not in faults:
            advice = tomlfiles.suggestion(self.until, faults, cutoff=0.8)  # many codes look alike
            raise ValueError(f"`until` takes the code of a fault, and `{shorten(self.until)}` is none. {advice}")

    @property
    def axes(self) -> dict[str, list[Any]]:
        """The lists whose combinations are the settings. A seed is no part of a setting."""
        return {key: values for key, values in self._lists().items() if key != "seed"}

    @property
    def setting_count(self) -> int:
        return math.prod(map(len, self.axes.values()))

    @property
    def seed_count(self) -> int:
        return self.seeds or len(self.seed or ()) or 1

    def settings(self) -> list[dict[str, Any]]:
        axes = self.axes
        return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]

    def all_seeds(self) -> Sequence[int]:
        """Empty if the sweep leaves the seed alone."""
        return self.seed or range(self.seeds or 0)

    def varied_members(self) -> set[str]:
        """The members of a request that it sets."""
        names = {name for key, values in self.axes.items() for value in values for name in members_of({key: value})}
        return names | {"seed"} if self.seeds or self.seed else names

    def _lists(self) -> dict[str, list[Any]]:
        return {key: value for key, value in msgspec.structs.asdict(self).items() if isinstance(value, list)}


def members_of(setting: dict[str, Any]) -> dict[str, Any]:
    """One of a sweep's settings, as it goes into the request's JSON."""
    return RequestSettings(**setting).members()


def require_sendable(value: object) -> None:
    """TOML has values that JSON lacks."""
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        raise ValueError("a date, nan or inf cannot be sent as JSON. Put it in quotes") from None


def _validate_list(key: str, values: list[Any]) -> None:
    if not values:
        raise ValueError(f"`{key}` is an empty list. Give it a value, or remove it")
    distinct = {json.dumps(members_of({key: value}), sort_keys=True) for value in values}
    if len(distinct) < len(values):
        raise ValueError(f"`{key}` has the same value twice. Remove one; `seeds` is what repeats a setting")
