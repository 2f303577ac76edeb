"""What a request asked for, in a form that is equal for two requests only if the model got the same task."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

#: Greedy and seeded requests should give the same tokens again. A bare receipt does not show which a request is.
Sampling = Literal["greedy", "seeded", "unseeded", "not_recorded"]
SEED = "seed"
PROMPT_KEYS = ("messages", "prompt", "input", "token_ids")
#: They name a request or shape its reply's wrapping. The model's name is compared with the builds.
_LABELS = {"model", "request_id", "user", "cache_salt", "return_token_ids", "stream_options"}
_DEFAULTS = {"stream": False, "n": 1, SEED: -1}
_MAX_VALUE_SHOWN = 40
DIGEST_PREFIX = "sha256:"


class Asked(NamedTuple):
    #: Each member of the body but the seed, as JSON. A digest stands for a long one.
    settings: tuple[tuple[str, str], ...]
    seed: int | None
    sampling: Sampling

    @property
    def choices(self) -> int:
        count = dict(self.settings).get("n", "")
        return int(count) if count.isdigit() else 1

    def draw(self, choice: int) -> Hashable | None:
        """Equal for outputs that rest on the same luck, and None for one that has its own."""
        prompt = tuple(value for key, value in self.settings if key in PROMPT_KEYS)
        if self.sampling == "greedy":
            return prompt, None
        if self.seed is None:
            return None
        return prompt, self.seed + choice  # vLLM seeds each further choice with the next number


def asked_in(body: dict[str, Any]) -> Asked | None:
    """None if the body has no prompt."""
    given = {key: value for key, value in body.items() if key not in _LABELS and _changes_something(key, value)}
    if not any(key in given for key in PROMPT_KEYS):
        return None
    seed = given.pop(SEED) if isinstance(given.get(SEED), int) else None
    sampling: Sampling = "unseeded" if seed is None else "seeded"
    if given.get("temperature") == 0 or given.get("top_k") == 1:
        sampling = "greedy"
    return Asked(tuple((key, _as_text(given[key])) for key in sorted(given)), seed, sampling)


def _changes_something(key: str, value: object) -> bool:
    return value is not None and value != _DEFAULTS.get(key)


def _as_text(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = json.dumps(value, sort_keys=True)
    return text if len(text) <= _MAX_VALUE_SHOWN else DIGEST_PREFIX + hashlib.sha256(text.encode()).hexdigest()
