"""How a prompt leaves the reasoning: open, closed, or with no marker at all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from markertrace.analyzers.findings.conventions import Roles
from markertrace.format.bodies import Settings
from markertrace.format.header import Markers
from markertrace.format.records import occurrences

#: A template that switches thinking off may put this many line breaks after its close.
_MAX_TOKENS_AFTER_A_TEMPLATES_CLOSE = 2


class PromptEnd(NamedTuple):
    #: The tokens that follow the open marker, if the prompt leaves a span open.
    since_open: int | None = None
    open_position: int = -1
    opened_in_earlier_turn: bool = False
    #: The tokens that follow the close, if it is in the turn that the output goes on with.
    since_close: int | None = None
    #: Its last ids, as far as a marker can begin in them. It is empty where they are not known.
    last_ids: Sequence[int] = ()


def prompt_end_of_ids(prompt: Sequence[int], markers: Markers, roles: Roles) -> PromptEnd:
    last_open = max(occurrences(prompt, markers.start), default=-1)
    last_close = max(occurrences(prompt, markers.natural_end), default=-1)
    turn_follows = _turn_follows(prompt, last_open, last_close, markers, roles)
    return _prompt_end(len(prompt), last_open, last_close, turn_follows, prompt, markers)


def prompt_end_of_trace(settings: Settings, prompt: Sequence[int], markers: Markers, roles: Roles) -> PromptEnd:
    """`prompt` is empty where no response holds it."""
    last_open, last_close = settings.last_open, settings.last_close
    if prompt:
        turn_follows = _turn_follows(prompt, last_open, last_close, markers, roles)
    elif last_open >= 0 and roles.get("turn_start"):
        turn_follows = settings.turn_after_open
    else:
        turn_follows = None
    return _prompt_end(settings.prompt_length, last_open, last_close, turn_follows, prompt or settings.lead, markers)


def _turn_follows(
    prompt: Sequence[int], last_open: int, last_close: int, markers: Markers, roles: Roles
) -> bool | None:
    """Whether a turn starts after the prompt's last marker. None if it has none, or turns cannot be told."""
    if last_open == last_close or not roles.get("turn_start"):
        return None
    after = last_open + len(markers.start) if last_open > last_close else last_close + len(markers.natural_end)
    return not set(roles["turn_start"]).isdisjoint(prompt[after:])


def _prompt_end(
    length: int, last_open: int, last_close: int, turn_follows: bool | None, ids: Sequence[int], markers: Markers
) -> PromptEnd:
    last_ids = ids[-max(map(len, markers)) :]
    if last_open > last_close:
        since_open = length - last_open - len(markers.start)
        return PromptEnd(since_open, last_open, opened_in_earlier_turn=bool(turn_follows), last_ids=last_ids)
    since_close = length - last_close - len(markers.natural_end)
    if turn_follows is None:
        turn_follows = since_close > _MAX_TOKENS_AFTER_A_TEMPLATES_CLOSE
    if last_close < 0 or turn_follows:
        return PromptEnd(last_ids=last_ids)
    return PromptEnd(since_close=since_close, last_ids=last_ids)
