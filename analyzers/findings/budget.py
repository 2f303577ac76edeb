"""Findings about the budget: where its stores were missing, lost, early, out of order or out of place."""

from __future__ import annotations

from collections.abc import Iterator

from markertrace.analyzers.facts.client import BUDGET_FIELD, RequestedBudget
from markertrace.analyzers.findings.finding import REPORT_IT, Finding
from markertrace.analyzers.findings.output import TracedOutput
from markertrace.format.header import PASSED, Header
from markertrace.format.records import BYPASSED, DECLINED, SKIPPED, UNSEEN

_SPLIT_TOP_P_RELEASES = ("0.30.", "0.31.", "0.32.")
_SPLIT_TOP_P_FIX = "Apply the split-top-p patch, or serve vLLM 0.33 or later."
#: For each observation of a row without a store: a word for the evidence, and a clause for the message.
_STAGE = {
    DECLINED: ("ran", "the budget's kernel ran and declined"),
    SKIPPED: ("skipped", "the stage was skipped, as the sampler knew of no budget in the batch"),
    BYPASSED: ("bypassed", "the stage was skipped, although the sampler knew of the budget"),
    UNSEEN: ("unobserved", "no rank observed the row"),
}


def budget_not_applied(output: TracedOutput) -> Iterator[Finding]:
    budget = output.settings.budget
    for span in output.spans:
        index = next((due for due in output.due(span) if due not in output.stores), None)
        if index is None:
            continue
        stage, how = _STAGE[output.trace.observations()[index]]
        spent = index - span.first
        yield Finding(
            "budget_not_applied",
            index,
            f"A store was due at index {index}, {spent} tokens into a budget of {budget}, but {how}.",
            REPORT_IT,
            {"budget": budget, "reasoning_tokens": spent, "stage": stage},
        )


def budget_not_received(output: TracedOutput, requested: RequestedBudget) -> Iterator[Finding]:
    received = output.settings.budget
    if requested.budget in (None, received):
        return
    had = "no budget" if received is None else f"a budget of {received}"
    if requested.path == BUDGET_FIELD:
        advice = f'"{BUDGET_FIELD}" is in the right place, at the top level. Check any router or client on the way.'
    else:
        advice = f'Put "{BUDGET_FIELD}" at the top level of the request body; vLLM ignores it elsewhere.'
    yield Finding(
        "budget_not_received",
        None,
        f"The request has {requested.path} = {requested.budget}, but the worker had {had}.",
        advice,
        {"field": requested.path, "asked": requested.budget, "received": received},
    )


def force_lost(output: TracedOutput) -> Iterator[Finding]:
    lost = list(filter(output.is_lost, output.stores))
    if not lost:
        return
    index = lost[0]
    stored, committed = output.stores[index].token, output.tokens[index]
    rows = f"{len(lost)} such row{'s' if len(lost) > 1 else ''}"
    cause, advice = _why_lost(output, committed)
    yield Finding(
        "force_lost",
        index,
        f"The budget stored token {stored} at index {index}, and token {committed} came out ({rows}). {cause}".rstrip(),
        advice,
        {"stored": stored, "committed": committed, "rows": len(lost), "top_p": output.settings.top_p},
    )


def _why_lost(output: TracedOutput, committed: int) -> tuple[str, str]:
    """The cause, if it is known, and the next step."""
    header = output.trace.start.header
    if header is None:  # the older format names no release, but that fault always gives token 0
        if committed == 0:
            return "", f"On vLLM 0.30 to 0.32 with top-p, this is the split top-p fault. {_SPLIT_TOP_P_FIX}"
        return "", REPORT_IT
    uses_top_p = (output.settings.top_p or 1) < 1
    if uses_top_p and _has_split_top_p_fault(header):
        return (
            "That is the split top-p fault of vLLM 0.30 to 0.32, which the split-top-p patch fixes.",
            _SPLIT_TOP_P_FIX,
        )
    if shaping := [*output.settings.shaping, *header.shaping]:
        return "", f"Send it again without what else was shaping it: {', '.join(shaping)}."
    return "", REPORT_IT


def _has_split_top_p_fault(header: Header) -> bool:
    if header.selftest.gates["sampling"] == PASSED or "split-top-p" in header.build.patches:
        return False
    return any(release.startswith(_SPLIT_TOP_P_RELEASES) for release in header.build.releases)


