"""The device's side of tracing the V2 runner: sees the budget's own stores, and leaves a slab for each request."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from markertrace.format.header import Markers
from markertrace.runtime_patches.tracer import kernels
from markertrace.runtime_patches.tracer.layout import FIELDS, Shape

_STEPS_BEFORE_WRAP = 1 << 30


def scratch_stride(ids: list[int], vocabulary: int) -> int:
    """The shortest row in which no two (row, id) pairs share a cell.

    Triton compiles one binary for strides that 16 divides and another for the rest. Matching the logits on that
    point makes the launch on the scratch run the very binary that then stores to them.
    """
    return next(
        stride
        for stride in itertools.count(2)
        if (stride % 16 == 0) == (vocabulary % 16 == 0) and len({token % stride for token in ids}) == len(ids)
    )


class Observer:
    """The stock kernel never reads the logits. So when it is launched on a zeroed scratch, what appears there is
    its own decision, even for a logit that was 1e9 already.
    """

    def __init__(self, markers: Markers, shape: Shape, device: Any) -> None:
        ids = sorted(set(markers.forced_end))
        self._shape, self._id_count = shape, len(ids)
        self._padded_rows = 1 << (shape.rows - 1).bit_length()
        self._stride = scratch_stride(ids, shape.vocabulary)
        self._ids = torch.tensor(ids, dtype=torch.int32, device=device)
        cells = shape.slots * shape.rows * self._stride + shape.vocabulary
        self._scratch = torch.zeros(cells, dtype=torch.float32, device=device)
        self._notes = torch.zeros(shape.slots, FIELDS, shape.rows, dtype=torch.int32, device=device)
        slabs = torch.zeros_like(self._notes)
        self._slabs = [slabs[:count] for count in range(shape.slots + 1)]
        self._step = 1

    def begin_step(self) -> None:
        self._step = self._step % _STEPS_BEFORE_WRAP + 1

    def before_store(self, stock: Any, grid: tuple[int], args: tuple[Any, ...], constants: dict[str, Any]) -> None:
        logits, logits_stride, slots, budgets, _, _, lengths, _, local_rows, last_opens, last_closes = args[:11]
        if grid[0] > self._shape.slots * self._shape.rows:
            raise ValueError(f"the budget's kernel got {grid[0]} rows, more than the server's settings allow")
        stock[grid](self._scratch, self._stride, *args[2:], **constants)
        kernels.note_stores[grid](
            self._notes, self._step, self._scratch, self._stride, self._ids, logits, logits_stride, logits.shape[1],
            slots, local_rows, lengths, budgets, last_opens, last_closes, self._id_count, self._shape.rows,
        )  # fmt: skip

    def no_launch(self, mark: int, slots: Any, local_rows: Any, lengths: Any) -> None:
        grid = (slots.shape[0],)
        kernels.note_no_launch[grid](self._notes, self._step, mark, slots, local_rows, lengths, self._shape.rows)

    def after_commit(self, slots: Any, tokens: Any, counts: Any, lengths: Any) -> Any:
        slabs = self._slabs[slots.shape[0]]
        kernels.gather_slabs[(slots.shape[0],)](
            slabs, self._notes, self._step, slots, tokens, tokens.stride(0), tokens.shape[1], counts, lengths,
            self._shape.rows, self._padded_rows, num_warps=1,
        )  # fmt: skip
        return slabs

    def forget(self) -> None:
        """After a fault between the two launches, a store left on the scratch would be read again."""
        self._scratch.zero_()
