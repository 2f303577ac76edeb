"""Sorts many steps' slabs by request, in bulk: at 256 requests a step there is no time to visit each in Python."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from markertrace.runtime_patches.tracer import layout
from markertrace.runtime_patches.tracer.requests import Stay

_LETTERS = bytes.maketrans(bytes(range(len(layout.MARK_LETTERS))), layout.MARK_LETTERS.encode())


class Collated:
    """`shares` holds, for each stay that has slabs here: the stay; the bounds of its slabs, of its `tokens` and of its
    `stores`; and whether its length moved only as its sampled tokens and observed rows explain.
    """

    def __init__(self, slabs: NDArray[np.int32], base: int, stays: Sequence[Stay]) -> None:
        count, _, width = slabs.shape
        slots = slabs[:, layout.SLOT, 0]
        order = np.argsort(slots.astype(np.uint16) if slots.max() < 0xFFFF else slots.view(np.uint32), kind="stable")
        self._slabs = slabs = slabs.take(order, axis=0)
        keys = slabs[:, layout.SLOT, 0].astype(np.uint32).astype(np.int64) * (count + 1) + order
        facts = np.array([(s.slot, s.first, s.until, s.known_length) for s in stays], np.int64)
        bounds = keys.searchsorted(facts[:, :1] * (count + 1) + (facts[:, 1:3] - base).clip(0, count))
        present = (bounds[:, 1] > bounds[:, 0]).nonzero()[0]
        bounds = bounds[present]

        lengths = slabs[:, layout.LENGTH, 0]
        self._before = before = np.concatenate((lengths[:1], lengths[:-1]))
        before[bounds[:, 0]] = facts[present, 3]
        grown = lengths - before
        self._kept = kept = grown.clip(0, width)
        rows = np.arange(width, dtype=np.int32)
        marks = np.ascontiguousarray(slabs[:, layout.MARK])
        misplaced = (marks != layout.UNSEEN) & (slabs[:, layout.POSITION] != before[:, None] + rows)
        contradictory = (grown != kept) | (kept > slabs[:, layout.SAMPLED, 0])
        contradictory[misplaced.ravel().nonzero()[0] // width] = True
        wrong = contradictory.nonzero()[0].searchsorted(bounds)
        self._stored, stored_rows = np.divmod((marks.ravel() == layout.STORED).nonzero()[0], width)
        self._notes = np.ascontiguousarray(slabs[self._stored, :, stored_rows]), stored_rows

        committed = (rows < kept[:, None]).ravel().nonzero()[0]
        self.tokens: list[int] = slabs[:, layout.TOKEN].ravel()[committed].tolist()
        self.seen = marks.ravel()[committed].astype(np.uint8).tobytes().translate(_LETTERS)
        spans = np.concatenate(([0], kept.cumsum()))[bounds]
        stores = self._stored.searchsorted(bounds)
        self.shares = zip(
            [stays[i] for i in present.tolist()], *bounds.T.tolist(), *spans.T.tolist(), *stores.T.tolist(),
            (wrong[:, 0] == wrong[:, 1]).tolist(), strict=True,
        )  # fmt: skip

    @functools.cached_property
    def stores(self) -> list[list[Any]]:
        """As a `stores` record has them, but with the slab's number in place of the step's."""
        notes, rows = self._notes
        columns, reals = notes.T.tolist(), notes.view(np.float32).T.tolist()
        return list(map(list, zip(
            self._stored.tolist(), columns[layout.POSITION], rows.tolist(), self._kept[self._stored].tolist(),
            columns[layout.STORED_TOKEN], map(_number, reals[layout.LOGIT]), map(_number, reals[layout.PROBABILITY]),
            *(columns[field] for field in (layout.TOP_TOKEN, layout.BUDGET, layout.LAST_OPEN, layout.LAST_CLOSE)),
            strict=True,
        )))  # fmt: skip

    def steps(self, first: int, last: int, steps_before: int) -> Iterator[list[Any]]:
        for i in range(first, last):
            rows = bytes(self._slabs[i, layout.MARK].tolist()).rstrip(b"\0").translate(_LETTERS).decode()
            yield [steps_before + i - first + 1, int(self._before[i]), int(self._kept[i]), rows]


def _number(value: float) -> float | str:
    """Seven digits are all that a float32 has, and JSON has no infinity."""
    return float(f"{value:.7g}") if math.isfinite(value) else str(value)
