"""The device's side of tracing the V1 runner: notes the budget's write, and leaves a slab for each request."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any

import torch

from markertrace.runtime_patches.runners import v1_kernels
from markertrace.runtime_patches.runners.v1_writes import STORED_VALUE, UnknownWrite, Write
from markertrace.runtime_patches.tracer.launchers import Launcher
from markertrace.runtime_patches.tracer.layout import FIELDS, SKIPPED, Shape, step_after


class Observer:
    """Holds one step's layout, which is the runner's and never the budget's: the budget's can be wrong.

    With drafts the budget is called twice, on each request's last row, and then on the rows of all the drafts.
    Without them it is called once, on the last rows.
    """

    def __init__(self, shape: Shape, device: Any, launcher: Callable[[Any], Launcher]) -> None:
        self._shape, self._device = shape, device
        self.notes = torch.zeros(shape.slots, FIELDS, shape.rows, dtype=torch.int32, device=device)
        self._stores = torch.zeros_like(self.notes)
        self._no_draft_ends = torch.zeros(shape.slots, dtype=torch.int32, device=device)
        self._max_cells = shape.slots * shape.rows
        self._constants = torch.full((self._max_cells,), STORED_VALUE, dtype=torch.float32, device=device)
        self.step = 1
        #: What is noted of the rows with no store: of the drafts' rows, and of each request's last row.
        self.draft_mark = self.last_mark = SKIPPED
        self._drafts: Any = None  # the step's SpecDecodeMetadata, if it has any
        self._batch: Any = None  # on the device, as the kernels take it
        self._requests = 0

        self._note_write = launcher(v1_kernels.note_write)
        self._gather_sampled = launcher(v1_kernels.gather_sampled)
        self._write_keywords = {"ROWS": shape.rows}
        self._gather_keywords = {"ROWS": shape.rows, "PADDED_ROWS": shape.padded_rows, "num_warps": 1}

    def begin_step(self, drafts: Any) -> None:
        self.step = step_after(self.step)
        self._drafts = drafts

    def set_batch(self, slots: list[int], prefill_lengths: list[int], budgets: list[int]) -> None:
        """Call when the batch has changed, with a value for each of its requests."""
        if len(slots) > self._shape.slots:
            raise ValueError(f"the batch has {len(slots)} requests, more than the server's settings allow")
        words = slots + prefill_lengths + budgets
        packed = struct.pack(f"{len(words)}i", *words)  # several times as quick as `array` or torch's own conversion
        staged = torch.frombuffer(bytearray(packed), dtype=torch.int32)
        if self._device.type == "cuda":
            staged = staged.pin_memory()  # torch does not give this memory out again until the copy is done
        self._batch, self._requests = staged.to(self._device, non_blocking=True), len(slots)

    def are_draft_rows(self, predict_bonus_token: bool) -> bool:
        """Whether the budget is being called on the rows of the drafts."""
        return self._drafts is not None and not predict_bonus_token

    def before_write(self, of_drafts: bool, logits: Any, write: Write) -> None:
        counts = [0] * self._requests if self._drafts is None else self._drafts.num_draft_tokens
        if len(counts) != self._requests or max(counts) >= self._shape.rows:
            raise ValueError("the step's drafts do not fit its batch")
        (cells,), (logit_rows, vocabulary), strides = write.rows.shape, logits.shape, logits.stride()
        step_rows = sum(counts) if of_drafts else self._requests
        if logit_rows != step_rows or strides[1] != 1 or not 0 < cells <= self._max_cells:
            raise UnknownWrite(f"the budget wrote {cells} cells of {logit_rows} rows, and the step has {step_rows}")
        values = self._constants if write.values is None else write.values
        draft_ends = self._draft_ends
        args = (
            self._stores, self.step, write.rows, write.tokens, values, cells, logits, strides[0], logit_rows,
            vocabulary, int(of_drafts), self._batch, self._requests, draft_ends,
        )  # fmt: skip
        self._note_write.launch(cells, (values.dtype, logits.dtype, draft_ends.dtype), args, self._write_keywords)

    def after_sampling(self, slabs: Any, first: int, tokens: Any, lengths: Any, discards: Any) -> None:
        """Write a slab for each request into `slabs`, from index `first` on."""
        (requests, width), strides = tokens.shape, tokens.stride()
        if requests != self._requests or width > self._shape.rows or (width > 1 and strides[1] != 1):
            raise ValueError(f"the sampler gave {requests} rows of {width} tokens for {self._requests} requests")
        draft_ends = self._draft_ends
        args = (
            slabs, first, self.notes, self._stores, self.step, self.draft_mark, self.last_mark, self._batch,
            requests, draft_ends, lengths, discards, tokens, strides[0], width, self._shape.vocabulary,
        )  # fmt: skip
        variant = (draft_ends.dtype, lengths.dtype, discards.dtype, tokens.dtype)
        self._gather_sampled.launch(requests, variant, args, self._gather_keywords)

    @property
    def _draft_ends(self) -> Any:
        return self._no_draft_ends if self._drafts is None else self._drafts.cu_num_draft_tokens
