"""Which parts of a long sequence to show."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

MAX_LANDMARKS = 12


def windows(length: int, landmarks: Iterable[int], room: int) -> Iterator[tuple[range, bool]]:
    """All of `range(length)` in pieces, each with whether it is shown. Give the landmarks that matter most first."""
    if length <= room:
        yield range(length), True
        return
    chosen = _spread_out(landmarks, length, min_distance=room // MAX_LANDMARKS // 2)
    reach = room // len(chosen) // 2
    done = 0
    for landmark in sorted(chosen):
        first = max(landmark - reach, done)
        until = min(landmark + reach, length)
        if first > done:
            yield range(done, first), False
        yield range(first, until), True
        done = until
    if done < length:
        yield range(done, length), False


def _spread_out(landmarks: Iterable[int], length: int, min_distance: int) -> list[int]:
    """The first landmarks that lie apart from each other. The beginning counts as the last one."""
    chosen: list[int] = []
    for landmark in (*landmarks, 0):
        if 0 <= landmark < length and all(abs(landmark - other) >= min_distance for other in chosen):
            chosen.append(landmark)
        if len(chosen) == MAX_LANDMARKS:
            break
    return chosen
