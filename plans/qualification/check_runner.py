"""Runs checks against a server. A gate has checks, a check has attempts, and an attempt sends one request or more."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from markertrace.plans.api.client import JsonObject, Reply, is_key_refusal
from markertrace.plans.api.endpoint import CHAT, RESPONSES
from markertrace.plans.qualification import turns
from markertrace.plans.qualification.cases import GateCase
from markertrace.plans.qualification.failures import UNFINISHED, AttemptFailed, quoted
from markertrace.plans.qualification.results import AttemptResult, CheckResult, ExchangeResult, GateOutcome, Problem
from markertrace.plans.qualification.thinking import ThinkingControl, ThinkingSettings, judge_turn
from markertrace.plans.qualification.turns import ModelTurn

#: The members that make a request a stream.
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}

#: Makes one attempt. It returns if the attempt passed, and raises AttemptFailed if not.
AttemptFunction = Callable[["Attempt"], Awaitable[object]]


class Channel(Protocol):
    """The way to the server. A run records what goes through it, and a promotion does not."""

    async def get(self, path: str) -> Reply: ...

    async def post(self, name: str, path: str, body: JsonObject) -> Reply: ...


@dataclass
class CheckRunner:
    channel: Channel
    model: str
    thinking: ThinkingSettings
    #: The plan's members for every request.
    constants: Mapping[str, Any] = field(default_factory=dict)
    first_turn: ModelTurn | None = field(default=None, init=False)
    fingerprints: set[str] = field(default_factory=set, init=False)

    async def run_check(self, gate: GateOutcome, name: str, function: AttemptFunction, times: int = 1) -> CheckResult:
        check = gate.add_check(name, times)
        await self.run_attempts(gate, check, function)
        return check

    async def run_attempts(
        self, gate: GateOutcome, check: CheckResult, function: AttemptFunction, concurrency: int = 1
    ) -> None:
        """Every attempt is made, whatever the earlier ones gave. None is a retry: all of them count."""
        numbers = iter(range(check.wanted))  # shared, so each worker takes the next one that is free

        async def work() -> None:
            for number in numbers:
                # It counts as failed until the function returns, so an interrupted attempt never passes.
                result = AttemptResult(Problem(UNFINISHED, "The run ended before this attempt did."))
                check.attempts.append(result)
                try:
                    await function(Attempt(self, f"{gate.name}-{check.name}-{number + 1}", number, result))
                    result.failure = None
                except AttemptFailed as failure:
                    result.failure = Problem(failure.code, failure.message)

        workers = [asyncio.ensure_future(work()) for _ in range(concurrency)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.wait(workers)

    def require_same_model(self, turn: ModelTurn) -> None:
        """Note who answered. If it is another model than at first, a router has fallen back to that one midway."""
        if turn.fingerprint:
            self.fingerprints.add(turn.fingerprint)
        if self.first_turn is None:
            self.first_turn = turn
        if turn.model != self.first_turn.model:
            message = (
                f"This reply is from {quoted(turn.model)}, and the first was from {quoted(self.first_turn.model)}."
            )
            raise AttemptFailed("wrong_model", message)


@dataclass
class Attempt:
    """One attempt in progress. Each of `send`, `ask` and `answer` judges more than the one before it."""

    runner: CheckRunner
    name: str
    #: From 0.
    number: int
    result: AttemptResult

    def body(self, members: JsonObject, control: ThinkingControl | None = None) -> JsonObject:
        """A whole request: these members, over those that every request has."""
        runner = self.runner
        body = {**runner.constants, "model": runner.model, "max_tokens": runner.thinking.cap, **members}
        if isinstance(body.get("seed"), int):
            body["seed"] += self.number  # or the attempts would be one attempt, repeated
        return (control or runner.thinking).applied_to(body)

    async def send(self, body: JsonObject, path: str = CHAT) -> ModelTurn:
        """Requires a well-formed reply from the right model."""
        earlier = len(self.result.exchanges)
        name = f"{self.name}.{earlier + 1}" if earlier else self.name
        reply = await self.runner.channel.post(name, path, body)
        exchange = ExchangeResult(name, reply.elapsed_s, reply.first_token_s)
        self.result.exchanges.append(exchange)
        require_ok(reply)
        turn = _read_turn(reply, path, asked_for_stream=bool(body.get("stream")))
        _copy_turn_into(exchange, turn)
        self.runner.require_same_model(turn)
        return turn

    async def ask(self, body: JsonObject, control: ThinkingControl | None = None, path: str = CHAT) -> ModelTurn:
        """Also requires a turn that ended by itself, with an answer, and reasoned as the control says."""
        turn = await self.send(body, path)
        judge_turn(turn, control or self.runner.thinking, self.runner.thinking)
        return turn

    async def answer(self, case: GateCase, control: ThinkingControl | None = None) -> ModelTurn:
        """Also requires the case's right answer."""
        turn = await self.ask(self.body(case.request(), control), control)
        case.judge(turn)
        return turn


def require_ok(reply: Reply) -> None:
    if is_key_refusal(reply.status):
        advice = "Check the one in the environment."
        raise AttemptFailed("unauthorized", f"The endpoint refused the key ({reply.problem}). {advice}")
    if not reply.ok:
        raise AttemptFailed(reply.failure or "http_error", f"The request failed: {reply.problem}")


def _read_turn(reply: Reply, path: str, asked_for_stream: bool) -> ModelTurn:
    if asked_for_stream and not reply.streamed:
        raise AttemptFailed("not_streamed", "A stream was asked for, and the reply is not text/event-stream.")
    if asked_for_stream:
        return turns.from_stream(reply.body)
    return turns.from_response(reply.body) if path == RESPONSES else turns.from_completion(reply.body)


def _copy_turn_into(exchange: ExchangeResult, turn: ModelTurn) -> None:
    exchange.response_id = turn.id
    exchange.answer = turn.content
    exchange.tool_calls = [json.dumps({"name": call.name, "arguments": call.arguments}) for call in turn.calls]
    exchange.reasoning_characters = len(turn.reasoning)
    exchange.finish_reason = turn.finish_reason
    exchange.prompt_tokens = turn.prompt_tokens
    exchange.output_tokens = turn.output_tokens
    exchange.reasoning_tokens = turn.reasoning_tokens
    exchange.cached_tokens = turn.cached_tokens
