"""The device's side of tracing the V1 runner: notes the budget's write, and leaves a slab for each request."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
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
        self._constants = torch.full((shape.slots * shape.rows,), STORED_VALUE, dtype=torch.float32, device=device)
        self.step = 1
        #: What is noted of the rows with no store: of the drafts' rows, and of each request's last row.
        self.draft_mark = self.last_mark = SKIPPED
        self._drafts: Any = None  # the step's SpecDecodeMetadata, if it has any
        self._tenures: Any = None
        self._requests = 0

        self._note_write = launcher(v1_kernels.note_write)
        self._gather_sampled = launcher(v1_kernels.gather_sampled)
        self._write_keywords = {"ROWS": shape.rows}
        self._gather_keywords = {"ROWS": shape.rows, "PADDED_ROWS": shape.padded_rows, "num_warps": 1}

    def begin_step(self, drafts: Any) -> None:
        self.step = step_after(self.step)
        self._drafts = drafts

    def set_batch(self, slots: Sequence[int], prefill_lengths: Sequence[int]) -> None:
        """Call when the batch has changed, with a value for each of its requests."""
        if len(slots) > self._shape.slots:
            raise ValueError(f"the batch has {len(slots)} requests, more than the server's settings allow")
        self._tenures, self._requests = self._upload((slots, prefill_lengths)), len(slots)

    def are_draft_rows(self, predict_bonus_token: bool) -> bool:
        """Whether the budget is being called on the rows of the drafts."""
        return self._drafts is not None and not predict_bonus_token

    def before_write(self, logits: Any, write: Write, of_drafts: bool, budgets: Sequence[int]) -> None:
        """`budgets` has, for each request, the budget in vLLM's state for it."""
        requests, places = self._rows_of(of_drafts)
        (cells,), (logit_rows, vocabulary), strides = write.rows.shape, logits.shape, logits.stride()
        if logit_rows != len(requests) or strides[1] != 1 or not 0 < cells <= self._constants.shape[0]:
            raise UnknownWrite(f"the budget wrote {cells} cells of {logit_rows} rows, and the step has {len(requests)}")
        owners = self._upload((requests, places, np.take(budgets, requests)))
        values = self._constants if write.values is None else write.values
        args = (
            self._stores, self.step, write.rows, write.tokens, values, cells,
            logits, strides[0], logit_rows, vocabulary, owners,
        )  # fmt: skip
        self._note_write.launch(cells, (values.dtype, logits.dtype), args, self._write_keywords)

    def _rows_of(self, of_drafts: bool) -> tuple[Any, Any]:
        """For each row of the budget's logits: its request, and its place among that request's rows."""
        requests = np.arange(self._requests)
        counts = np.zeros_like(requests) if self._drafts is None else np.array(self._drafts.num_draft_tokens)
        if len(counts) != len(requests) or counts.max() >= self._shape.rows:
            raise ValueError("the step's drafts do not fit its batch")
        if not of_drafts:
            return requests, counts
        owners = requests.repeat(counts)
        first_rows = counts.cumsum() - counts
        return owners, np.arange(len(owners)) - first_rows[owners]

    def after_sampling(self, slabs: Any, first: int, tokens: Any, lengths: Any, discards: Any) -> None:
        """Write a slab for each request into `slabs`, from index `first` on."""
        (requests, width), strides = tokens.shape, tokens.stride()
        if requests != self._requests or width > self._shape.rows or (width > 1 and strides[1] != 1):
            raise ValueError(f"the sampler gave {requests} rows of {width} tokens for {self._requests} requests")
        draft_ends = self._no_draft_ends if self._drafts is None else self._drafts.cu_num_draft_tokens
        args = (
            slabs, first, self.notes, self._stores, self.step, self.draft_mark, self.last_mark, self._tenures,
            requests, draft_ends, lengths, discards, tokens, strides[0], width, self._shape.vocabulary,
        )  # fmt: skip
        variant = (draft_ends.dtype, lengths.dtype, discards.dtype, tokens.dtype)
        self._gather_sampled.launch(requests, variant, args, self._gather_keywords)

    def _upload(self, table: Sequence[Any]) -> Any:
        """Through pinned memory, which torch does not give out again until the copy is done."""
        staged = torch.from_numpy(np.array(table, np.int32))
        if self._device.type == "cuda":
            staged = staged.pin_memory()
        return staged.to(self._device, non_blocking=True)
