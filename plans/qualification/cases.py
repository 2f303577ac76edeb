"""A case is a conversation and its one right answer. Ours and users' own have the same form."""

from __future__ import annotations

import json
import re
from typing import Annotated, Any, Literal

import msgspec

from markertrace.plans.api.client import JsonObject
from markertrace.plans.qualification import judges
from markertrace.plans.qualification.turns import ModelTurn

Text = Annotated[str, msgspec.Meta(min_length=1)]
_ANSWER_KEYS = ("equals", "contains", "pattern", "json", "tool", "diff")
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


class EarlierMessage(msgspec.Struct, frozen=True):
    role: Literal["system", "user", "assistant"]
    content: Text


class Tool(msgspec.Struct, frozen=True):
    """The tool on offer, and the arguments that it must be called with."""

    name: Text
    arguments: dict[str, Any]
    description: str = ""
    parameters: dict[str, Any] | None = None  # a JSON schema; by default, made from the arguments' types

    def declaration(self) -> JsonObject:
        properties = {key: {"type": _JSON_TYPES[type(value)]} for key, value in self.arguments.items()}
        parameters = self.parameters or {"type": "object", "properties": properties, "required": list(properties)}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


class ExpectedEdit(msgspec.Struct, frozen=True):
    """A file that the model is shown, and what its diff must turn that into."""

    path: Text
    before: str
    after: str


class GateCase(msgspec.Struct, frozen=True):
    name: Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9_-]{0,39}\Z")]
    prompt: Text
    earlier: list[EarlierMessage] = []
    equals: Text | None = None
    contains: Text | None = None
    pattern: Text | None = None
    json: dict[str, Any] | list[Any] | None = None
    tool: Tool | None = None
    diff: ExpectedEdit | None = None

    def __post_init__(self) -> None:
        answers = [key for key in _ANSWER_KEYS if getattr(self, key) is not None]
        if len(answers) != 1:
            raise ValueError(f"the case {self.name} needs exactly one of {', '.join(_ANSWER_KEYS)}")
        try:
            re.compile(self.pattern or "")
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"the pattern of {self.name} is not a regular expression ({error})") from None
        tool_values = [self.tool.arguments, self.tool.parameters] if self.tool else []
        try:
            json.dumps([self.json, *tool_values], allow_nan=False)
        except (TypeError, ValueError):
            raise ValueError(f"{self.name} has a date, nan or inf, which JSON cannot hold; put it in quotes") from None

    def messages(self) -> list[JsonObject]:
        prompt = self.prompt
        if self.diff:
            prompt += f"\n\n{self.diff.path}:\n```\n{self.diff.before}```"
        earlier = [msgspec.structs.asdict(message) for message in self.earlier]
        return [*earlier, user_message(prompt)]

    def request(self) -> JsonObject:
        request: JsonObject = {"messages": self.messages()}
        if self.tool:
            request["tools"] = [self.tool.declaration()]
            # This leaves the model free. A required call is made by a grammar, which also supplies the stop.
            request["tool_choice"] = "auto"
        return request

    def judge(self, turn: ModelTurn) -> None:
        if self.tool:
            judges.tool_call(turn, self.tool.name, self.tool.arguments)
        elif self.diff:
            judges.diff_gives(turn.content, self.diff.path, self.diff.before, self.diff.after)
        elif self.equals:
            judges.equals(turn.content, self.equals)
        elif self.contains:
            judges.contains(turn.content, self.contains)
        elif self.pattern:
            judges.matches(turn.content, self.pattern)
        else:
            judges.strict_json(turn.content, self.json)


def user_message(content: str) -> JsonObject:
    return {"role": "user", "content": content}
