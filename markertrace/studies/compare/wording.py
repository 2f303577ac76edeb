"""The words and cells that the answer, the terminal's table and the page share."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

from markertrace.studies.compare.builds import BuildFact, is_source
from markertrace.studies.compare.measures import Measure
from markertrace.text import shorten

MAX_NAMED = 5
_RESULTS = {
    "higher_in_a": "higher in A",
    "higher_in_b": "higher in B",
    "within_chance": "within chance",
    "too_few": "too few to tell",
    "not_compared": "not compared",
}
_SHA256 = re.compile("[0-9a-f]{64}")
_HASH_DIGITS = 12
_LEAST_P_SHOWN = 0.0001


def listing(names: list[str], most: int = MAX_NAMED) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def tally(words: Iterable[str]) -> str:
    """Such as `3 forced, 1 repeated_close`."""
    counts = Counter(sorted(words))
    return listing([f"{number:,} {word}" for word, number in counts.most_common()], most=12)


def title(measure: Measure) -> str:
    return measure.name if measure.is_finding else measure.name.replace("_", " ")


def result(measure: Measure) -> str:
    text = _RESULTS[measure.result]
    if measure.p is None or not measure.differs:
        return text
    return f"{text} (p<{_LEAST_P_SHOWN})" if measure.p < _LEAST_P_SHOWN else f"{text} (p={measure.p:.2g})"


def build_values(fact: BuildFact, values: list[str]) -> str:
    if not values:
        return "not hashed" if is_source(fact) else "not recorded"
    return shorten("; ".join(value[:_HASH_DIGITS] if _SHA256.fullmatch(value) else value for value in values), 80)