def force_not_due(output: TracedOutput) -> Iterator[Finding]:
    index = _first_store_not_due(output)
    if index is None:
        return
    store, budget = output.stores[index], output.settings.budget
    span = next((span for span in output.spans if span.first <= index < span.until), None)
    if budget is None:
        shown = "a request with no budget"
    elif span is None:
        shown = "no open span"
    else:
        shown = f"only {index - span.first} tokens of a budget of {budget}"
    state = {"budget": store.budget, "last_open": store.last_open, "last_close": store.last_close}
    yield Finding(
        "force_not_due",
        index,
        f"The budget stored at index {index}, where the history shows {shown}. Its state held budget "
        f"{store.budget}, the last open at position {store.last_open} and the last close at {store.last_close}.",
        REPORT_IT,
        {"budget": budget, "state": state},
    )


def _first_store_not_due(output: TracedOutput) -> int | None:
    due = {index for span in output.spans for index in output.due(span)}
    for index in output.stores:
        # A forced end may go on after the natural one has closed the span.
        goes_on = index - 1 in output.stores and _continues_the_forced_end(output, index)
        if index not in due and not goes_on:
            return index
    return None


def _forced_end_so_far(output: TracedOutput, index: int) -> int:
    """How many tokens of the forced end are spelled just before `index`."""
    forced_end = list(output.markers.forced_end)
    length = len(forced_end)
    before = output.choice.prompt[-length:] + output.tokens[max(index - length, 0) : index]
    for count in reversed(range(1, length)):
        if before[-count:] == forced_end[:count]:
            return count
    return 0


def _continues_the_forced_end(output: TracedOutput, index: int) -> bool:
    done = _forced_end_so_far(output, index)
    return done > 0 and output.stores[index].token == output.markers.forced_end[done]


def forced_sequence_broken(output: TracedOutput) -> Iterator[Finding]:
    forced_end = list(output.markers.forced_end)
    if len(forced_end) == 1:
        return
    checked_until = 0
    for first in output.forced:
        if first < checked_until:
            continue
        expected = forced_end[_forced_end_so_far(output, first) :]
        checked_until = first + len(expected)
        index = _first_departure(output, first, expected)
        if index is None:
            continue
        while checked_until in output.stores:  # one finding for each run of stores
            checked_until += 1
        if index in output.stores:
            what, advice = "started over", REPORT_IT
        else:
            what = "was cut short"
            advice = "Put the natural close last in reasoning_end_str: the budget stops forcing at it."
        wanted, committed = expected[index - first], output.tokens[index]
        yield Finding(
            "forced_sequence_broken",
            index,
            f"The forced end {forced_end} {what} at index {index}: token {wanted} was next, and {committed} came.",
            advice,
            {"forced_end": forced_end, "expected": wanted, "committed": committed},
        )


def _first_departure(output: TracedOutput, first: int, expected: list[int]) -> int | None:
    """Where the output leaves `expected`, unless that is its stop token, or a lost force, which has its own finding."""
    for index, token in enumerate(output.tokens[first : first + len(expected)], start=first):
        if token != expected[index - first]:
            is_the_stop = index == len(output.tokens) - 1 and output.ending == "stop_token"
            return None if is_the_stop or output.is_lost(index) else index
    return None


def forced_in_tool_call(output: TracedOutput) -> Iterator[Finding]:
    if not output.places("tool_start"):
        return
    for span in output.spans:
        index = next((due for due in output.due(span) if due in output.stores), None)
        if index is None or not output.is_forced(index):
            continue
        opened = _open_tool_call(output, span.first, index)
        if opened is not None:
            yield Finding(
                "forced_in_tool_call",
                index,
                f"The forced close at index {index} landed inside the tool call that opened at index {opened}.",
                "Raise the budget, or send none, for requests with tools: the budget does not see a call as an end.",
                {"tool_call": opened},
            )


def _open_tool_call(output: TracedOutput, first: int, index: int) -> int | None:
    """The start of a call that began at `first` or later and has not ended by `index`."""
    opened = max((start for start in output.places("tool_start") if first <= start < index), default=None)
    if opened is None or any(opened < end < index for end in output.places("tool_end")):
        return None
    return opened


def budget_spent_by_prompt(output: TracedOutput) -> Iterator[Finding]:
    budget, last_open = output.settings.budget, output.settings.last_open
    if budget is None or not output.spans or output.spans[0].first >= 0:
        return
    span = output.spans[0]
    due, spent = output.due(span), -span.first
    used_it_all = 0 < budget <= spent and spent > 1  # a template's own "<think>\n" costs one token
    # An open marker in an earlier turn is never meant to count.
    in_earlier_turn = not set(output.roles.get("turn_start", ())).isdisjoint(output.choice.prompt[span.first :])
    if due and (used_it_all or in_earlier_turn):
        yield Finding(
            "budget_spent_by_prompt",
            due[0],
            f"The prompt has an open marker at position {last_open}, and its {spent} tokens after that "
            f"counted against the budget of {budget}.",
            "Take the marker out of the messages, or have the chat template end the prompt with its own.",
            {"open_position": last_open, "spent": spent, "budget": budget},
        )
