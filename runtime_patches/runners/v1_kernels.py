"""The kernels that trace the V1 runner. Like V2's, they are specialised on nothing, and write only our own tensors.

V1 has no slots, so its tables are indexed by a request's place in the step's batch.
"""

# mypy: allow-untyped-decorators, allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls

import triton
import triton.language as tl

from markertrace.runtime_patches.tracer import layout
from markertrace.runtime_patches.tracer.kernels import (
    BUDGET,
    DECLINED,
    FIELDS,
    LAST_CLOSE,
    LAST_OPEN,
    LENGTH,
    MARK,
    NOTED_STEP,
    POSITION,
    SAMPLED,
    SLOT,
    STORED,
    TOKEN,
    note_logits,
    unspecialised,
)

UNSEEN, UNCLEAR = tl.constexpr(layout.UNSEEN), tl.constexpr(layout.UNCLEAR)
#: The budget writes 1e9, which a narrower type of logit rounds down.
LEAST_STORED_VALUE = tl.constexpr(9.9e8)
CELLS_AT_ONCE = tl.constexpr(128)


@triton.jit
def _from_the_start(index, size):
    """torch counts a negative index from the end."""
    return (index + size) % size


@unspecialised
def note_write(
    stores, step, rows, tokens, values, cells, logits, logits_stride, logit_rows, vocabulary, owners,
    ROWS: tl.constexpr,
):  # fmt: skip
    """One program for each cell of `logits[rows, tokens] = values`, a write that has not been made yet.

    `owners` is int32[3, logit_rows]: each row's request, its place among that request's rows, and the budget.
    """
    row = _from_the_start(tl.load(rows + tl.program_id(0)), logit_rows)
    token = _from_the_start(tl.load(tokens + tl.program_id(0)), vocabulary)
    objections = tl.zeros([CELLS_AT_ONCE], tl.int32)
    for first in range(0, cells, CELLS_AT_ONCE):
        cell = first + tl.arange(0, CELLS_AT_ONCE)
        exists = cell < cells
        same_row = _from_the_start(tl.load(rows + cell, mask=exists, other=0), logit_rows) == row
        same_token = _from_the_start(tl.load(tokens + cell, mask=exists, other=0), vocabulary) == token
        forces = tl.load(values + cell, mask=exists, other=0.0).to(tl.float32) >= LEAST_STORED_VALUE
        objections += tl.where(exists & same_row, tl.where(same_token & forces, 0, 1), 0)
    is_clear = tl.sum(objections, axis=0) == 0

    # Programs that share a row all write the same words.
    note = stores + tl.load(owners + row) * (FIELDS * ROWS) + tl.load(owners + logit_rows + row)
    tl.store(note + NOTED_STEP * ROWS, step)
    tl.store(note + MARK * ROWS, tl.where(is_clear, STORED, UNCLEAR))
    if is_clear:
        note_logits(note, logits + row * logits_stride, vocabulary, token.to(tl.int32), ROWS)
        tl.store(note + BUDGET * ROWS, tl.load(owners + 2 * logit_rows + row))
        # V1's state counts these from the prompt at some times, and from the output at others.
        tl.store(note + LAST_OPEN * ROWS, -1)
        tl.store(note + LAST_CLOSE * ROWS, -1)


@unspecialised
def gather_sampled(
    slabs, first, notes, stores, step, draft_mark, last_mark, tenures, requests, draft_ends, lengths, discards,
    tokens, tokens_stride, tokens_width, vocabulary, ROWS: tl.constexpr, PADDED_ROWS: tl.constexpr,
):  # fmt: skip
    """One program a request, after sampling: a slab, and the same in `notes` for live verdicts.

    `tenures` is int32[2, requests]: each request's slot, and the length of its prefill. `lengths` count the drafts.
    """
    request = tl.program_id(0)
    drafts = tl.load(draft_ends + request) - tl.load(draft_ends + request - 1, mask=request > 0, other=0)
    is_used = tl.load(discards + request).to(tl.int32) == 0  # unless this is a prefill chunk before the last
    length = tl.where(is_used, tl.load(lengths + request) - drafts, tl.load(tenures + requests + request)).to(tl.int32)

    row = tl.arange(0, PADDED_ROWS)
    sampled = tl.load(tokens + request * tokens_stride + row, mask=row < tokens_width, other=-1).to(tl.int32)
    is_kept = (sampled != -1) & (sampled < vocabulary) & is_used
    kept = tl.sum(is_kept.to(tl.int32), axis=0)
    # vLLM would close up a gap between kept tokens, and they would no longer match their rows.
    kept_in_a_run = tl.min(tl.where(is_kept, PADDED_ROWS, row), axis=0)
    mark = tl.where(row < drafts, draft_mark, last_mark)
    mark = tl.where((row <= drafts) & (kept == kept_in_a_run), mark, UNSEEN)

    own = request * (FIELDS * ROWS) + row
    was_written = tl.load(stores + own + NOTED_STEP * ROWS, mask=row < ROWS, other=-1) == step
    was_written = was_written & (mark == DECLINED)
    mark = tl.where(was_written, tl.load(stores + own + MARK * ROWS, mask=was_written, other=0), mark)

    field = tl.arange(0, 16)[:, None]
    words = own[None, :] + field * ROWS
    exists = (field < FIELDS) & (row < ROWS)[None, :]
    slab = tl.load(stores + words, mask=exists & (mark == STORED)[None, :], other=0)
    slab = tl.where(field == MARK, mark[None, :], slab)
    slab = tl.where(field == POSITION, tl.where(mark == UNSEEN, 0, length + row)[None, :], slab)
    slab = tl.where(field == SLOT, tl.load(tenures + request), slab)
    slab = tl.where(field == LENGTH, length + kept, slab)
    slab = tl.where(field == SAMPLED, kept_in_a_run, slab)
    tl.store(notes + words, tl.where(field == NOTED_STEP, step, slab), mask=exists)
    slab = tl.where(field == TOKEN, tl.where(is_kept, sampled, -1)[None, :], slab)
    tl.store(slabs + first * (FIELDS * ROWS) + words, slab, mask=exists)
