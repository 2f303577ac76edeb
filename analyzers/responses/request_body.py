"""Reads what findings need from one request's body: for chat, completions, generate, Responses or Messages."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from markertrace.analyzers.facts.request import Asked, SentRequest
from markertrace.analyzers.responses.fields import joined_text, objects_in, text_in
from markertrace.format.bodies import SHAPING_NAMES
from markertrace.format.families import MARKER_TEXTS
from markertrace.format.records import LARGEST_BUDGET
from markertrace.strict_json import require

_PROMPT_KEYS = ("messages", "prompt", "input", "token_ids")
#: vLLM's name, and those of other servers and APIs, which vLLM ignores without a word.
_BUDGET_NAME = re.compile(
    r"(?i)(?:^|\.)(?:(?:max_?)?(?:thinking|reasoning)_?(?:token_?)?(?:budget|tokens)(?:_?tokens)?"
    r"|budget_tokens|reasoning\.max_tokens)$"
)
#: vLLM checks the type only at the top level, so elsewhere 32.0 and "32" go through as well.
_WHOLE_NUMBER = re.compile(r"([0-9]{1,18})(\.0)?")
_SWITCH_NAME = re.compile(r"(?i)(?:^|\.)(?:enable_?thinking|thinking|think|reasoning\.enabled)$")
_EFFORT_NAME = re.compile(r"(?:^|\.)reasoning[._]effort$")
_FORMAT_TYPE_NAME = re.compile(r"(?:^|\.)((?:response_format|output_format|format)\.type)$")
_SCHEMA_NAME = re.compile(r"(?:^|\.)(?:structured_outputs\.json(?:_object)?|guided_json)$")
#: These hold the user's own schemas, where any name may stand.
_SCHEMAS = ("tools", "json_schema", "schema", "json", "guided_json")


def read_request(value: Any) -> SentRequest:
    """`value` is a body, or a batch file's line around one."""
    require(type(value) is dict, "it is not a JSON object")
    in_batch = type(value.get("body")) is dict and type(value.get("custom_id")) is str
    body = value["body"] if in_batch else value
    require(any(key in body for key in _PROMPT_KEYS), "it has no messages, prompt or input")
    settings = list(_settings(body, ""))
    sampling = body["sampling_params"] if type(body.get("sampling_params")) is dict else body
    stop_token_ids = sampling.get("stop_token_ids")
    return SentRequest(
        custom_id=value["custom_id"] if in_batch else None,
        budgets=[budget for path, setting in settings if (budget := _budget(path, setting))],
        thinking_switches=[switch for path, setting in settings if (switch := _thinking_switch(path, setting))],
        json_fields=[path.removesuffix(".type") for path, setting in settings if _asks_for_json(path, setting)],
        stop_token_ids=[each for each in stop_token_ids if type(each) is int] if type(stop_token_ids) is list else (),
        has_stop_strings=bool(sampling.get("stop") or body.get("stop_sequences")),
        ignore_eos=bool(sampling.get("ignore_eos")),
        shaping=[name for key, name in SHAPING_NAMES.items() if sampling.get(key)],
        echo=bool(body.get("echo")),
        is_prefilled=bool(body.get("continue_final_message")),
        prefills_reasoning=_ends_within_reasoning(body),
        hides_reasoning=body.get("include_reasoning") is False,
    )


def _ends_within_reasoning(body: dict[str, Any]) -> bool:
    messages = objects_in(body, "messages")
    if not (messages and body.get("continue_final_message")):
        return False
    last = messages[-1]
    content = text_in(last, "content") or joined_text(objects_in(last, "content"), "text")
    if not content:
        return bool(last.get("reasoning") or last.get("reasoning_content"))
    return any(content.rfind(opening) > content.rfind(close) for opening, close in MARKER_TEXTS)


def _settings(members: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Each value with the path of its key, through nested objects."""
    for key, value in members.items():
        if type(value) is dict and key not in _SCHEMAS:
            yield from _settings(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _budget(path: str, value: Any) -> Asked[int] | None:
    if _BUDGET_NAME.search(path) and (number := _WHOLE_NUMBER.fullmatch(str(value))):
        return Asked(min(int(number[1]), LARGEST_BUDGET), path)
    return None


def _thinking_switch(path: str, value: Any) -> Asked[bool] | None:
    if _SWITCH_NAME.search(path) and type(value) is bool:
        return Asked(value, path)
    if path.endswith("thinking.type") and value in ("enabled", "disabled"):
        return Asked(value == "enabled", path)
    if _EFFORT_NAME.search(path) and value == "none":
        return Asked(False, path)
    return None


def _asks_for_json(path: str, value: Any) -> bool:
    if _FORMAT_TYPE_NAME.search(path):
        return value in ("json_object", "json_schema")
    return _SCHEMA_NAME.search(path) is not None and value not in (None, False)
