"""Puts questions to a server, keeps what it said, and turns a judge's no into a failed attempt."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from markertrace.plans.api.client import Reply
from markertrace.plans.qualification import turns
from markertrace.plans.qualification.cases import Case
from markertrace.plans.qualification.failures import UNFINISHED, Failed, quoted
from markertrace.plans.qualification.results import Attempt, Check, Exchange, Finding, Gate
from markertrace.plans.qualification.thinking import Control, Thinking, judge_turn
from markertrace.plans.qualification.turns import Turn

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
Body = dict[str, Any]


class Channel(Protocol):
    async def get(self, path: str) -> Reply: ...

    async def post(self, name: str, path: str, body: Body) -> Reply: ...


@dataclass
class Examiner:
    channel: Channel
    model: str
    thinking: Thinking
    constants: Mapping[str, Any] = field(default_factory=dict)
    #: Later replies must name the same model, or a router has fallen back to another one midway.
    first: Turn | None = field(default=None, init=False)
    fingerprints: set[str] = field(default_factory=set, init=False)

    async def check(self, gate: Gate, name: str, step: Step, times: int = 1) -> Check:
        return await self.attempt(gate, open_check(gate, name, times), step)

    async def attempt(self, gate: Gate, check: Check, step: Step, concurrency: int = 1) -> Check:
        """Every attempt is made, whatever the earlier ones gave. None is a retry: all of them count."""
        numbers = iter(range(check.wanted))

        async def work() -> None:
            for number in numbers:
                # Until the step returns, so that an interrupted attempt is never taken for a passed one.
                record = Attempt(Finding(UNFINISHED, "The run ended before this attempt did."))
                check.attempts.append(record)
                try:
                    await step(Trial(self, f"{gate.name}-{check.name}-{number + 1}", number, record))
                    record.failure = None
                except Failed as failure:
                    record.failure = Finding(failure.code, failure.message)

        workers = [asyncio.ensure_future(work()) for _ in range(concurrency)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.wait(workers)
        return check


@dataclass
class Trial:
    """One attempt in progress. `number` counts from 0."""

    examiner: Examiner
    name: str
    number: int
    record: Attempt

    def body(self, fields: Body, control: Control | None = None) -> Body:
        examiner = self.examiner
        body = {**examiner.constants, "model": examiner.model, "max_tokens": examiner.thinking.cap, **fields}
        if isinstance(body.get("seed"), int):
            body["seed"] += self.number  # or the attempts would be one attempt, repeated
        return (control or examiner.thinking).applied_to(body)

    async def answer(self, case: Case, control: Control | None = None) -> Turn:
        turn = await self.ask(self.body(case.request(), control), control)
        case.judge(turn)
        return turn

    async def ask(self, body: Body, control: Control | None = None, path: str = CHAT) -> Turn:
        turn = await self.send(body, path)
        judge_turn(turn, control or self.examiner.thinking, self.examiner.thinking)
        return turn

    async def send(self, body: Body, path: str = CHAT) -> Turn:
        exchanges = self.record.exchanges
        name = self.name + (f".{len(exchanges) + 1}" if exchanges else "")
        reply = await self.examiner.channel.post(name, path, body)
        exchanges.append(Exchange(name, reply.elapsed_s, reply.first_token_s))
        turn = _read(arrived(reply), path, streamed=bool(body.get("stream")))
        _keep(turn, exchanges[-1])
        self.examiner.fingerprints |= {turn.fingerprint} - {""}
        first = self.examiner.first = self.examiner.first or turn
        if turn.model != first.model:
            names = quoted(turn.model), quoted(first.model)
            raise Failed("wrong_model", "This reply is from {}, and the first was from {}.".format(*names))
        return turn


Step = Callable[[Trial], Awaitable[object]]


def open_check(gate: Gate, name: str, times: int) -> Check:
    gate.checks.append(Check(name, times))
    return gate.checks[-1]


def arrived(reply: Reply) -> Reply:
    if reply.status in (401, 403):
        raise Failed(
            "unauthorized", f"The endpoint refused the key ({reply.problem}). Check the one in the environment."
        )
    if not reply.ok:
        raise Failed(reply.failure or "http_error", f"The request failed: {reply.problem}")
    return reply


def _read(reply: Reply, path: str, streamed: bool) -> Turn:
    if streamed and not reply.streamed:
        raise Failed("not_streamed", "A stream was asked for, and the reply is not text/event-stream.")
    if streamed:
        return turns.from_stream(reply.body)
    return turns.from_response(reply.body) if path == RESPONSES else turns.from_completion(reply.body)


def _keep(turn: Turn, exchange: Exchange) -> None:
    exchange.response_id, exchange.answer, exchange.finish_reason = turn.id, turn.content, turn.finish_reason
    exchange.tool_calls = [json.dumps({"name": call.name, "arguments": call.arguments}) for call in turn.calls]
    exchange.reasoning_characters, exchange.reasoning_tokens = len(turn.reasoning), turn.reasoning_tokens
    exchange.prompt_tokens, exchange.cached_tokens = turn.prompt_tokens, turn.cached_tokens
    exchange.output_tokens = turn.output_tokens
