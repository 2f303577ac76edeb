"""Sorts many steps' slabs by request, in bulk: at 256 requests a step there is no time to visit each in Python.

A slab names only its slot. It belongs to the tenure that held that slot when the slab was numbered. So once the slabs
are sorted by slot, and by number within a slot, each tenure's slabs are one run, and so are its tokens and its stores.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from markertrace.format.bodies import Number, StepRow, Steps, StoreRow, Stores
from markertrace.runtime_patches.tracer import layout
from markertrace.runtime_patches.tracer.pacing import Pacer
from markertrace.runtime_patches.tracer.requests import SlotTenure

Words = NDArray[np.int32]
Indices = NDArray[np.intp]

_LETTERS = bytes.maketrans(bytes(range(len(layout.MARK_LETTERS))), layout.MARK_LETTERS.encode())


class RequestPart(NamedTuple):
    """Where one tenure's slabs, tokens and stores lie in a `Collated`. Each `end` is one past the last."""

    tenure: SlotTenure
    first_slab: int
    end_slab: int
    first_token: int
    end_token: int
    first_store: int
    end_store: int
    consistent: bool  # each row is clear, and its length moved only as its sampled tokens and observed rows explain


@dataclass(frozen=True)
class Collated:
    """Slabs in order of slot and then of step, with what they committed and stored."""

    per_request: Iterator[RequestPart]  # made as they are read, in the tenures' order, for those with slabs here
    tokens: bytes  # as int32
    observations: str  # a letter for each token
    slabs: Words
    lengths_before: Words  # for each slab, its request's length before that step
    rows_kept: Words  # for each slab
    store_places: Indices  # for each store, its slab times the rows in a slab, plus its row

    def stores(self, part: RequestPart, steps_before: int) -> Stores:
        rows = []
        for place in self.store_places[part.first_store : part.end_store].tolist():
            slab, row = divmod(place, self.slabs.shape[2])
            step = steps_before + slab - part.first_slab + 1
            rows.append(store_row(self.slabs[slab], row, self.rows_kept.item(slab), step))
        return Stores(rows)

    def why_inconsistent(self, part: RequestPart) -> str:
        if (self.slabs[part.first_slab : part.end_slab, layout.MARK] == layout.UNCLEAR).any():
            return "the budget stored two different tokens on one of its rows, or a value that forces nothing"
        return "its length changed outside the steps that were observed"

    def steps(self, part: RequestPart, steps_before: int) -> Steps:
        rows = []
        for step, slab in enumerate(range(part.first_slab, part.end_slab), start=steps_before + 1):
            observed_rows = np.trim_zeros(self.slabs[slab, layout.MARK], "b")
            position, rows_kept = self.lengths_before.item(slab), self.rows_kept.item(slab)
            rows.append(StepRow(step, position, rows_kept, letters_of(observed_rows)))
        return Steps(rows)


def store_row(slab: Words, row: int, rows_kept: int, step: int) -> StoreRow:
    """The store that was noted on one row of a slab."""
    note = slab[:, row]
    words, reals = note.tolist(), note.view(np.float32)
    return StoreRow(
        step=step,
        position=words[layout.POSITION],
        row=row,
        rows_kept=rows_kept,
        token=words[layout.STORED_TOKEN],
        logit=_number(reals.item(layout.LOGIT)),
        probability=_number(reals.item(layout.PROBABILITY)),
        top_token=words[layout.TOP_TOKEN],
        budget=words[layout.BUDGET],
        last_open=words[layout.LAST_OPEN],
        last_close=words[layout.LAST_CLOSE],
    )


class _Runs(NamedTuple):
    """The tenures that have slabs here."""

    tenures: list[SlotTenure]
    bounds: Indices  # a row for each: its first sorted slab, and one past its last


