"""Findings about a budget that could not act, or that acted at another time than was meant. They need no trace."""

from __future__ import annotations

from collections.abc import Iterator

from markertrace.analyzers.facts.request import SentRequest
from markertrace.analyzers.findings.finding import Finding, in_tokens
from markertrace.analyzers.findings.output import CAPS, Output
from markertrace.analyzers.findings.quotations import without_quotations
from markertrace.analyzers.findings.request_fields import expects_no_reasoning
from markertrace.analyzers.findings.vocabulary import Vocabulary
from markertrace.format.families import MARKER_TEXTS

#: A forced end may begin with a phrase, which counts as reasoning. With no trace, this many tokens may be one.
MAX_FORCED_PHRASE = 32
#: An open marker that was written with other ids is looked for this far on either side of the prompt's end.
_OPENING_TOKENS = 16


def budget_spent_by_prompt(output: Output) -> Iterator[Finding]:
    budget, spent = output.budget, output.prompt.since_open
    if budget is None or not spent:
        return
    due = output.due(output.spans[0])
    used_it_all = 0 < budget <= spent and spent > 1  # a template's own "<think>\n" costs one token
    # An open marker in an earlier turn is never meant to count.
    if due and (used_it_all or output.prompt.opened_in_earlier_turn):
        position = output.prompt.open_position
        yield Finding(
            "budget_spent_by_prompt",
            due[0],
            f"The prompt has an open marker at position {position}, and its {spent} tokens after that "
            f"counted against the budget of {budget}.",
            "Take the marker out of the messages, or have the chat template end the prompt with its own.",
            {"open_position": position, "spent": spent, "budget": budget},
        )


def budget_overrun(output: Output) -> Iterator[Finding]:
    """budget_not_applied with no trace."""
    for span in output.spans:
        if output.budget is not None and output.overrun_in(span) > MAX_FORCED_PHRASE:
            yield overrun(output.budget, len(output.reasoning_in(span)), output.due(span)[0])


def overrun(budget: int, reasoning_tokens: int, index: int | None) -> Finding:
    return Finding(
        "budget_not_applied",
        index,
        f"The reasoning went on for at least {in_tokens(reasoning_tokens)} under a budget of {budget}. "
        "That is further than a forced phrase is likely to take it.",
        "Check that the server supports thinking_token_budget, that --reasoning-config has this model's markers, "
        "and that any router passes the field on. A trace tells which it is.",
        {"budget": budget, "reasoning_tokens": reasoning_tokens},
    )


def span_never_opened(output: Output, request: SentRequest | None, vocabulary: Vocabulary) -> Iterator[Finding]:
    sign = _sign_of_unopened_reasoning(output, request)
    if sign is None:
        return
    about_the_marker, advice = _whose_marker(output, vocabulary)
    yield Finding(
        "span_never_opened",
        0,
        f"The model reasoned ({sign}), but no open marker came before that, in the prompt or the output. "
        f"So the budget of {output.budget} could not act.{about_the_marker}",
        advice,
        {"budget": output.budget, "open_marker": list(output.markers.start), "close": output.unopened_close},
    )


def _sign_of_unopened_reasoning(output: Output, request: SentRequest | None) -> str | None:
    if output.unopened_close is not None:
        return f"it closed at index {output.unopened_close}"
    choice = output.choice
    if (
        output.spans
        or output.stray_closes
        or output.prompt.since_close is not None
        or expects_no_reasoning(request, choice)
    ):
        return None
    # A reply that is all reasoning and ends by itself is more likely an answer in the wrong field.
    if choice.reasoning.strip() and (choice.content.strip() or choice.has_tool_calls or output.ending in CAPS):
        return "the response has reasoning text"
    may_hold_the_prompt = request.echo if request else not choice.has_text_fields
    content = without_quotations(choice.content)
    spelled_close = next((close for _, close in MARKER_TEXTS if close in content), None)
    return f"its text has {spelled_close}" if spelled_close and not may_hold_the_prompt else None


def _whose_marker(output: Output, vocabulary: Vocabulary) -> tuple[str, str]:
    """A sentence on whether the server's open marker is the model's, and the next step."""
    marker = output.markers.start
    set_the_marker = "Set reasoning_start_str in --reasoning-config to exactly what the model writes."
    end_the_prompt = "Have the chat template end the prompt with the open marker."
    if not vocabulary.knows(marker):
        return "", f"{end_the_prompt} If the model writes one, pass --tokenizer to see whether it is the server's."
    text = vocabulary.text(marker, special=True)
    opening = [*output.choice.prompt[-_OPENING_TOKENS:], *output.tokens[:_OPENING_TOKENS]]
    written = vocabulary.text(opening, special=True) if vocabulary.knows(opening) else ""
    if text.strip() in written:
        return f" The text has {text!r}, but in other tokens than the server's {list(marker)}.", set_the_marker
    if other := next((each for each, _ in MARKER_TEXTS if each in written), None):
        return f" The server waits for {text!r}, and the model's marker is {other!r}.", set_the_marker
    if len(marker) == 1:
        return f" The marker, {text!r}, is one of the model's own tokens.", end_the_prompt
    return f" The marker, {text!r}, is no single token of this model, so it may not be the model's.", set_the_marker
