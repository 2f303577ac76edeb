"""The device's side of tracing the V2 runner: sees the budget's own stores, and leaves a slab for each request."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection
from typing import Any

import torch

from markertrace.format.header import Markers
from markertrace.runtime_patches.tracer import kernels
from markertrace.runtime_patches.tracer.launchers import ALIGNMENT, Launcher, variant_of
from markertrace.runtime_patches.tracer.layout import FIELDS, Shape, step_after

#: vLLM makes the logits float32, but a custom processor may return them narrower.
_LOGIT_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def scratch_stride(ids: Collection[int], aligned: bool) -> int:
    """The shortest row in which no two (row, id) pairs share a cell. `aligned` is whether 16 is to divide it."""
    return next(
        stride
        for stride in itertools.count(2)
        if (stride % ALIGNMENT == 0) == aligned and len({token % stride for token in ids}) == len(ids)
    )


class Scratch:
    """Zeros that stand in for the logits, in rows that overlap, as only the forced tokens' cells are ever written."""

    def __init__(self, ids: Collection[int], shape: Shape, device: Any) -> None:
        self._strides = {aligned: scratch_stride(ids, aligned) for aligned in (False, True)}
        cells = shape.slots * shape.rows * max(self._strides.values()) + shape.vocabulary
        self._zeros = torch.zeros(cells, dtype=torch.float32, device=device)
        self._views = {dtype: self._zeros.view(dtype) for dtype in _LOGIT_TYPES}

    def like(self, dtype: Any, stride: int) -> tuple[Any, int]:
        """A tensor and a stride for which Triton picks the same compiled kernel as for such logits."""
        return self._views.get(dtype, self._zeros), self._strides[stride % ALIGNMENT == 0]

    def clear(self) -> None:
        self._zeros.zero_()


class Observer:
    """Launches the budget's kernel on a scratch, and the tracer's own kernels around it.

    The budget's kernel never reads the logits. So what appears on a zeroed scratch is its own decision, even for a
    logit that was 1e9 already. The tracer's kernels are specialised on nothing, so their variants are just the types
    of vLLM's tensors.
    """

    def __init__(
        self, markers: Markers, shape: Shape, device: Any, budget_kernel: Any, launcher: Callable[[Any], Launcher]
    ) -> None:
        ids = sorted(set(markers.forced_end))
        self._max_rows = shape.slots * shape.rows
        self._ids = torch.tensor(ids, dtype=torch.int32, device=device)
        self._scratch = Scratch(ids, shape, device)
        self.notes = torch.zeros(shape.slots, FIELDS, shape.rows, dtype=torch.int32, device=device)
        self.step = 1

        self._budget = launcher(budget_kernel)
        self._note_stores = launcher(kernels.note_stores)
        self._note_no_launch = launcher(kernels.note_no_launch)
        self._gather_slabs = launcher(kernels.gather_slabs)
        self._stores_keywords = {"MARKER_IDS": len(ids), "ROWS": shape.rows}
        self._no_launch_keywords = {"ROWS": shape.rows}
        self._gather_keywords = {"ROWS": shape.rows, "PADDED_ROWS": shape.padded_rows, "num_warps": 1}

    def begin_step(self) -> None:
        self.step = step_after(self.step)

    def before_store(self, rows: int, args: tuple[Any, ...], constants: dict[str, Any]) -> None:
        """Takes the arguments that vLLM is about to launch the budget's kernel with."""
        if rows > self._max_rows:
            raise ValueError(f"the budget's kernel got {rows} rows, more than the server's settings allow")
        logits, logits_stride, slots, budgets, _, _, lengths, _, local_rows, last_opens, last_closes = args[:11]
        logits_type = logits.dtype
        scratch, stride = self._scratch.like(logits_type, logits_stride)
        on_scratch = (scratch, stride, *args[2:])
        variant = variant_of(on_scratch, constants)
        self._budget.launch(rows, variant, on_scratch, constants)

        note_args = (
            self.notes, self.step, scratch, stride, self._ids, logits, logits_stride, logits.shape[1],
            slots, local_rows, lengths, budgets, last_opens, last_closes,
        )  # fmt: skip
        # The budget's variant has the type of each of these tensors but the logits.
        self._note_stores.launch(rows, (logits_type, variant), note_args, self._stores_keywords)

    def no_launch(self, mark: int, slots: Any, local_rows: Any, lengths: Any) -> None:
        args = (self.notes, self.step, mark, slots, local_rows, lengths)
        variant = (slots.dtype, local_rows.dtype, lengths.dtype)
        self._note_no_launch.launch(slots.shape[0], variant, args, self._no_launch_keywords)

    def after_commit(self, slabs: Any, first: int, slots: Any, tokens: Any, counts: Any, lengths: Any) -> None:
        """Write a slab for each of `slots` into `slabs`, from index `first` on."""
        args = (
            slabs,
            first,
            self.notes,
            self.step,
            slots,
            tokens,
            tokens.stride(0),
            tokens.shape[1],
            counts,
            lengths,
        )
        variant = (slots.dtype, tokens.dtype, counts.dtype, lengths.dtype)
        self._gather_slabs.launch(slots.shape[0], variant, args, self._gather_keywords)

    def forget(self) -> None:
        """After a fault between the two launches, a store left on the scratch would be read again."""
        self._scratch.clear()
