"""Findings about the budget: where its stores were missing, lost, early or out of order."""

from __future__ import annotations

from collections.abc import Iterator

from markertrace.analyzers.findings.spans import History
from markertrace.analyzers.model import Finding
from markertrace.analyzers.responses.requests import BUDGET_FIELD, Asked
from markertrace.analyzers.verdicts import rules
from markertrace.format.records import BYPASSED, DECLINED, SKIPPED

_SPLIT_TOP_P_RELEASES = ("0.30.", "0.31.", "0.32.")
_REPORT = "Run `markertrace selftest` on this build, and report it with a bundle of this request."
_STAGE = {
    DECLINED: ("ran", "the budget's kernel ran and declined"),
    SKIPPED: ("skipped", "the stage was skipped, as the sampler knew of no budget in the batch"),
    BYPASSED: ("bypassed", "the stage was skipped, although the sampler knew of the budget"),
}


def budget_not_applied(history: History) -> Iterator[Finding]:
    for span in history.spans:
        index = next((at for at in history.due(span) if at not in history.stores), None)
        if index is not None:
            stage, how = _STAGE.get(
                rules.merged_sight(history.trace)[index], ("unobserved", "no rank observed the row")
            )
            budget = history.settings.budget
            yield Finding(
                "budget_not_applied",
                index,
                f"A store was due at index {index}, {index - span.first} tokens into a budget of {budget}, but {how}.",
                _REPORT,
                {"budget": budget, "reasoning_tokens": index - span.first, "stage": stage},
            )


def budget_not_received(history: History, asked: Asked) -> Iterator[Finding]:
    received = history.settings.budget
    if asked.budget is not None and asked.budget != received:
        misplaced = asked.path != BUDGET_FIELD
        yield Finding(
            "budget_not_received",
            None,
            f"The request has {asked.path} = {asked.budget}, but the worker had "
            f"{'no budget' if received is None else f'a budget of {received}'}.",
            f'Put "{BUDGET_FIELD}" at the top level of the request body; vLLM ignores it elsewhere.'
            if misplaced
            else f'"{BUDGET_FIELD}" is in the right place, at the top level. Check any router or client on the way.',
            {"field": asked.path, "asked": asked.budget, "received": received},
        )


def force_lost(history: History) -> Iterator[Finding]:
    lost = [store for at, store in history.stores.items() if store.token != history.tokens[at]]
    if lost:
        first, came = lost[0], history.tokens[lost[0].at]
        cause, next_step = _why_lost(history, came)
        yield Finding(
            "force_lost",
            first.at,
            f"The budget stored token {first.token} at index {first.at}, and token {came} came out "
            f"({len(lost)} such row{'s' if len(lost) > 1 else ''}). {cause}".rstrip(),
            next_step,
            {"stored": first.token, "committed": came, "rows": len(lost), "top_p": history.settings.top_p},
        )


def _why_lost(history: History, came: int) -> tuple[str, str]:
    settings, header = history.settings, history.trace.start.header
    fix = "Apply the split-top-p patch, or serve vLLM 0.33 or later."
    if not header:
        return "", f"On vLLM 0.30 to 0.32 with top-p, this is the split top-p fault. {fix}" if came == 0 else _REPORT
    faulty = header["selftest"]["gates"]["sampling"] != "passed" and "split-top-p" not in header["patches"]
    if faulty and (settings.top_p or 1) < 1 and any(r.startswith(_SPLIT_TOP_P_RELEASES) for r in header["releases"]):
        return "That is the split top-p fault of vLLM 0.30 to 0.32, which the split-top-p patch fixes.", fix
    if shaping := [*settings.shaping, *header["shaping"]]:
        return "", f"Send it again without what else was shaping it: {', '.join(shaping)}."
    return "", _REPORT


def force_not_due(history: History) -> Iterator[Finding]:
    early = set(history.stores)
    for span in history.spans:
        early.difference_update(history.due(span))
    # A forced end may go on after the natural one has closed the span.
    for at in sorted(early):
        if at - 1 in history.stores and at - 1 not in early and _continues(history, at):
            early.remove(at)
    if not early:
        return
    store, budget = history.stores[min(early)], history.settings.budget
    first = next((span.first for span in history.spans if span.first <= store.at < span.until), None)
    shown = "no open span"
    if budget is None:
        shown = "a request with no budget"
    elif first is not None:
        shown = f"only {store.at - first} tokens of a budget of {budget}"
    yield Finding(
        "force_not_due",
        store.at,
        f"The budget stored at index {store.at}, where the history shows {shown}. Its state held budget "
        f"{store.budget}, the last open at position {store.last_open} and the last close at {store.last_close}.",
        _REPORT,
        {
            "budget": budget,
            "state": {"budget": store.budget, "last_open": store.last_open, "last_close": store.last_close},
        },
    )


def _prefix_before(history: History, index: int) -> int:
    """How much of the forced end the tokens before `index` already spell."""
    forced = list(history.markers.forced_end)
    before = (history.choice.prompt[-len(forced) :] + history.tokens[max(index - len(forced), 0) : index])[
        -len(forced) :
    ]
    return next((count for count in range(len(forced) - 1, 0, -1) if before[-count:] == forced[:count]), 0)


def _continues(history: History, index: int) -> bool:
    done = _prefix_before(history, index)
    return done > 0 and history.stores[index].token == history.markers.forced_end[done]


def forced_sequence_broken(history: History) -> Iterator[Finding]:
    forced, tokens, after = list(history.markers.forced_end), history.tokens, 0
    for index in history.forced if len(forced) > 1 else ():
        if index < after:
            continue
        rest = forced[_prefix_before(history, index) :]
        at = next((index + i for i, token in enumerate(tokens[index : index + len(rest)]) if token != rest[i]), None)
        after = index + len(rest)
        if at is None or (at == len(tokens) - 1 and history.ending == "stop_token"):
            continue
        store = history.stores.get(at)
        if store and store.token != tokens[at]:
            continue  # force_lost tells of it
        while after in history.stores:
            after += 1
        yield Finding(
            "forced_sequence_broken",
            at,
            f"The forced end {forced} {'started over' if store else 'was cut short'} at index {at}: "
            f"token {rest[at - index]} was next, and {tokens[at]} came.",
            _REPORT if store else "Put the natural close last in reasoning_end_str: the budget stops forcing at it.",
            {"forced_end": forced, "expected": rest[at - index], "committed": tokens[at]},
        )


def budget_spent_by_prompt(history: History) -> Iterator[Finding]:
    budget, settings = history.settings.budget, history.settings
    if budget is None or not history.spans or history.spans[0].first >= 0:
        return
    span = history.spans[0]
    due, spent = history.due(span), -span.first
    # A template's own "<think>\n" costs one token. An open marker in an earlier turn is never meant to count.
    in_earlier_turn = not set(history.roles.get("turn_start", ())).isdisjoint(history.choice.prompt[span.first :])
    if due and (in_earlier_turn or 0 < budget <= spent > 1):
        yield Finding(
            "budget_spent_by_prompt",
            due[0],
            f"The prompt has an open marker at position {settings.last_open}, and its {spent} tokens after that "
            f"counted against the budget of {budget}.",
            "Take the marker out of the messages, or have the chat template end the prompt with its own.",
            {"open_position": settings.last_open, "spent": spent, "budget": budget},
        )
