"""The routes whose bodies hold `choices`: chat, completions and /inference/v1/generate.

Other OpenAI-compatible servers write the same bodies, with other names for a few fields.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from markertrace import strict_json
from markertrace.analyzers.facts.client import Choice, Route, Stated, Usage
from markertrace.analyzers.responses.errors import ApiError, error_in
from markertrace.analyzers.responses.fields import Json, count_in, joined_text, object_in, objects_in, text_in
from markertrace.strict_json import optional, require, token_ids

#: OpenRouter's and DeepSeek's words for an output that the server gave up on.
_FAILED_ENDINGS = ("error", "insufficient_system_resource")
_ONCE_FOR_A_RESPONSE = ("id", "request_id", "prompt_token_ids", "usage")
_ONCE_FOR_A_CHOICE = ("prompt_token_ids", "finish_reason", "stop_reason", "matched_stop", "error")


def id_of(value: Any) -> str | None:
    """A response's or a chunk's id. /inference/v1/generate calls it `request_id`."""
    return optional(value, "id", str) or text_in(value, "request_id") or None


def route_of(response: Json) -> Route | None:
    """None if it has no choices to tell by."""
    entries = objects_in(response, "choices")
    if not entries:
        return None
    if text_in(response, "request_id") and not response.get("id"):
        return Route.GENERATE
    if entries[0].get("message") is not None:
        return Route.CHAT
    return Route.COMPLETIONS if "text" in entries[0] else Route.GENERATE


def error_in_choices(response: Json) -> ApiError | None:
    """Some servers report a failure in the choice that it ended. One that kept its token ids can still be judged."""
    for entry in objects_in(response, "choices"):
        if entry.get("token_ids") is not None:
            continue
        if error := error_in(entry):
            return error._replace(server_failed=True)
        if entry.get("finish_reason") in _FAILED_ENDINGS:
            return ApiError(f"its finish_reason is {entry['finish_reason']}", server_failed=True)
    return None


def read_choices(response: Json, where: str) -> list[Choice]:
    route = route_of(response)
    choices = [_choice(response, entry, where, route) for entry in response["choices"]]
    require(len({choice.number for choice in choices}) == len(choices), "two choices have the same index")
    usage = optional(response, "usage", dict) or {}
    stated = optional(usage, "completion_tokens", int)
    both_counts = None
    if stated is not None and all(choice.is_whole for choice in choices):
        both_counts = Usage(stated, returned=sum(len(choice.tokens) for choice in choices))
    for choice in choices:
        choice.usage = both_counts
        choice.stated = _stated(usage, choice)
    return choices


def _choice(response: Json, entry: Any, where: str, route: Route | None) -> Choice:
    message = optional(entry, "message", dict) or {}
    # A completion has a prompt for each choice. The other routes have one for the response.
    prompt_holder = response if entry.get("prompt_token_ids") is None else entry
    has_token_ids = entry.get("token_ids") is not None
    has_prompt_token_ids = prompt_holder.get("prompt_token_ids") is not None
    return Choice(
        source=where,
        id=id_of(response),
        number=strict_json.field(entry, "index", int),
        siblings=len(response["choices"]),
        route=route,
        tokens=token_ids(entry, "token_ids") if has_token_ids else [],
        prompt=token_ids(prompt_holder, "prompt_token_ids") if has_prompt_token_ids else [],
        has_token_ids=has_token_ids,
        has_prompt_token_ids=has_prompt_token_ids,
        finish_reason=optional(entry, "finish_reason", str),
        stop_reason=_stop_reason(entry),
        content=_content(message) or text_in(entry, "text"),
        reasoning=_reasoning(message),
        has_tool_calls=_has_tool_calls(message),
    )


def _stop_reason(entry: Json) -> int | str | None:
    if "stop_reason" not in entry and type(entry.get("matched_stop")) in (int, str):  # SGLang's name for it
        entry = {"stop_reason": entry["matched_stop"]}
    reason: int | str | None = optional(entry, "stop_reason", int, str)
    return reason


def _content(message: Json) -> str:
    parts = objects_in(message, "content")
    return text_in(message, "content") or joined_text(parts, "text") or text_in(message, "refusal")


def _reasoning(message: Json) -> str:
    details = objects_in(message, "reasoning_details")  # OpenRouter's
    thoughts = [each for part in objects_in(message, "content") for each in objects_in(part, "thinking")]  # Mistral's
    text = text_in(message, "reasoning") or text_in(message, "reasoning_content")
    return text or joined_text([*details, *thoughts], "text", "summary")


def _has_tool_calls(message: Json) -> bool:
    return bool(message.get("tool_calls") or message.get("function_call"))


def _stated(usage: Json, choice: Choice) -> Stated:
    is_only_choice = choice.siblings == 1 and choice.number == 0
    may_have_several_prompts = choice.route == Route.COMPLETIONS and not is_only_choice
    prompt_tokens = None if may_have_several_prompts else count_in(usage, "prompt_tokens")
    if not is_only_choice or choice.finish_reason is None:
        return Stated(prompt_tokens)
    reasoning_tokens = count_in(object_in(usage, "completion_tokens_details"), "reasoning_tokens")
    if reasoning_tokens is None:
        reasoning_tokens = count_in(usage, "reasoning_tokens") or None  # SGLang's, which is 0 if it was not counted
    return Stated(prompt_tokens, count_in(usage, "completion_tokens"), reasoning_tokens)


@dataclass
class _StreamedChoice:
    """One choice so far. Its text stays in pieces until the end, as adding to a string would take quadratic time."""

    entry: Json
    content: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    has_tool_calls: bool = False

    @property
    def is_finished(self) -> bool:
        return "finish_reason" in self.entry

    def add(self, part: Json) -> None:
        if part.get("token_ids") is not None:
            self.entry.setdefault("token_ids", []).extend(strict_json.field(part, "token_ids", list))
        _copy_present(_ONCE_FOR_A_CHOICE, part, self.entry)
        if part.get("text") is not None:
            self.text.append(text_in(part, "text"))
        delta = optional(part, "delta", dict)
        if delta is not None:
            self.content.append(_content(delta))
            self.reasoning.append(_reasoning(delta))
            self.has_tool_calls |= _has_tool_calls(delta)

    def joined(self) -> Json:
        entry = dict(self.entry)
        if self.text:
            entry["text"] = "".join(self.text)
        if self.content:
            texts = {"content": "".join(self.content), "reasoning": "".join(self.reasoning)}
            entry["message"] = texts | {"tool_calls": self.has_tool_calls}
        return entry


class ChunkStream:
    """Joins chunks into the body that the same request would have had unstreamed."""

    def __init__(self) -> None:
        self._response: Json = {}
        self._choices: dict[int, _StreamedChoice] = {}
        self._unfinished: set[int] = set()

    @property
    def is_finished(self) -> bool:
        return bool(self._choices) and not self._unfinished

    def takes(self, event: Json) -> bool:
        """False if the chunk gives more output for a choice that has ended, as when a second request has this id."""
        if not self.is_finished:
            return True
        parts = [part for part in objects_in(event, "choices") if count_in(part, "index") in self._choices]
        return not any(event.get("prompt_token_ids") or _has_output(part) for part in parts)

    def add(self, event: Json) -> None:
        _copy_present(_ONCE_FOR_A_RESPONSE, event, self._response)
        for part in optional(event, "choices", list) or ():
            number = strict_json.field(part, "index", int)
            if number not in self._choices:
                self._choices[number] = _StreamedChoice({"index": number})
                self._unfinished.add(number)
            self._choices[number].add(part)
            if self._choices[number].is_finished:
                self._unfinished.discard(number)

    def body(self) -> Json:
        return self._response | {"choices": [self._choices[number].joined() for number in sorted(self._choices)]}


def _has_output(part: Json) -> bool:
    delta = object_in(part, "delta")
    return bool(part.get("token_ids") or part.get("text") or _content(delta) or _reasoning(delta))


def _copy_present(keys: tuple[str, ...], source: Json, target: Json) -> None:
    for key in keys:
        if source.get(key) not in (None, ""):  # some servers write "" until there is a finish_reason
            target[key] = source[key]
