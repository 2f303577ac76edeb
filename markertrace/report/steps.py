"""Each rank's steps and stores. Ranks that recorded the very same are shown once."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from markertrace.format.records import BYPASSED, STORED, UNSEEN
from markertrace.report.schema import Output, Rank, Step, Store
from markertrace.report.windows import windows

MOST_LANES, MOST_STEPS, MOST_ROWS, MOST_STORES = 4, 48, 16, 12
_DOUBTS = {BYPASSED: "bypassed", UNSEEN: "unseen"}


class Box(NamedTuple):
    """A step with the kind of each of its rows, or a gap of `left_out` steps."""

    number: int = 0
    at: int = 0
    rows: tuple[str, ...] = ()
    left_out: int = 0


class Lane(NamedTuple):
    ranks: list[int]
    has_every_step: bool
    boxes: list[Box]
    stores: list[Store]
    store_count: int
    kept_count: int


def lanes(output: Output) -> list[Lane]:
    alike: dict[object, list[Rank]] = {}
    for rank in output.ranks:
        if rank.stores or rank.steps:
            alike.setdefault((tuple(rank.stores), tuple(rank.steps)), []).append(rank)
    groups = sorted(alike.values(), key=lambda ranks: not ranks[0].stores)
    return [_lane(ranks, output) for ranks in groups]


def _lane(ranks: list[Rank], output: Output) -> Lane:
    rank = ranks[0]
    kept_first = sorted(rank.stores, key=lambda store: not store.kept)
    stores = sorted(kept_first[:MOST_STORES], key=lambda store: (store.step, store.row))
    steps = [_box(step) for step in rank.steps] or list(_boxes_of_stores(rank.stores))
    boxes: list[Box] = []
    for window, shown in windows(len(steps), _landmarks(steps, output), MOST_STEPS):
        boxes += steps[window.start : window.stop] if shown else [Box(left_out=len(window))]
    kept = sum(store.kept for store in rank.stores)
    return Lane([each.rank for each in ranks], bool(rank.steps), boxes, stores, len(rank.stores), kept)


def _landmarks(steps: list[Box], output: Output) -> Iterator[int]:
    for kind in ("kept", "bypassed", "thrown"):
        yield from (place for place, step in enumerate(steps) if kind in step.rows)
    for line in output.budget_lines[:3]:
        yield next((place for place, step in enumerate(steps) if step.at >= line), len(steps) - 1)


def _box(step: Step) -> Box:
    return Box(step.step, step.index, tuple(_row(letter, row < step.kept) for row, letter in enumerate(step.rows)))


def _row(letter: str, committed: bool) -> str:
    if letter == STORED:
        return "kept" if committed else "thrown"
    return _DOUBTS.get(letter, "committed" if committed else "dropped")


def _boxes_of_stores(stores: list[Store]) -> Iterator[Box]:
    """Without step detail, all that is known of a step is its stores."""
    by_step: dict[int, dict[int, Store]] = {}
    for store in stores:
        by_step.setdefault(store.step, {})[store.row] = store
    for number, stored in by_step.items():
        last = stored[max(stored)]
        kinds = {row: _row(STORED, store.kept) for row, store in stored.items()}
        rows = tuple(kinds.get(row, "unrecorded") for row in range(min(last.row, MOST_ROWS) + 1))
        yield Box(number, last.index - last.row, rows)
