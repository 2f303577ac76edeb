"""The preflight gate: whether the server does, once, each thing that its clients need."""

from __future__ import annotations

import json
import re
from functools import partial

from markertrace.plans.api.client import JsonObject
from markertrace.plans.api.endpoint import HEALTH, MODELS, RESPONSES
from markertrace.plans.qualification import judges, lengths, prompts, turns
from markertrace.plans.qualification.cases import GateCase, user_message
from markertrace.plans.qualification.check_runner import STREAMED, Attempt, AttemptFunction, CheckRunner, require_ok
from markertrace.plans.qualification.failures import AttemptFailed, quoted
from markertrace.plans.qualification.results import GateOutcome
from markertrace.plans.qualification.settings import PreflightSettings
from markertrace.plans.qualification.turns import ModelTurn

#: The members that the Responses API spells as a chat completion does.
_SHARED_MEMBERS = ("model", "temperature", "top_p", "chat_template_kwargs", "thinking_token_budget")


async def run(runner: CheckRunner, gate: GateOutcome, settings: PreflightSettings) -> None:
    gate.skipped = sorted(set(settings.skip))

    async def check(name: str, function: AttemptFunction, times: int = 1) -> None:
        if name not in settings.skip:
            await runner.run_check(gate, name, function, times)

    await check("health", _health)
    await check("identity", _identity)
    await check("coding", _coding)
    await check("json", partial(Attempt.answer, case=prompts.JSON))
    if "needle" not in settings.skip:
        await lengths.check_needle(runner, gate, "needle", settings.needle_tokens, times=1)
    if "tools" not in settings.skip:
        await _check_concurrent_calls(runner, gate, settings)
    await check("regression", partial(regression, case=settings.regression), settings.repeats)
    await check("round-trip", _round_trip)
    await check("streaming", _streaming)
    await check("responses", _responses)
    if "thinking" not in settings.skip:
        for control in settings.controls:
            plain_label = re.sub(r"[^a-z0-9_]+", "-", control.label)[:80]
            await check(f"thinking-{plain_label}", partial(Attempt.answer, case=prompts.THINKING, control=control))


async def regression(attempt: Attempt, case: GateCase) -> None:
    """Asks with no stops of its own, as most clients do. They would hide a checkpoint whose EOS list is short."""
    body = attempt.body(case.request())
    body.pop("stop", None)
    body.pop("stop_token_ids", None)
    case.judge(await attempt.ask(body))


async def _health(attempt: Attempt) -> None:
    reply = await attempt.runner.channel.get(HEALTH)
    if reply.status in (404, 405):  # /health is vLLM's own, and many routers pass on /v1 alone
        reply = await attempt.runner.channel.get(MODELS)
    require_ok(reply)


async def _identity(attempt: Attempt) -> None:
    wanted = attempt.runner.model
    reply = await attempt.runner.channel.get(MODELS)
    require_ok(reply)
    listed = turns.model_names(reply.body)
    if wanted not in listed:
        message = f"Expected {quoted(wanted)}, and the endpoint lists {quoted(', '.join(listed))}."
        raise AttemptFailed("wrong_model", message)
    turn = await attempt.send(attempt.body(prompts.ECHO.request()) | {"max_tokens": 1})
    if turn.model != wanted:
        raise AttemptFailed("wrong_model", f"A request for {quoted(wanted)} was answered by {quoted(turn.model)}.")


async def _coding(attempt: Attempt) -> None:
    turn = await attempt.ask(attempt.body({"messages": [user_message(prompts.CODING)]}))
    judges.adds_two_numbers(turn.content, "add")


async def _check_concurrent_calls(runner: CheckRunner, gate: GateOutcome, settings: PreflightSettings) -> None:
    """All at once, behind one long shared prefix."""

    def sizing_request(sentences: int) -> JsonObject:
        return prompts.order(0, sentences).request()

    async def call_tool(attempt: Attempt) -> None:
        await attempt.answer(prompts.order(attempt.number, size.sentences))

    with lengths.sized_check(gate, "tools", settings.concurrent_calls) as check:
        size = await lengths.find_size(runner, gate, check, settings.shared_prefix_tokens, sizing_request)
        await runner.run_attempts(gate, check, call_tool, concurrency=settings.concurrent_calls)


async def _round_trip(attempt: Attempt) -> None:
    """The model calls a tool, is given its result, and must use that in its answer."""
    case = prompts.order(0)
    call_turn = await attempt.answer(case)
    tool_result = json.dumps({"status": "shipped", "tracking_code": prompts.TRACKING_CODE})
    messages = [
        *case.messages(),
        _assistant_message(call_turn),
        {"role": "tool", "tool_call_id": call_turn.calls[0].id, "content": tool_result},
    ]
    last_turn = await attempt.ask(attempt.body(case.request() | {"messages": messages}))
    if last_turn.calls:
        message = "Given the tool's result, the model called a tool again instead of answering."
        raise AttemptFailed("extra_tool_calls", message)
    judges.contains(last_turn.content, prompts.TRACKING_CODE)


def _assistant_message(turn: ModelTurn) -> JsonObject:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in turn.calls
    ]
    return {"role": "assistant", "content": turn.content, "tool_calls": calls}


async def _streaming(attempt: Attempt) -> None:
    turn = await attempt.ask(attempt.body(prompts.ECHO.request() | STREAMED))
    prompts.ECHO.judge(turn)


async def _responses(attempt: Attempt) -> None:
    chat = attempt.body({})
    body = {member: chat[member] for member in _SHARED_MEMBERS if member in chat}
    body |= {"input": prompts.ECHO.prompt, "max_output_tokens": chat["max_tokens"], "store": False}
    if "reasoning_effort" in chat:
        body["reasoning"] = {"effort": chat["reasoning_effort"]}
    turn = await attempt.ask(body, path=RESPONSES)
    prompts.ECHO.judge(turn)
