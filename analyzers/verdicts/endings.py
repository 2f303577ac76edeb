"""Why an output ended, as far as the traced settings show."""

from __future__ import annotations

from markertrace.analyzers.facts.client import Choice
from markertrace.analyzers.verdicts.model import RankTrace
from markertrace.format.bodies import Settings

#: The engine decides these outside the workers, so no trace can prove them.
ON_THE_RESPONSES_WORD = ("stop_string", "repetition", "abort")


def ending_of(settings: Settings, choice: Choice) -> str | None:
    """What ended the response, or None if the settings do not explain its finish_reason."""
    if choice.finish_reason in ("repetition", "abort"):
        return choice.finish_reason
    if choice.finish_reason == "stop":
        return _stop(settings, choice)
    if choice.finish_reason == "length":
        return _cap(settings, choice)
    if choice.finish_reason == "tool_calls":  # the API server puts this in place of either
        return _stop(settings, choice) or _cap(settings, choice)
    return None


def _stop(settings: Settings, choice: Choice) -> str | None:
    last = choice.tokens[-1] if choice.tokens else None
    if last in settings.stop_ids and choice.stop_reason in (None, last):
        return "stop_token"
    return "stop_string" if isinstance(choice.stop_reason, str) else None


def _cap(settings: Settings, choice: Choice) -> str | None:
    if len(choice.tokens) == settings.max_tokens:
        return "max_tokens"
    if settings.prompt_length + len(choice.tokens) == settings.max_length:
        return "max_model_len"
    return None


def engine_stop(rank: RankTrace) -> tuple[int, str] | None:
    """The count of tokens and the finish_reason at the first stop token or cap, if the commits reach one."""
    settings, tokens = rank.settings, rank.tokens
    stops = [(tokens.index(stop) + 1, "stop") for stop in settings.stop_ids if stop in tokens]
    room = settings.max_length - settings.prompt_length if settings.max_length else None
    caps = [(cap, "length") for cap in (settings.max_tokens, room) if cap and cap <= len(tokens)]
    return min([*stops, *caps], key=lambda end: end[0], default=None)  # in a tie, the stop token comes first
