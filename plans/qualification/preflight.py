"""Preflight: whether the server does, once, each thing that its clients need."""

from __future__ import annotations

import functools
import json
import re

from markertrace.plans.qualification import judges, lengths, prompts, turns
from markertrace.plans.qualification.cases import Case, Message
from markertrace.plans.qualification.examiner import RESPONSES, STREAMED, Examiner, Step, Trial, arrived, open_check
from markertrace.plans.qualification.failures import Failed, quoted
from markertrace.plans.qualification.results import Gate
from markertrace.plans.qualification.settings import Preflight
from markertrace.plans.qualification.turns import Turn

_STOPS = ("stop", "stop_token_ids")
_RESPONSES_FIELDS = ("model", "temperature", "top_p", "chat_template_kwargs", "thinking_token_budget")


async def run(examiner: Examiner, gate: Gate, settings: Preflight) -> None:
    gate.skipped = sorted(set(settings.skip))

    async def check(name: str, step: Step, times: int = 1) -> None:
        if name not in settings.skip:
            await examiner.check(gate, name, step, times)

    await check("health", health)
    await check("identity", identity)
    await check("coding", _coding)
    await check("json", lambda trial: trial.answer(prompts.JSON))
    if "needle" not in settings.skip:
        await lengths.find_needle(examiner, gate, "needle", settings.needle_tokens, 1)
    if "tools" not in settings.skip:
        await _concurrent_calls(examiner, gate, settings)
    await check("regression", functools.partial(regression, case=settings.regression), settings.repeats)
    await check("round-trip", _round_trip)
    await check("streaming", _streaming)
    await check("responses", _responses)
    for control in () if "thinking" in settings.skip else settings.controls:
        name = "thinking-" + re.sub(r"[^a-z0-9_]+", "-", control.label)[:80]
        await check(name, functools.partial(Trial.answer, case=prompts.THINKING, control=control))


async def health(trial: Trial) -> None:
    reply = await trial.examiner.channel.get("/health")
    # /health is vLLM's own, and many routers pass on /v1 alone.
    arrived(await trial.examiner.channel.get("/v1/models") if reply.status in (404, 405) else reply)


async def identity(trial: Trial) -> None:
    wanted = trial.examiner.model
    listed = turns.model_names(arrived(await trial.examiner.channel.get("/v1/models")).body)
    if wanted not in listed:
        raise Failed("wrong_model", f"Expected {quoted(wanted)}, and the endpoint lists {quoted(', '.join(listed))}.")
    turn = await trial.send(trial.body(prompts.ECHO.request()) | {"max_tokens": 1})
    if turn.model != wanted:
        raise Failed("wrong_model", f"A request for {quoted(wanted)} was answered by {quoted(turn.model)}.")


async def _coding(trial: Trial) -> None:
    turn = await trial.ask(trial.body({"messages": [{"role": "user", "content": prompts.CODING}]}))
    judges.adds_two_numbers(turn.content, "add")


async def _concurrent_calls(examiner: Examiner, gate: Gate, settings: Preflight) -> None:
    check = open_check(gate, "tools", settings.concurrent_calls)
    with lengths.sized(check):
        size = await lengths.fit(
            examiner, gate, check, settings.shared_prefix_tokens, lambda n: prompts.order(0, n).request()
        )
        await examiner.attempt(
            gate, check, lambda trial: trial.answer(prompts.order(trial.number, size.sentences)), check.wanted
        )


async def regression(trial: Trial, case: Case) -> None:
    """A request's own stops would hide a checkpoint whose EOS list is short, and most clients send none."""
    body = {key: value for key, value in trial.body(case.request()).items() if key not in _STOPS}
    case.judge(await trial.ask(body))


async def _round_trip(trial: Trial) -> None:
    case = prompts.order(0)
    turn = await trial.answer(case)
    result = json.dumps({"status": "shipped", "tracking_code": prompts.TRACKING_CODE})
    messages = [
        *case.messages(),
        _as_message(turn),
        {"role": "tool", "tool_call_id": turn.calls[0].id, "content": result},
    ]
    final = await trial.ask(trial.body(case.request() | {"messages": messages}))
    if final.calls:
        raise Failed("extra_tool_calls", "Given the tool's result, the model called a tool again instead of answering.")
    judges.contains(final.content, prompts.TRACKING_CODE)


def _as_message(turn: Turn) -> Message:
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}} for c in turn.calls
    ]
    return {"role": "assistant", "content": turn.content, "tool_calls": calls}


async def _streaming(trial: Trial) -> None:
    prompts.ECHO.judge(await trial.ask(trial.body(prompts.ECHO.request() | STREAMED)))


async def _responses(trial: Trial) -> None:
    chat = trial.body({})
    body = {key: chat[key] for key in _RESPONSES_FIELDS if key in chat}
    body |= {"input": prompts.ECHO.prompt, "max_output_tokens": chat["max_tokens"], "store": False}
    if "reasoning_effort" in chat:
        body["reasoning"] = {"effort": chat["reasoning_effort"]}
    prompts.ECHO.judge(await trial.ask(body, path=RESPONSES))
