"""Findings about what a request asked for and did not get: a budget, thinking on or off, and JSON."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeVar

from markertrace.analyzers.facts.client import BUDGET_FIELD, Choice, Route
from markertrace.analyzers.facts.request import Asked, SentRequest
from markertrace.analyzers.findings.finding import Finding, in_tokens
from markertrace.strict_json import is_json

T = TypeVar("T")

#: Where vLLM reads a budget, on the routes where that is not the top level.
_BUDGET_PATHS = {Route.MESSAGES: "thinking.budget_tokens", Route.GENERATE: f"sampling_params.{BUDGET_FIELD}"}
_TEMPLATE_SWITCHES = ("chat_template_kwargs.enable_thinking", "chat_template_kwargs.thinking")
_ROUTE_SWITCHES = {Route.RESPONSES: "reasoning.effort", Route.MESSAGES: "thinking.type"}
_JSON_FIELDS = ("response_format", "structured_outputs.", "text.format", "output_config.format")
_JSON_OPENINGS = tuple('{["-0123456789tfn')


def _budget_path(choice: Choice) -> str:
    return _BUDGET_PATHS.get(choice.route or Route.CHAT, BUDGET_FIELD)


def _first_at(paths: Sequence[str], asked: Sequence[Asked[T]]) -> Asked[T] | None:
    return next((each for path in paths for each in asked if each.path == path), None)


def budget_in_place(request: SentRequest, choice: Choice) -> Asked[int] | None:
    """The request's budget, if it stands where vLLM reads it."""
    return _first_at([_budget_path(choice)], request.budgets)


def _switch_in_place(request: SentRequest, choice: Choice) -> Asked[bool] | None:
    of_the_route = _ROUTE_SWITCHES.get(choice.route or Route.CHAT, "reasoning_effort")
    return _first_at([*_TEMPLATE_SWITCHES, of_the_route], request.thinking_switches)


def expects_no_reasoning(request: SentRequest | None, choice: Choice) -> bool:
    """Whether the request switched thinking off, or began the answer itself."""
    if request is None:
        return False
    switch = _switch_in_place(request, choice)
    begins_the_answer = request.is_prefilled and not request.prefills_reasoning
    return begins_the_answer or (switch is not None and not switch.value)


def budget_not_received(request: SentRequest, choice: Choice, received: int | None) -> Iterator[Finding]:
    """`received` is the budget that the worker had."""
    in_place = budget_in_place(request, choice)
    asked = in_place or next(iter(request.budgets), None)
    if asked is None or asked.value == received:
        return
    had = "no budget" if received is None else f"a budget of {received}"
    in_the_right_place = f'"{asked.path}" is in the right place. Check any router or client on the way.'
    yield Finding(
        "budget_not_received",
        None,
        f"The request has {asked.path} = {asked.value}, but the worker had {had}.",
        in_the_right_place if in_place else _where_the_budget_belongs(choice),
        {"field": asked.path, "asked": asked.value, "received": received},
    )


def budget_out_of_place(request: SentRequest, choice: Choice, reasoning_tokens: int) -> Iterator[Finding]:
    """The same with no trace. Another server may read the field there, so the reasoning must have passed it."""
    if not request.budgets or budget_in_place(request, choice):
        return
    asked = request.budgets[0]
    if reasoning_tokens > asked.value:
        yield Finding(
            "budget_not_received",
            None,
            f"The request has {asked.path} = {asked.value}, where vLLM does not look for a budget, and the reasoning "
            f"took at least {in_tokens(reasoning_tokens)}.",
            _where_the_budget_belongs(choice),
            {"field": asked.path, "asked": asked.value, "reasoning_tokens": reasoning_tokens},
        )


def _where_the_budget_belongs(choice: Choice) -> str:
    path = _budget_path(choice)
    if path == BUDGET_FIELD:
        return f'Put "{BUDGET_FIELD}" at the top level of the request body; vLLM ignores it elsewhere.'
    return f'On this route, put the budget in "{path}"; vLLM ignores it elsewhere.'


def thinking_switch_ignored(request: SentRequest, choice: Choice, has_reasoned: bool) -> Iterator[Finding]:
    in_place = _switch_in_place(request, choice)
    switch = in_place or next(iter(request.thinking_switches), None)
    if switch is None or switch.value == has_reasoned:
        return
    if switch.value and (in_place or request.hides_reasoning or request.is_prefilled):
        return  # a model that may reason need not, and hidden reasoning may not show
    wanted, outcome = ("on", "did not reason") if switch.value else ("off", "reasoned")
    if in_place:
        advice = (
            "The field is in a place that vLLM reads, so check that the chat template has such a switch: some call it "
            '"thinking", and some have none. A budget of 0 ends the reasoning at once.'
        )
    else:
        belongs = f'"chat_template_kwargs": {{"enable_thinking": {str(switch.value).lower()}}}'
        advice = f"Send {belongs} at the top level of the request body; vLLM ignores the field elsewhere."
    yield Finding(
        "thinking_switch_ignored",
        None,
        f"The request switches thinking {wanted} with {switch.path}, but the model {outcome}.",
        advice,
        {"field": switch.path, "asked": switch.value},
    )


def format_not_enforced(request: SentRequest, choice: Choice, had_grammar: bool | None) -> Iterator[Finding]:
    """`had_grammar` is what the worker had, or None with no trace."""
    content_is_the_whole_answer = choice.has_text_fields and not (request.echo or request.is_prefilled)
    if not request.json_fields or not content_is_the_whole_answer or choice.has_tool_calls or not _breaks_json(choice):
        return
    in_place = next((path for path in request.json_fields if path.startswith(_JSON_FIELDS)), None)
    path = in_place or request.json_fields[0]
    found = "is not JSON" if choice.content.strip() else "is empty"
    if in_place is None or had_grammar is False:
        cause = "No grammar reached the model."
        advice = 'Send "response_format" at the top level of the request body, and check any router on the way.'
    else:
        cause, advice = _why_the_grammar_failed(choice)
    message = f"The request asks for JSON with {path}, and content {found}. {cause}"
    yield Finding("format_not_enforced", None, message, advice, {"field": path, "grammar": had_grammar})


def _breaks_json(choice: Choice) -> bool:
    """An answer that a cap or a stop string cut short need only begin as JSON does."""
    if choice.finish_reason == "stop" and not isinstance(choice.stop_reason, str):
        return not is_json(choice.content)
    content = choice.content.lstrip()
    return choice.finish_reason in ("stop", "length") and bool(content) and not content.startswith(_JSON_OPENINGS)


def _why_the_grammar_failed(choice: Choice) -> tuple[str, str]:
    if choice.reasoning.lstrip().startswith(("{", "[")) and is_json(choice.reasoning):
        return (
            "The grammar took over too early, so the JSON was filed as reasoning.",
            'Switch thinking off for this request, or check that "enable_in_reasoning" is not set on the server.',
        )
    if choice.content.strip():
        return (
            "The grammar never took over from the reasoning.",
            "Check that --reasoning-parser fits this model: the grammar starts where that parser sees the close.",
        )
    return (
        "The grammar waits for the close, and the turn ended before it had taken over.",
        "If the model is not to reason, say so in chat_template_kwargs, so that the grammar starts at once. "
        "Otherwise check that the chat template opens the reasoning, and that --reasoning-parser fits.",
    )
