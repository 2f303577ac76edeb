"""The slab: what the device records for one request in one step, as int32[FIELDS, rows]."""

from __future__ import annotations

from dataclasses import dataclass

from markertrace.format import records

# Written where the budget's stage runs.
MARK, POSITION, STORED_TOKEN, LOGIT, PROBABILITY, TOP_TOKEN, BUDGET, LAST_OPEN, LAST_CLOSE = range(9)
# Written at the commit. All but TOKEN repeat along the rows.
TOKEN, SLOT, LENGTH, SAMPLED = range(9, 13)
FIELDS = 13
WORD_BYTES = 4
#: Until the commit, a request's notes wait in a table of slabs. There, the place of TOKEN holds the number of the step
#: that wrote the note, as a note from another step is no evidence.
NOTED_STEP = 9
_STEPS_BEFORE_WRAP = 1 << 30

# The values of MARK. UNCLEAR is a row that was written to, and not with one store. It ends its request's trace.
UNSEEN, SKIPPED, BYPASSED, DECLINED, STORED, UNCLEAR = range(6)
MARK_LETTERS = records.UNSEEN + records.SKIPPED + records.BYPASSED + records.DECLINED + records.STORED + records.UNSEEN

#: In no finished slab: no id or length is this large, and as a float it is a NaN that the kernel never writes.
NOT_ARRIVED = 0x7FA5A5A5


@dataclass(frozen=True)
class Shape:
    """The server's sizes, which fix the tracer's buffers and the way its kernels are compiled."""

    slots: int
    rows: int  # for each request: its drafts and one more
    vocabulary: int
    max_model_len: int

    @property
    def padded_rows(self) -> int:
        """The next power of two, as Triton's blocks need."""
        return 1 << (self.rows - 1).bit_length()


def step_after(step: int) -> int:
    """Never 0, which an empty table of notes holds."""
    return step % _STEPS_BEFORE_WRAP + 1
