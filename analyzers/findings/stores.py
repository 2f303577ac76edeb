"""Findings that only a trace can give: where the budget's stores were missing, lost, early or out of place."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator

from markertrace.analyzers.findings import v1_faults
from markertrace.analyzers.findings.finding import POST_STOP_TAIL, REPORT_IT, Finding
from markertrace.analyzers.findings.output import TracedOutput
from markertrace.analyzers.verdicts.codes import FORCED
from markertrace.analyzers.verdicts.judgement import origin_on_stored_row
from markertrace.analyzers.verdicts.model import Store
from markertrace.format.header import PASSED, Header
from markertrace.format.masking import HIDDEN
from markertrace.format.records import BYPASSED, DECLINED, SKIPPED, UNSEEN, occurrences

_SPLIT_TOP_P_RELEASES = ("0.30.", "0.31.", "0.32.")
_SPLIT_TOP_P_FIX = "Apply the split-top-p patch, or serve vLLM 0.33 or later."
#: For each observation of a row without a store: a word for the evidence, and a clause for the message.
_STAGE = {
    DECLINED: ("ran", "the budget's stage ran and declined"),
    SKIPPED: ("skipped", "the stage was skipped, as the sampler knew of no budget in the batch"),
    BYPASSED: ("bypassed", "the stage was skipped, although the sampler knew of the budget"),
    UNSEEN: ("unobserved", "no rank observed the row"),
}


def budget_not_applied(output: TracedOutput) -> Iterator[Finding]:
    budget = output.budget
    for span in output.spans:
        index = next((due for due in output.due(span) if due not in output.stores), None)
        if index is None:
            continue
        stage, how = _STAGE[output.trace.observations()[index]]
        spent = index - span.first
        finding = Finding(
            "budget_not_applied",
            index,
            f"A store was due at index {index}, with {spent} of a budget of {budget} used, but {how}.",
            REPORT_IT,
            {"budget": budget, "reasoning_tokens": spent, "stage": stage},
        )
        yield v1_faults.explained(finding, v1_faults.behind_missing_store(output, span, index))


def force_lost(output: TracedOutput) -> Iterator[Finding]:
    lost = list(filter(output.is_lost, output.stores))
    if not lost:
        return
    index = lost[0]
    store, committed = output.stores[index], output.tokens[index]
    rows = f"{len(lost)} such row{'s' if len(lost) > 1 else ''}"
    cause, advice = _why_lost(output, store, committed)
    what_happened = f"The budget stored token {store.token} at index {index}, and {_named(committed)} came out"
    yield Finding(
        "force_lost",
        index,
        f"{what_happened} ({rows}). {cause}".rstrip(),
        advice,
        {"stored": store.token, "committed": _shown(committed), "rows": len(lost), "top_p": output.settings.top_p},
    )


def _named(token: int) -> str:
    return "another token" if token == HIDDEN else f"token {token}"


def _shown(token: int) -> int | None:
    return None if token == HIDDEN else token


def _why_lost(output: TracedOutput, store: Store, committed: int) -> tuple[str, str]:
    """The cause, if it is known, and the next step."""
    header, settings = output.trace.start.header, output.settings
    if header is None:  # the older format names no release, but that fault always gives token 0
        if committed == 0:
            return "", f"On vLLM 0.30 to 0.32 with top-p, this is the split top-p fault. {_SPLIT_TOP_P_FIX}"
        return "", REPORT_IT
    uses_top_p = (settings.top_p or 1) < 1
    if uses_top_p and _has_split_top_p_fault(header):
        return (
            "That is the split top-p fault of vLLM 0.30 to 0.32, which the split-top-p patch fixes.",
            _SPLIT_TOP_P_FIX,
        )
    in_use = [f"top_p {settings.top_p}"] if uses_top_p else []
    if (settings.top_k or 0) > 0:
        in_use.append(f"top_k {settings.top_k}")
    in_use += output.shaping
    cause = (
        f"Its logit before the store was {store.logit}, which is not finite." if isinstance(store.logit, str) else ""
    )
    if in_use:
        return cause, f"Send it again without the filters in use: {', '.join(in_use)}."
    if cause:
        return cause, (
            "No filter was in use (top_p, top_k, a grammar or a bias), so the model's own logits were not finite. "
            "Check its dtype, its quantisation and that of the KV cache."
        )
    return "", REPORT_IT


def _has_split_top_p_fault(header: Header) -> bool:
    if header.selftest.gates["sampling"] == PASSED or "split-top-p" in header.build.patches:
        return False
    return any(release.startswith(_SPLIT_TOP_P_RELEASES) for release in header.build.releases)


def force_not_due(output: TracedOutput) -> Iterator[Finding]:
    index = _first_store_not_due(output)
    if index is None:
        return
    store, budget = output.stores[index], output.budget
    span = next((span for span in output.spans if span.first <= index < span.until), None)
    if budget is None:
        shown = "a request with no budget"
    elif span is None:
        shown = "no open span"
    else:
        shown = f"only {index - span.first} of a budget of {budget} used"
    state = {"budget": store.budget, "last_open": store.last_open, "last_close": store.last_close}
    finding = Finding(
        "force_not_due",
        index,
        f"The budget stored at index {index}, where the history shows {shown}. Its state held {_state_of(store)}.",
        REPORT_IT,
        {"budget": budget, "state": state},
    )
    yield v1_faults.explained(finding, v1_faults.behind_undue_store(output, index, span))


def _state_of(store: Store) -> str:
    """A position of -1 is one that the state lacks. The V1 runner's state has neither."""
    parts = ["no budget" if store.budget == -1 else f"budget {store.budget}"]
    for marker, position in (("open", store.last_open), ("close", store.last_close)):
        if position != -1:
            parts.append(f"the last {marker} at position {position}")
    return ", ".join(parts)


