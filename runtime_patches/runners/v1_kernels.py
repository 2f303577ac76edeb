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
AT_ONCE = tl.constexpr(128)
#: The rows of `batch`, which is int32[3, requests].
SLOTS, PREFILL_LENGTHS, BUDGETS = map(tl.constexpr, range(3))


@triton.jit
def _from_the_start(index, size):
    """torch counts a negative index from the end."""
    return (index + size) % size


@triton.jit
def _drafts_before(draft_ends, request):
    return tl.load(draft_ends + request - 1, mask=request > 0, other=0)


@triton.jit
def _owner_of_draft(draft_ends, requests, draft):
    """The count of requests whose drafts all come before this one."""
    earlier = tl.zeros([AT_ONCE], tl.int32)
    for first in range(0, requests, AT_ONCE):
        request = first + tl.arange(0, AT_ONCE)
        end = tl.load(draft_ends + request, mask=request < requests, other=0)
        earlier += tl.where((request < requests) & (end <= draft), 1, 0)
    return tl.minimum(tl.sum(earlier, axis=0), requests - 1)


@triton.jit
def _is_the_rows_one_store(rows, tokens, values, cells, logit_rows, vocabulary, row, token):
    objections = tl.zeros([AT_ONCE], tl.int32)
    for first in range(0, cells, AT_ONCE):
        cell = first + tl.arange(0, AT_ONCE)
        exists = cell < cells
        same_row = _from_the_start(tl.load(rows + cell, mask=exists, other=0), logit_rows) == row
        same_token = _from_the_start(tl.load(tokens + cell, mask=exists, other=0), vocabulary) == token
        forces = tl.load(values + cell, mask=exists, other=0.0).to(tl.float32) >= LEAST_STORED_VALUE
        objections += tl.where(exists & same_row, tl.where(same_token & forces, 0, 1), 0)
    return tl.sum(objections, axis=0) == 0


@unspecialised
def note_write(
    stores, step, rows, tokens, values, cells, logits, logits_stride, logit_rows, vocabulary,
    of_drafts, batch, requests, draft_ends, ROWS: tl.constexpr,
):  # fmt: skip
    """One program for each cell of `logits[rows, tokens] = values`, a write that has not been made yet.

    The logits have a row for each draft if `of_drafts` is 1, and otherwise each request's last row.
    """
    row = _from_the_start(tl.load(rows + tl.program_id(0)), logit_rows)
    token = _from_the_start(tl.load(tokens + tl.program_id(0)), vocabulary)
    request = tl.where(of_drafts == 1, _owner_of_draft(draft_ends, requests, row), row)
    local_row = tl.where(of_drafts == 1, row, tl.load(draft_ends + request)) - _drafts_before(draft_ends, request)
    is_clear = _is_the_rows_one_store(rows, tokens, values, cells, logit_rows, vocabulary, row, token)

    # Programs that share a row all write the same words.
    note = stores + request * (FIELDS * ROWS) + local_row
    tl.store(note + NOTED_STEP * ROWS, step)
    tl.store(note + MARK * ROWS, tl.where(is_clear, STORED, UNCLEAR))
    if is_clear:
        note_logits(note, logits + row * logits_stride, vocabulary, token.to(tl.int32), ROWS)
        tl.store(note + BUDGET * ROWS, tl.load(batch + BUDGETS * requests + request))
        # V1's state counts these from the prompt at some times, and from the output at others.
        tl.store(note + LAST_OPEN * ROWS, -1)
        tl.store(note + LAST_CLOSE * ROWS, -1)


@unspecialised
def gather_sampled(
    slabs, first, notes, stores, step, draft_mark, last_mark, batch, requests, draft_ends, lengths, discards,
    tokens, tokens_stride, tokens_width, vocabulary, ROWS: tl.constexpr, PADDED_ROWS: tl.constexpr,
):  # fmt: skip
    """One program a request, after sampling: a slab, and the same in `notes` for live verdicts.

    `lengths` are the runner's, which count the step's drafts.
    """
    request = tl.program_id(0)
    drafts = tl.load(draft_ends + request) - _drafts_before(draft_ends, request)
    is_used = tl.load(discards + request).to(tl.int32) == 0  # unless this is a prefill chunk before the last
    prefill_length = tl.load(batch + PREFILL_LENGTHS * requests + request)
    length = tl.where(is_used, tl.load(lengths + request) - drafts, prefill_length).to(tl.int32)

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
    slab = tl.where(field == SLOT, tl.load(batch + SLOTS * requests + request), slab)
    slab = tl.where(field == LENGTH, length + kept, slab)
    slab = tl.where(field == SAMPLED, kept_in_a_run, slab)
    tl.store(notes + words, tl.where(field == NOTED_STEP, step, slab), mask=exists)
    slab = tl.where(field == TOKEN, tl.where(is_kept, sampled, -1)[None, :], slab)
    tl.store(slabs + first * (FIELDS * ROWS) + words, slab, mask=exists)
