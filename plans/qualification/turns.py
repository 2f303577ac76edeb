"""The model's turn, whichever way it came: a chat completion, a stream of chunks, or the Responses API."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from markertrace import sse
from markertrace.plans.qualification.failures import AttemptFailed, quoted

#: The Responses API's words for a chat completion's finish reasons.
_FINISH_REASONS = {"completed": "stop", "max_output_tokens": "length"}
T = TypeVar("T")


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class ModelTurn:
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


# What servers send, as far as it is read here.


class _WireFunction(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class _WireCall(msgspec.Struct):
    function: _WireFunction | None = None
    id: str | None = None
    index: int | None = None


class _WireMessage(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None  # SGLang, llama.cpp and older vLLM
    tool_calls: list[_WireCall] | None = None


class _WireChoice(msgspec.Struct):
    message: _WireMessage | None = None
    delta: _WireMessage | None = None
    finish_reason: str | None = None


class _WireTokenDetails(msgspec.Struct):
    reasoning_tokens: int | None = None
    cached_tokens: int | None = None


class _WireUsage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _WireTokenDetails | None = None
    completion_tokens_details: _WireTokenDetails | None = None
    reasoning_tokens: int | None = None  # SGLang


class _WireCompletion(msgspec.Struct):
    id: str | None = None
    model: str | None = None
    system_fingerprint: str | None = None
    choices: list[_WireChoice] | None = None
    usage: _WireUsage | None = None
    error: Any = None


class _WirePart(msgspec.Struct):
    text: str | None = None


class _WireItem(msgspec.Struct):
    type: str
    content: list[_WirePart] | None = None
    summary: list[_WirePart] | None = None

    def text(self) -> str:
        parts = self.content or self.summary or []
        return "".join(part.text or "" for part in parts)


class _WireResponseUsage(msgspec.Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    output_tokens_details: _WireTokenDetails | None = None


class _WireIncomplete(msgspec.Struct):
    reason: str | None = None


class _WireResponse(msgspec.Struct):
    status: str
    output: list[_WireItem]
    id: str | None = None
    model: str | None = None
    usage: _WireResponseUsage | None = None
    incomplete_details: _WireIncomplete | None = None


class _WireModel(msgspec.Struct):
    id: str


class _WireModels(msgspec.Struct):
    data: list[_WireModel]


def _decode(text: bytes, kind: type[T], what: str) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except (ValueError, RecursionError) as error:
        shown = text[:1000].decode(errors="replace")
        raise AttemptFailed("malformed_reply", f"The reply is not {what} ({error}): {quoted(shown)}.") from None


def from_completion(body: bytes) -> ModelTurn:
    completion = _decode_completion(body)
    choices = completion.choices or []
    if len(choices) != 1 or not choices[0].message:
        raise AttemptFailed("malformed_reply", "The reply does not have exactly one choice with a message.")
    return _join_chunks([completion])


def from_stream(body: bytes) -> ModelTurn:
    payloads = sse.stream_data(body)
    chunks = [_decode_completion(payload) for payload in payloads if payload not in (sse.DONE, b"")]
    if payloads.count(sse.DONE) != 1 or payloads[-1] != sse.DONE:
        raise AttemptFailed(
            "stream_unfinished",
            f"The stream has {len(chunks)} chunks and does not end in one [DONE]. "
            "Look for a worker that died, or a proxy that cuts or rewrites streams.",
        )
    return _join_chunks(chunks)


def model_names(body: bytes) -> list[str]:
    return [model.id for model in _decode(body, _WireModels, "a list of models").data]


def from_response(body: bytes) -> ModelTurn:
    response = _decode(body, _WireResponse, "a Responses API object")

    def text_of(kind: str) -> str:
        return "".join(item.text() for item in response.output if item.type == kind)

    status = (response.incomplete_details or _WireIncomplete()).reason or response.status
    usage = response.usage or _WireResponseUsage()
    return ModelTurn(
        id=response.id or "",
        model=response.model or "",
        content=text_of("message"),
        reasoning=text_of("reasoning"),
        finish_reason=_FINISH_REASONS.get(status, status),
        prompt_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        reasoning_tokens=(usage.output_tokens_details or _WireTokenDetails()).reasoning_tokens,
    )


def _decode_completion(text: bytes) -> _WireCompletion:
    completion = _decode(text, _WireCompletion, "a chat completion")
    if completion.error is not None:
        raise AttemptFailed(
            "server_error", f"The server sent an error with HTTP 200: {quoted(str(completion.error), 200)}."
        )
    return completion


def _join_chunks(chunks: list[_WireCompletion]) -> ModelTurn:
    """A reply that was not streamed counts as a stream of one chunk."""
    choices = [choice for chunk in chunks for choice in chunk.choices or ()]
    messages = [choice.message or choice.delta or _WireMessage() for choice in choices]
    usage = next((chunk.usage for chunk in reversed(chunks) if chunk.usage), _WireUsage())
    return ModelTurn(
        id=next((chunk.id for chunk in chunks if chunk.id), ""),
        model=next((chunk.model for chunk in chunks if chunk.model), ""),
        fingerprint=next((chunk.system_fingerprint for chunk in chunks if chunk.system_fingerprint), ""),
        content="".join(message.content or "" for message in messages),
        reasoning="".join(message.reasoning or message.reasoning_content or "" for message in messages),
        calls=_join_calls(messages),
        finish_reason=next((choice.finish_reason for choice in reversed(choices) if choice.finish_reason), None),
        prompt_tokens=usage.prompt_tokens,
        output_tokens=usage.completion_tokens,
        reasoning_tokens=(usage.completion_tokens_details or usage).reasoning_tokens,
        cached_tokens=(usage.prompt_tokens_details or _WireTokenDetails()).cached_tokens,
    )


def _join_calls(messages: list[_WireMessage]) -> tuple[ToolCall, ...]:
    """A stream sends each call in pieces, which share an index."""
    calls: dict[int, ToolCall] = {}
    for message in messages:
        for place, piece in enumerate(message.tool_calls or ()):
            index = place if piece.index is None else piece.index
            so_far = calls.get(index, ToolCall(id="", name="", arguments=""))
            function = piece.function or _WireFunction()
            calls[index] = ToolCall(
                id=so_far.id or piece.id or "",
                name=so_far.name or function.name or "",
                arguments=so_far.arguments + (function.arguments or ""),
            )
    return tuple(calls.values())