def collate(slabs: Words, first_number: int, tenures: Sequence[SlotTenure], pacer: Pacer) -> Collated:
    """`slabs` are as the ring gave them, and `first_number` is the ring's number for the first."""
    order = _order_by_slot(slabs)
    slabs = slabs.take(order, axis=0)
    pacer.pause_if_due()
    runs = _find_runs(slabs, order, first_number, tenures)
    rows_in_a_slab = slabs.shape[2]
    pacer.pause_if_due()

    # vLLM may trim a step, so what it kept is read from how the request's length grew.
    lengths_before = _lengths_before(slabs, runs)
    growth = slabs[:, layout.LENGTH, 0] - lengths_before
    rows_kept = _clip(growth, rows_in_a_slab)
    is_kept = np.arange(rows_in_a_slab, dtype=np.int32) < rows_kept[:, None]
    kept_places = np.flatnonzero(is_kept)

    marks = _field(slabs, layout.MARK)
    store_places = np.flatnonzero(marks == layout.STORED)
    inconsistent = _inconsistent_slabs(slabs, marks, lengths_before, growth)
    pacer.pause_if_due()

    # Each list of places is sorted, so a tenure's share of it is found by bisection.
    place_bounds = runs.bounds * rows_in_a_slab
    first_slabs, end_slabs = runs.bounds.T.tolist()
    first_tokens, end_tokens = kept_places.searchsorted(place_bounds).T.tolist()
    first_stores, end_stores = store_places.searchsorted(place_bounds).T.tolist()
    first_faults, end_faults = inconsistent.searchsorted(runs.bounds).T
    consistent = (first_faults == end_faults).tolist()
    columns = runs.tenures, first_slabs, end_slabs, first_tokens, end_tokens, first_stores, end_stores, consistent
    pacer.pause_if_due()
    return Collated(
        per_request=map(RequestPart._make, zip(*columns, strict=True)),
        tokens=_field(slabs, layout.TOKEN).take(kept_places).tobytes(),
        observations=letters_of(marks.take(kept_places)),
        slabs=slabs,
        lengths_before=lengths_before,
        rows_kept=rows_kept,
        store_places=store_places,
    )


def _order_by_slot(slabs: Words) -> Indices:
    """The sort is stable, so a slot's slabs stay in order of step. Padding has slot -1, which as unsigned goes last."""
    slots = slabs[:, layout.SLOT, 0]
    fits_16_bits = slots.max() < 0xFFFF  # numpy then sorts in linear time
    return slots.astype(np.uint16 if fits_16_bits else np.uint32).argsort(kind="stable")


def _find_runs(sorted_slabs: Words, order: Indices, first_number: int, tenures: Sequence[SlotTenure]) -> _Runs:
    """Gives each slab a key that rises with its slot and then with its number, and bisects for each tenure's ends."""
    count = len(order)
    keys_in_a_slot = count + 1
    keys = sorted_slabs[:, layout.SLOT, 0].view(np.uint32).astype(np.int64) * keys_in_a_slot + order
    slots = np.array([tenure.slot for tenure in tenures])
    numbers = np.array([[tenure.first_slab for tenure in tenures], [tenure.end_slab for tenure in tenures]])
    numbers_here = _clip(numbers - first_number, count)
    bounds = keys.searchsorted((slots * keys_in_a_slot + numbers_here).T)
    present = np.flatnonzero(bounds[:, 0] < bounds[:, 1])
    return _Runs([tenures[index] for index in present.tolist()], bounds[present])


def _lengths_before(slabs: Words, runs: _Runs) -> Words:
    """Within a run it is the previous slab's length. At a run's start, it is the last that the writer knew."""
    lengths = np.zeros(len(slabs), np.int32)
    lengths[1:] = slabs[:-1, layout.LENGTH, 0]
    lengths[runs.bounds[:, 0]] = [tenure.known_length for tenure in runs.tenures]
    return lengths


def _inconsistent_slabs(slabs: Words, marks: Words, lengths_before: Words, growth: Words) -> Indices:
    """The slabs whose request shrank, grew past what was sampled, was observed elsewhere, or has an unclear row."""
    rows_in_a_slab = slabs.shape[2]
    inconsistent = (growth < 0) | (growth > np.minimum(slabs[:, layout.SAMPLED, 0], rows_in_a_slab))
    expected_positions = lengths_before[:, None] + np.arange(rows_in_a_slab, dtype=np.int32)
    misplaced = (marks != layout.UNSEEN) & (_field(slabs, layout.POSITION) != expected_positions)
    inconsistent[np.flatnonzero(misplaced | (marks == layout.UNCLEAR)) // rows_in_a_slab] = True
    return np.flatnonzero(inconsistent)


def _field(slabs: Words, field: int) -> Words:
    """One field of every slab, as a contiguous [slab, row]. `take` copies whole rows, which slicing does not."""
    return slabs.take([field], axis=1)[:, 0]


def _clip(values: NDArray[Any], largest: int) -> Any:
    """Several times quicker than numpy's own on short arrays."""
    return np.minimum(np.maximum(values, 0), largest)


def letters_of(marks: Words) -> str:
    return marks.astype(np.uint8).tobytes().translate(_LETTERS).decode("latin-1")


def _number(value: float) -> Number:
    """Seven digits are all that a float32 has, and JSON has no infinity."""
    return float(f"{value:.7g}") if math.isfinite(value) else str(value)
