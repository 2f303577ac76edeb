"""Which parts of a long sequence to show."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

_MOST_LANDMARKS = 12


def windows(length: int, landmarks: Iterable[int], room: int) -> Iterator[tuple[range, bool]]:
    """All of `range(length)` in pieces, each with whether it is shown. Give the landmarks that matter most first."""
    if length <= room:
        yield range(length), True
        return
    chosen: list[int] = []
    least_reach = room // _MOST_LANDMARKS // 2
    for landmark in (*landmarks, 0):
        if 0 <= landmark < length and all(abs(landmark - other) >= least_reach for other in chosen):
            chosen.append(landmark)
            if len(chosen) == _MOST_LANDMARKS:
                break
    reach, done = room // len(chosen) // 2, 0
    for landmark in sorted(chosen):
        first, until = max(landmark - reach, done), min(landmark + reach, length)
        if first > done:
            yield range(done, first), False
        yield range(first, until), True
        done = until
    if done < length:
        yield range(done, length), False
