"""Reads the body of a real chat request, as a client sent it."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from markertrace import strict_json
from markertrace.errors import MarkertraceError
from markertrace.files import indented_json, read_limited
from markertrace.plans.spec.settings import require_sendable
from markertrace.text import shorten

_ONLY_CHAT = "Give the body of a request to /v1/chat/completions"


def read(name: str, folder: Path) -> bytes:
    """The JSON of a file in the plan's folder, in one layout whatever the file's encoding and line ends."""
    path = _file_within(folder, name)
    content = read_limited(path)
    try:
        body = parse(content.decode(json.detect_encoding(content)))
        validate(body)
    except UnicodeDecodeError:
        raise MarkertraceError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise MarkertraceError(f"{path}: {error}.") from None
    return indented_json(body)


def parse(text: str) -> dict[str, Any]:
    try:
        body = strict_json.loads(text.encode())
    except strict_json.Malformed as error:
        raise ValueError(f"the request cannot be read: {error}. {_ONLY_CHAT}") from None
    if not isinstance(body, dict):
        raise ValueError(f"the request is not a JSON object. {_ONLY_CHAT}")
    return body


def validate(body: dict[str, Any]) -> None:
    """Only what would otherwise go wrong without a word. The server checks the rest."""
    messages = body.get("messages")
    if not messages or not isinstance(messages, list):
        raise ValueError(f"the request has no list of `messages`. {_ONLY_CHAT}")
    for index, message in enumerate(messages):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise ValueError(f'messages[{index}] has no `role`. Give one, such as "user"')
    choices = body.get("n")
    if choices is not None and (type(choices) is not int or choices < 1):
        raise ValueError(f"`n` is {shorten(json.dumps(choices))}. Give a whole number from 1")
    if "system" in body:
        raise ValueError("the chat route ignores `system`, which /v1/messages takes. Make it the first message")
    if body.get("include_reasoning") is False and _has_a_grammar(body):
        raise ValueError(
            'a run must ask for the reasoning, and vLLM applies a grammar differently with "include_reasoning": false. '
            "Remove that member, or send the request yourself and look it up with `markertrace show`"
        )
    require_sendable(body)


def _has_a_grammar(body: dict[str, Any]) -> bool:
    requires_a_call = body.get("tool_choice") not in (None, "none", "auto")
    has_a_format = body.get("response_format") not in (None, {"type": "text"})
    return requires_a_call or has_a_format or bool(body.get("structured_outputs"))


def _file_within(folder: Path, name: str) -> Path:
    """A plan may be a stranger's, and what it names is sent to a server and put into a bundle."""
    path = folder / name
    if "\0" in name or not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):
        raise MarkertraceError(f"The request {shorten(name)} is outside its plan's folder. Copy it beside the plan.")
    if not os.path.isfile(path):
        raise MarkertraceError(f"There is no file {shorten(str(path))}. Give a request's path from its plan's folder.")
    return path
