"""Each rank's steps and stores. Ranks that recorded the very same are shown once."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from markertrace.analyzers.receipts.entry import Output, OutputRank, OutputStep, OutputStore
from markertrace.format.records import BYPASSED, STORED, UNSEEN
from markertrace.report.windows import windows

MAX_LANES = 4
MAX_STEPS = 48
MAX_ROWS = 16
MAX_STORES = 12
_UNOBSERVED_KINDS = {BYPASSED: "bypassed", UNSEEN: "unseen"}


class StepBox(NamedTuple):
    """A step with the kind of each of its rows, or a gap of `left_out` steps."""

    number: int = 0
    at: int = 0
    rows: tuple[str, ...] = ()
    left_out: int = 0


class Lane(NamedTuple):
    """What is drawn for one rank, or for several that are alike."""

    ranks: list[int]
    has_every_step: bool
    boxes: list[StepBox]
    stores: list[OutputStore]
    store_count: int
    kept_count: int


def lanes(output: Output) -> list[Lane]:
    """Those with stores come first."""
    alike: dict[object, list[OutputRank]] = {}
    for rank in output.ranks:
        if rank.stores or rank.steps:
            alike.setdefault((tuple(rank.stores), tuple(rank.steps)), []).append(rank)
    groups = sorted(alike.values(), key=lambda ranks: not ranks[0].stores)
    return [_lane(ranks, output) for ranks in groups]


def _lane(ranks: list[OutputRank], output: Output) -> Lane:
    rank = ranks[0]
    kept_first = sorted(rank.stores, key=lambda store: not store.kept)
    stores = sorted(kept_first[:MAX_STORES], key=lambda store: (store.step or store.index - store.row, store.row))
    steps = [_box(step) for step in rank.steps] or list(_boxes_of_stores(rank.stores))
    boxes: list[StepBox] = []
    for window, is_shown in windows(len(steps), _landmarks(steps, output), MAX_STEPS):
        if is_shown:
            boxes += steps[window.start : window.stop]
        else:
            boxes.append(StepBox(left_out=len(window)))
    return Lane(
        ranks=[each.rank for each in ranks],
        has_every_step=bool(rank.steps),
        boxes=boxes,
        stores=stores,
        store_count=len(rank.stores),
        kept_count=sum(store.kept for store in rank.stores),
    )


def _landmarks(steps: list[StepBox], output: Output) -> Iterator[int]:
    for kind in ("kept", "bypassed", "thrown"):
        yield from (place for place, step in enumerate(steps) if kind in step.rows)
    for line in output.budget_lines[:3]:
        yield next((place for place, step in enumerate(steps) if step.at >= line), len(steps) - 1)


def _box(step: OutputStep) -> StepBox:
    rows = tuple(_row_kind(letter, committed=row < step.kept) for row, letter in enumerate(step.rows))
    return StepBox(step.step, step.index, rows)


def _row_kind(letter: str, committed: bool) -> str:
    if letter == STORED:
        return "kept" if committed else "thrown"
    return _UNOBSERVED_KINDS.get(letter, "committed" if committed else "dropped")


def _boxes_of_stores(stores: list[OutputStore]) -> Iterator[StepBox]:
    """Without step detail, all that is known of a step is its stores."""
    by_step: dict[int, dict[int, OutputStore]] = {}
    for store in stores:
        if store.step is not None:  # a log of markers only does not number its steps
            by_step.setdefault(store.step, {})[store.row] = store
    for number, stored in by_step.items():
        last = stored[max(stored)]
        kinds = {row: _row_kind(STORED, store.kept) for row, store in stored.items()}
        rows = tuple(kinds.get(row, "unrecorded") for row in range(min(last.row, MAX_ROWS) + 1))
        yield StepBox(number, last.index - last.row, rows)
