"""The model's turn, whichever way it came: a chat completion, a stream of chunks, or the Responses API."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from markertrace.plans.qualification.failures import Failed, quoted

DONE = b"[DONE]"
T = TypeVar("T")


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Turn:
    id: str = ""
    model: str = ""
    fingerprint: str = ""
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    reasoning_tokens: int | None = None
    cached_tokens: int | None = None


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class _Call(msgspec.Struct):
    function: _Function | None = None
    id: str | None = None
    index: int | None = None


class _Message(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None  # SGLang, llama.cpp and older vLLM
    tool_calls: list[_Call] | None = None


class _Choice(msgspec.Struct):
    message: _Message | None = None
    delta: _Message | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct):
    reasoning_tokens: int | None = None
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    reasoning_tokens: int | None = None  # SGLang


class _Completion(msgspec.Struct):
    id: str | None = None
    model: str | None = None
    system_fingerprint: str | None = None
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class _Part(msgspec.Struct):
    text: str | None = None


class _Item(msgspec.Struct):
    type: str
    content: list[_Part] | None = None
    summary: list[_Part] | None = None


class _ResponseUsage(msgspec.Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    output_tokens_details: _Details | None = None


class _Incomplete(msgspec.Struct):
    reason: str | None = None


class _Response(msgspec.Struct):
    status: str
    output: list[_Item]
    id: str | None = None
    model: str | None = None
    usage: _ResponseUsage | None = None
    incomplete_details: _Incomplete | None = None


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


def _decode(text: bytes, kind: type[T], what: str) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except (ValueError, RecursionError) as error:
        shown = text[:1000].decode(errors="replace")
        raise Failed("malformed_reply", f"The reply is not {what} ({error}): {quoted(shown)}.") from None


def from_completion(body: bytes) -> Turn:
    completion = _completion(body)
    if len(completion.choices or ()) != 1 or not (completion.choices and completion.choices[0].message):
        raise Failed("malformed_reply", "The reply does not have exactly one choice with a message.")
    return _joined([completion])


def from_stream(body: bytes) -> Turn:
    payloads = [line.removeprefix(b"data:").strip() for line in body.splitlines() if line.startswith(b"data:")]
    chunks = [_completion(payload) for payload in payloads if payload not in (DONE, b"")]
    if payloads[-1:] != [DONE] or payloads.count(DONE) > 1:
        raise Failed(
            "stream_unfinished",
            f"The stream has {len(chunks)} chunks and does not end in one [DONE]. "
            "Look for a worker that died, or a proxy that cuts or rewrites streams.",
        )
    return _joined(chunks)


def model_names(body: bytes) -> list[str]:
    return [model.id for model in _decode(body, _Models, "a list of models").data]


def from_response(body: bytes) -> Turn:
    response = _decode(body, _Response, "a Responses API object")

    def text_of(kind: str) -> str:
        items = (item for item in response.output if item.type == kind)
        return "".join(part.text or "" for item in items for part in item.content or item.summary or ())

    status = (response.incomplete_details or _Incomplete()).reason or response.status
    usage = response.usage or _ResponseUsage()
    return Turn(
        id=response.id or "",
        model=response.model or "",
        content=text_of("message"),
        reasoning=text_of("reasoning"),
        finish_reason={"completed": "stop", "max_output_tokens": "length"}.get(status, status),
        prompt_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        reasoning_tokens=(usage.output_tokens_details or _Details()).reasoning_tokens,
    )


def _completion(text: bytes) -> _Completion:
    completion = _decode(text, _Completion, "a chat completion")
    if completion.error is not None:
        raise Failed("server_error", f"The server sent an error with HTTP 200: {quoted(str(completion.error), 200)}.")
    return completion


def _joined(chunks: list[_Completion]) -> Turn:
    choices = [choice for chunk in chunks for choice in chunk.choices or ()]
    messages = [choice.message or choice.delta or _Message() for choice in choices]
    usage = next((chunk.usage for chunk in reversed(chunks) if chunk.usage), _Usage())
    return Turn(
        id=next((chunk.id for chunk in chunks if chunk.id), ""),
        model=next((chunk.model for chunk in chunks if chunk.model), ""),
        fingerprint=next((chunk.system_fingerprint for chunk in chunks if chunk.system_fingerprint), ""),
        content="".join(message.content or "" for message in messages),
        reasoning="".join(message.reasoning or message.reasoning_content or "" for message in messages),
        calls=_calls(messages),
        finish_reason=next((choice.finish_reason for choice in reversed(choices) if choice.finish_reason), None),
        prompt_tokens=usage.prompt_tokens,
        output_tokens=usage.completion_tokens,
        reasoning_tokens=(usage.completion_tokens_details or usage).reasoning_tokens,
        cached_tokens=(usage.prompt_tokens_details or _Details()).cached_tokens,
    )


def _calls(messages: list[_Message]) -> tuple[ToolCall, ...]:
    calls: dict[int, ToolCall] = {}
    for message in messages:
        for place, piece in enumerate(message.tool_calls or ()):
            index = place if piece.index is None else piece.index
            before, function = calls.get(index, ToolCall("", "", "")), piece.function or _Function()
            calls[index] = ToolCall(
                before.id or piece.id or "",
                before.name or function.name or "",
                before.arguments + (function.arguments or ""),
            )
    return tuple(calls.values())
