"""A time limit that several steps share."""

from __future__ import annotations

import math
import time


class Deadline:
    def __init__(self, seconds_from_now: float) -> None:
        self._at = time.monotonic() + seconds_from_now

    @property
    def has_passed(self) -> bool:
        return time.monotonic() >= self._at

    def seconds_left(self, *, at_least: float = 0, at_most: float = math.inf) -> float:
        """`at_least` gives a step that must be tried some time even when none is left. `at_most` prevails over it."""
        return min(max(self._at - time.monotonic(), at_least), at_most)
