"""The tracer's kernels. They read vLLM's tensors and write only the tracer's own.

No argument is specialised, so the gate's launches compile all that serving needs, and only a tensor's type can call
for another compiled kernel.
"""

# mypy: allow-untyped-decorators, allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls

import triton
import triton.language as tl

from markertrace.runtime_patches.tracer import layout

MARK, POSITION = tl.constexpr(layout.MARK), tl.constexpr(layout.POSITION)
STORED_TOKEN, TOP_TOKEN = tl.constexpr(layout.STORED_TOKEN), tl.constexpr(layout.TOP_TOKEN)
LOGIT, PROBABILITY = tl.constexpr(layout.LOGIT), tl.constexpr(layout.PROBABILITY)
BUDGET = tl.constexpr(layout.BUDGET)
LAST_OPEN, LAST_CLOSE = tl.constexpr(layout.LAST_OPEN), tl.constexpr(layout.LAST_CLOSE)
TOKEN, SLOT = tl.constexpr(layout.TOKEN), tl.constexpr(layout.SLOT)
LENGTH, SAMPLED = tl.constexpr(layout.LENGTH), tl.constexpr(layout.SAMPLED)
FIELDS = tl.constexpr(layout.FIELDS)
DECLINED, STORED = tl.constexpr(layout.DECLINED), tl.constexpr(layout.STORED)
NOTED_STEP = tl.constexpr(layout.NOTED_STEP)
QUIET_NAN = tl.constexpr(0x7FC00000)
BLOCK = tl.constexpr(4096)


def unspecialised(kernel):
    code = kernel.__code__
    names = [name for name in code.co_varnames[: code.co_argcount] if name.islower()]
    return triton.jit(kernel, do_not_specialize=names, do_not_specialize_on_alignment=names)


@triton.jit
def _bits(value):
    return tl.where(value == value, value.to(tl.int32, bitcast=True), QUIET_NAN)


@triton.jit
def _top_and_mass(row, vocabulary):
    """The row's largest logit, the first token that has it, and the sum of exp(logit - largest)."""
    lanes = tl.arange(0, BLOCK)
    best = tl.full([BLOCK], float("-inf"), tl.float32)
    best_token = lanes
    for first in range(0, vocabulary, BLOCK):
        logits = tl.load(row + first + lanes, mask=first + lanes < vocabulary, other=float("-inf")).to(tl.float32)
        best_token = tl.where(logits > best, first + lanes, best_token)
        best = tl.maximum(best, logits)
    top = tl.max(best, axis=0)
    mass = tl.zeros([BLOCK], tl.float32)
    for first in range(0, vocabulary, BLOCK):
        logits = tl.load(row + first + lanes, mask=first + lanes < vocabulary, other=float("-inf")).to(tl.float32)
        mass += tl.exp(logits - top)
    return top, tl.min(tl.where(best == top, best_token, vocabulary), axis=0), tl.sum(mass, axis=0)


@triton.jit
def note_logits(note, row, vocabulary, stored, ROWS: tl.constexpr):
    """What a row of logits said before `stored` was forced on it."""
    logit = tl.load(row + stored).to(tl.float32)
    top, top_token, mass = _top_and_mass(row, vocabulary)
    tl.store(note + STORED_TOKEN * ROWS, stored)
    tl.store(note + LOGIT * ROWS, _bits(logit))
    tl.store(note + PROBABILITY * ROWS, _bits(tl.exp(logit - top) / mass))
    tl.store(note + TOP_TOKEN * ROWS, top_token)


@unspecialised
def note_stores(
    notes, step, scratch, scratch_stride, marker_ids, logits, logits_stride, vocabulary,
    slots, local_rows, lengths, budgets, last_opens, last_closes, MARKER_IDS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """One program a row. The stock kernel has just run on `scratch`, and has not yet run on `logits`."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    local_row = tl.load(local_rows + row)
    if local_row >= ROWS:
        return
    stored = -1
    for i in tl.static_range(MARKER_IDS):
        token = tl.load(marker_ids + i)
        stored = tl.where(tl.load(scratch + row * scratch_stride + token) != 0.0, token, stored)
    note = notes + slot * (FIELDS * ROWS) + local_row
    tl.store(note + NOTED_STEP * ROWS, step)
    tl.store(note + MARK * ROWS, tl.where(stored < 0, DECLINED, STORED))
    tl.store(note + POSITION * ROWS, tl.load(lengths + slot) + local_row)
    if stored >= 0:
        note_logits(note, logits + row * logits_stride, vocabulary, stored, ROWS)
        tl.store(note + BUDGET * ROWS, tl.load(budgets + slot))
        tl.store(note + LAST_OPEN * ROWS, tl.load(last_opens + slot))
        tl.store(note + LAST_CLOSE * ROWS, tl.load(last_closes + slot))
        tl.debug_barrier()  # every warp must have read the scratch before one of them clears it
        tl.store(scratch + row * scratch_stride + stored, 0.0)


@unspecialised
def note_no_launch(notes, step, mark, slots, local_rows, lengths, ROWS: tl.constexpr):
    """One program a row that was sampled here without the budget's kernel."""
    row = tl.program_id(0)
    slot = tl.load(slots + row)
    local_row = tl.load(local_rows + row)
    if local_row < ROWS:
        note = notes + slot * (FIELDS * ROWS) + local_row
        tl.store(note + NOTED_STEP * ROWS, step)
        tl.store(note + MARK * ROWS, mark)
        tl.store(note + POSITION * ROWS, tl.load(lengths + slot) + local_row)


@unspecialised
def gather_slabs(
    slabs, first, notes, step, slots, tokens, tokens_stride, tokens_width, counts, lengths,
    ROWS: tl.constexpr, PADDED_ROWS: tl.constexpr,
):  # fmt: skip
    """One program a request, after the commit: this step's notes beside the tokens and the new length."""
    request = tl.program_id(0)
    slot = tl.load(slots + request).to(tl.int32)
    live = slot >= 0
    count = tl.load(counts + request).to(tl.int32)
    field = tl.arange(0, 16)[:, None]
    row = tl.arange(0, PADDED_ROWS)[None, :]
    own = notes + slot * (FIELDS * ROWS) + row
    fresh = tl.load(own + NOTED_STEP * ROWS, mask=live & (row < ROWS), other=-1) == step
    slab = tl.load(own + field * ROWS, mask=fresh & (field < TOKEN), other=0)
    sampled = tl.load(tokens + request * tokens_stride + row, mask=(row < count) & (row < tokens_width), other=-1)
    slab = tl.where(field == TOKEN, sampled.to(tl.int32), slab)
    slab = tl.where(field == SLOT, slot, slab)
    slab = tl.where(field == LENGTH, tl.load(lengths + slot, mask=live, other=0), slab)
    slab = tl.where(field == SAMPLED, count, slab)
    place = slabs + (first + request).to(tl.int64) * (FIELDS * ROWS)
    tl.store(place + field * ROWS + row, slab, mask=(field < FIELDS) & (row < ROWS))
