"""Sorts many steps' slabs by request, in bulk: at 256 requests a step there is no time to visit each in Python."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from markertrace.runtime_patches.tracer import layout
from markertrace.runtime_patches.tracer.requests import Stay

_LETTERS = bytes.maketrans(bytes(range(len(layout.MARK_LETTERS))), layout.MARK_LETTERS.encode())


class Collated:
    """`shares` holds, for each stay that has slabs here: (stay, first slab, last + 1, first token, last + 1, plain).

    A plain share has no store and no contradiction, so its tokens and letters say everything.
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
        self._contradictory = (grown != kept) | (kept > slabs[:, layout.SAMPLED, 0])
        self._contradictory[misplaced.ravel().nonzero()[0] // width] = True
        self._eventful = self._contradictory.copy()
        self._eventful[(marks.ravel() == layout.STORED).nonzero()[0] // width] = True

        committed = (rows < kept[:, None]).ravel().nonzero()[0]
        self.tokens: list[int] = slabs[:, layout.TOKEN].ravel()[committed].tolist()
        self.seen = marks.ravel()[committed].astype(np.uint8).tobytes().translate(_LETTERS)
        spans = np.concatenate(([0], kept.cumsum()))[bounds]
        events = self._eventful.nonzero()[0].searchsorted(bounds)
        self.shares = zip(
            [stays[i] for i in present.tolist()], *bounds.T.tolist(), *spans.T.tolist(),
            (events[:, 0] == events[:, 1]).tolist(), strict=True,
        )  # fmt: skip

    def contradicts(self, first: int, last: int) -> bool:
        """A request's length moved in a way that its sampled tokens and observed rows do not explain."""
        return bool(self._contradictory[first:last].any())

    def stores(self, first: int, last: int, steps_before: int) -> Iterator[list[Any]]:
        for offset in self._eventful[first:last].nonzero()[0].tolist():
            slab, kept = self._slabs[first + offset], int(self._kept[first + offset])
            for row, (note, real) in enumerate(zip(slab.T.tolist(), slab.view(np.float32).T.tolist(), strict=True)):
                if note[layout.MARK] == layout.STORED:
                    yield [
                        *(steps_before + offset + 1, note[layout.POSITION], row, kept, note[layout.STORED_TOKEN]),
                        *(_number(real[layout.LOGIT]), _number(real[layout.PROBABILITY]), note[layout.TOP_TOKEN]),
                        *(note[layout.BUDGET], note[layout.LAST_OPEN], note[layout.LAST_CLOSE]),
                    ]

    def steps(self, first: int, last: int, steps_before: int) -> Iterator[list[Any]]:
        for i in range(first, last):
            rows = bytes(self._slabs[i, layout.MARK].tolist()).rstrip(b"\0").translate(_LETTERS).decode()
            yield [steps_before + i - first + 1, int(self._before[i]), int(self._kept[i]), rows]


def _number(value: float) -> float | str:
    """Seven digits are all that a float32 has, and JSON has no infinity."""
    return float(f"{value:.7g}") if math.isfinite(value) else str(value)
