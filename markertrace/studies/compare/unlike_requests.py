"""Where requests could not be paired, what they asked for may explain a difference as well as the builds do."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from markertrace.asked import DIGEST_PREFIX, PROMPT_KEYS
from markertrace.studies.compare.sides import Side
from markertrace.studies.compare.wording import listing


def unlike_settings(a: Side, b: Side) -> list[str]:
    """The settings whose values, or whose mix of values, differ. A bare receipt shows only the budget."""
    with_bodies = a.has_bodies and b.has_bodies
    in_a, in_b = _settings_of(a, with_bodies), _settings_of(b, with_bodies)
    if not in_a or not in_b:
        return []
    unlike = []
    for key in sorted({key for settings in (*in_a, *in_b) for key in settings}):
        values_a = Counter(settings.get(key, "not set") for settings in in_a)
        values_b = Counter(settings.get(key, "not set") for settings in in_b)
        if values_a.keys() != values_b.keys():
            unlike.append(_describe(key, values_a, values_b))
        elif any(values_a[value] * len(in_b) != values_b[value] * len(in_a) for value in values_a):
            unlike.append(f"the mix of {key}")
    return unlike


def _settings_of(side: Side, with_bodies: bool) -> list[dict[str, str]]:
    if with_bodies:
        return [dict(each.asked.settings) for each in side.observations if each.asked]
    described = (each for each in side.observations if each.is_described)
    return [{} if each.budget is None else {"thinking_token_budget": str(each.budget)} for each in described]


def _describe(key: str, values_a: Iterable[str], values_b: Iterable[str]) -> str:
    if key in PROMPT_KEYS:
        return "their prompts"
    if any(value.startswith(DIGEST_PREFIX) for value in (*values_a, *values_b)):
        return key
    return f"{key} ({_in_order(values_a)} in A; {_in_order(values_b)} in B)"


def _in_order(values: Iterable[str]) -> str:
    return listing(sorted(values, key=lambda value: (len(value), value)))  # so that 8 comes before 16
