"""A case is a conversation and its one right answer. Ours and users' own have the same form."""

from __future__ import annotations

import json
import re
from typing import Annotated, Any, Literal

import msgspec

from markertrace.plans.qualification import judges
from markertrace.plans.qualification.turns import Turn

Text = Annotated[str, msgspec.Meta(min_length=1)]
Message = dict[str, Any]
_ANSWERS = ("equals", "contains", "pattern", "json", "tool", "diff")
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


class Earlier(msgspec.Struct, frozen=True):
    role: Literal["system", "user", "assistant"]
    content: Text


class Tool(msgspec.Struct, frozen=True):
    """The tool on offer, and the arguments that it must be called with."""

    name: Text
    arguments: dict[str, Any]
    description: str = ""
    parameters: dict[str, Any] | None = None  # a JSON schema; by default, made from the arguments' types

    def offer(self) -> dict[str, Any]:
        properties = {key: {"type": _JSON_TYPES[type(value)]} for key, value in self.arguments.items()}
        parameters = self.parameters or {"type": "object", "properties": properties, "required": list(properties)}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


class Diff(msgspec.Struct, frozen=True):
    path: Text
    before: str
    after: str


class Case(msgspec.Struct, frozen=True):
    name: Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9_-]{0,39}\Z")]
    prompt: Text
    earlier: list[Earlier] = []
    equals: Text | None = None
    contains: Text | None = None
    pattern: Text | None = None
    json: dict[str, Any] | list[Any] | None = None
    tool: Tool | None = None
    diff: Diff | None = None

    def __post_init__(self) -> None:
        if sum(getattr(self, key) is not None for key in _ANSWERS) != 1:
            raise ValueError(f"the case {self.name} needs exactly one of {', '.join(_ANSWERS)}")
        try:
            re.compile(self.pattern or "")
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"the pattern of {self.name} is not a regular expression ({error})") from None
        try:
            json.dumps([self.json, self.tool and [self.tool.arguments, self.tool.parameters]], allow_nan=False)
        except (TypeError, ValueError):
            raise ValueError(f"{self.name} has a date, nan or inf, which JSON cannot hold; put it in quotes") from None

    def messages(self) -> list[Message]:
        file = f"\n\n{self.diff.path}:\n```\n{self.diff.before}```" if self.diff else ""
        return [*(msgspec.structs.asdict(message) for message in self.earlier), user(self.prompt + file)]

    def request(self) -> dict[str, Any]:
        # "auto" leaves the model free. A required call is made by a grammar, which also supplies the stop.
        tools = {"tools": [self.tool.offer()], "tool_choice": "auto"} if self.tool else {}
        return {"messages": self.messages(), **tools}

    def judge(self, turn: Turn) -> None:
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


def user(content: str) -> Message:
    return {"role": "user", "content": content}
