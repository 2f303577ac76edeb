"""The known faults of the V1 model runner's budget, and which of them explains a missing or misplaced store.

A fault is named only where the trace has its shape and the header shows a build that can have it. Some leave the same
shape, so several may be named, the likeliest first. docs/reference/findings.md has an example of each.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import NamedTuple

from markertrace.analyzers.findings.finding import Finding
from markertrace.analyzers.findings.output import TracedOutput
from markertrace.analyzers.findings.spans import Span
from markertrace.format.header import V1, Header
from markertrace.format.records import DECLINED

ROW_PATCH = "budget-row"
_USE_V2 = "serve vLLM 0.28 or later with VLLM_USE_V2_MODEL_RUNNER=1 (for n-gram drafts, 0.32 or later)"


class KnownFault(NamedTuple):
    #: A finding's evidence has this, as `known_fault`.
    name: str
    #: The first and the last minor release that have it, as in 0.24.
    first: int
    last: int
    effect: str
    way_out: str

    @property
    def description(self) -> str:
        releases = f"0.{self.first}" if self.first == self.last else f"0.{self.first} to 0.{self.last}"
        return f"On the V1 runner of vLLM {releases}, {self.effect}. {self.way_out}"

    def is_in(self, header: Header) -> bool:
        """An unlisted build names no release, so it may have any of them."""
        matches = (re.match(r"0\.(\d{1,4})\.", release) for release in header.build.releases)
        minors = [int(match[1]) for match in matches if match]
        return header.runner == V1 and (not minors or any(self.first <= minor <= self.last for minor in minors))


STORE_ON_FIRST_ROW = KnownFault(
    "store_on_first_row",
    first=21,
    last=31,
    effect="in a step where no request has drafts, every forced token goes to the batch's first request",
    way_out=f"Apply the {ROW_PATCH} patch, or serve vLLM 0.32 or later.",
)
STATE_ON_VACATED_ROW = KnownFault(
    "state_on_vacated_row",
    first=21,
    last=33,
    effect="a request with no budget that moves into the batch row that another has left takes on the other's budget",
    way_out=f"Send a budget with every request, or {_USE_V2}.",
)
#: These releases have the fault above as well, and a request's trace does not show which move it made.
STATE_ON_SWAPPED_ROW = KnownFault(
    "state_on_swapped_row",
    first=21,
    last=27,
    effect="a request with no budget that swaps batch rows with another, or moves into the row that it has left, "
    "takes on the other's budget",
    way_out=STATE_ON_VACATED_ROW.way_out,
)
#: The other side of a swap. Only the batch's history would show it, so it is named after any other that fits.
STATE_SHARED_AFTER_SWAP = KnownFault(
    "state_shared_after_swap",
    first=21,
    last=27,
    effect="a request that swaps batch rows with one that has no budget has the tokens of both counted against its "
    "budget, and is closed early or late",
    way_out="Send a budget with every request, or serve vLLM 0.28 or later.",
)
LATE_AFTER_CHUNKED_PREFILL = KnownFault(
    "late_after_chunked_prefill",
    first=21,
    last=33,
    effect="with drafts, a close that is due on the first token can come late if the prompt took several steps",
    way_out=f"Give a budget that the prompt does not use up, or {_USE_V2}.",
)
REOPENED_AFTER_FORCED_CLOSE = KnownFault(
    "reopened_after_forced_close",
    first=21,
    last=24,
    effect="reasoning that opens again after a forced close has no budget",
    way_out="Serve vLLM 0.26 or later.",
)
REOPENED_AND_CLOSED_AT_ONCE = KnownFault(
    "reopened_and_closed_at_once",
    first=25,
    last=25,
    effect="reasoning that opens again after a forced close is closed at once, whatever its budget",
    way_out="Serve vLLM 0.26 or later.",
)
REOPENED_AFTER_NATURAL_CLOSE = KnownFault(
    "reopened_after_natural_close",
    first=21,
    last=25,
    effect="reasoning that opens again after the model's own close has no budget",
    way_out="Serve vLLM 0.26 or later.",
)
PHRASE_AFTER_NATURAL_CLOSE = KnownFault(
    "phrase_after_natural_close",
    first=21,
    last=33,
    effect="the budget knows only the whole of reasoning_end_str as an end, so it misses the model's own close",
    way_out=f"No release mends that on V1. Set reasoning_end_str to the close alone, or {_USE_V2}.",
)


def misplaces_stores(header: Header) -> bool:
    """Whether this server can force one request's close into another's reply."""
    is_patched = any(name.endswith(ROW_PATCH) for name in header.build.patches)  # a fork pins it under its own name
    return _has_drafts(header) and STORE_ON_FIRST_ROW.is_in(header) and not is_patched


def explained(finding: Finding, faults: list[KnownFault]) -> Finding:
    if not faults:
        return finding
    likeliest, *others = faults
    advice = [f"This fits a known fault. {likeliest.description}"]
    advice += [f"It also fits another. {other.description}" for other in others]
    evidence: dict[str, object] = {"known_fault": likeliest.name}
    if others:
        evidence["also_fits"] = [other.name for other in others]
    return replace(finding, next_step=" ".join(advice), evidence=finding.evidence | evidence)


def behind_missing_store(output: TracedOutput, span: Span, index: int) -> list[KnownFault]:
    """For a store that was due at `index`, in `span`."""
    header = output.trace.start.header
    if header is None or output.trace.observations()[index] != DECLINED:
        return []
    if closed := _last_closed_span(output, span.first):
        fault = REOPENED_AFTER_FORCED_CLOSE if output.was_forced(closed) else REOPENED_AFTER_NATURAL_CLOSE
        if fault.is_in(header):
            return [fault]
    faults = [STORE_ON_FIRST_ROW] if misplaces_stores(header) else []
    if index == 0 and _has_drafts(header):
        faults.append(LATE_AFTER_CHUNKED_PREFILL)
    faults.append(STATE_SHARED_AFTER_SWAP)
    return [fault for fault in faults if fault.is_in(header)]


def behind_undue_store(output: TracedOutput, index: int, span: Span | None) -> list[KnownFault]:
    """For a store that was not due. `span` is the one that was open at `index`, if any was."""
    header = output.trace.start.header
    if header is None:
        return []
    if (fault := _fault_of_the_rows_own_state(output, header, index, span)) and fault.is_in(header):
        return [fault]
    faults = [STORE_ON_FIRST_ROW] if misplaces_stores(header) and output.stores[index].row == 0 else []
    if output.budget is not None and STATE_SHARED_AFTER_SWAP.is_in(header):
        faults.append(STATE_SHARED_AFTER_SWAP)
    return faults


def _has_drafts(header: Header) -> bool:
    return bool(header.topology.get("drafts"))


def _fault_of_the_rows_own_state(
    output: TracedOutput, header: Header, index: int, span: Span | None
) -> KnownFault | None:
    if output.budget is None:
        held = output.stores[index].budget
        if held is None or held < 0:
            return None
        return STATE_ON_SWAPPED_ROW if STATE_ON_SWAPPED_ROW.is_in(header) else STATE_ON_VACATED_ROW
    closed = _last_closed_span(output, index)
    if closed is None:
        return None
    if output.was_forced(closed):
        return REOPENED_AND_CLOSED_AT_ONCE if span else None
    forces_a_phrase = output.markers.forced_end != output.markers.natural_end
    return PHRASE_AFTER_NATURAL_CLOSE if forces_a_phrase and index >= closed.first + output.budget else None


def _last_closed_span(output: TracedOutput, index: int) -> Span | None:
    closed = [span for span in output.spans if span.close is not None and span.until <= index]
    return closed[-1] if closed else None