def _first_store_not_due(output: TracedOutput) -> int | None:
    due = {index for span in output.spans for index in output.due(span)}
    for index in output.stores:
        # A forced end may go on after the natural one has closed the span.
        goes_on = index - 1 in output.stores and _continues_the_forced_end(output, index)
        if index not in due and not goes_on:
            return index
    return None


def _forced_end_so_far(output: TracedOutput, index: int) -> int:
    """How many tokens of the forced end are spelled just before `index`, on a row with a store.

    A token that the evidence does not show is taken to fit, where the store then does too.
    """
    forced_end = output.markers.forced_end
    length = len(forced_end)
    history = [*[HIDDEN] * length, *output.prompt.last_ids, *output.tokens[max(index - length, 0) : index]]
    for count in reversed(range(1, length)):
        before = history[-count:]
        fits = all(token in (wanted, HIDDEN) for token, wanted in zip(before, forced_end, strict=False))
        if fits and (HIDDEN not in before or output.stores[index].token == forced_end[count]):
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
            f"The forced end {forced_end} {what} at index {index}: token {wanted} was next, "
            f"and {_named(committed)} came.",
            advice,
            {"forced_end": forced_end, "expected": wanted, "committed": _shown(committed)},
        )


def _first_departure(output: TracedOutput, first: int, expected: list[int]) -> int | None:
    """Where the output leaves `expected`, unless that is its stop token, or a lost force, which has its own finding."""
    for index, token in enumerate(output.tokens[first : first + len(expected)], start=first):
        if token != expected[index - first]:
            # A log of markers only shows a sampled part of the forced end just where the whole of it stands.
            may_fit = token == HIDDEN and first + len(expected) > output.spoken_until
            return None if index >= output.spoken_until or may_fit or output.is_lost(index) else index
    return None


def forced_end_lacks_close(output: TracedOutput) -> Iterator[Finding]:
    forced_end, close = output.markers.forced_end, output.markers.natural_end
    if not output.forced or next(occurrences(forced_end, close), None) is not None:
        return
    yield Finding(
        "forced_end_lacks_close",
        output.forced[0],
        f"The forced end {list(forced_end)} does not hold the close {list(close)}, so it closes nothing, "
        "and the budget forces it again and again.",
        "End reasoning_end_str with the model's own close. If its text is there already, check that the "
        "tokenizer gives it the same ids there as alone.",
        {"forced_end": list(forced_end), "close": list(close), "forced_tokens": len(output.forced)},
    )


def force_against_grammar(output: TracedOutput) -> Iterator[Finding]:
    if "grammar" not in output.shaping:
        return
    index = next((index for index in output.forced if output.stores[index].logit == "-inf"), None)
    if index is None:
        return
    token = output.stores[index].token
    yield Finding(
        "force_against_grammar",
        index,
        f"The budget forced token {token} at index {index}, which the request's grammar forbids: its logit was -inf. "
        "vLLM then fails the request, with HTTP 500.",
        'The grammar was active during the reasoning. Leave out "include_reasoning": false, which has that effect '
        "on vLLM 0.35.0, and the server's enable_in_reasoning. Or send no budget with a schema.",
        {"token": token, "logit": "-inf"},
    )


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
    starts = output.places("tool_start")
    before = bisect_left(starts, index)
    if not before or starts[before - 1] < first:
        return None
    opened = starts[before - 1]
    return opened if output.first_place("tool_end", opened + 1, index) is None else None


def post_stop_tail(output: TracedOutput) -> Iterator[Finding]:
    received, committed = len(output.tokens), output.trace.longest.tokens
    tail = len(committed) - received
    if not tail or not output.is_finished:
        return
    forced = [
        index
        for index, store in sorted(output.trace.kept_stores().items())
        if index >= received and origin_on_stored_row(committed[index], store.token) == FORCED
    ]
    message = f"The workers committed {tail} token{'s' if tail > 1 else ''} that the client never got"
    message += f", with a forced one at index {forced[0]}." if forced else "."
    advice = "None: workers run ahead of the engine's stop."
    yield Finding(POST_STOP_TAIL, received, message, advice, {"tokens": tail, "forced_indices": forced})
