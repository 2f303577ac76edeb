"""Pure judges of an answer. Each returns, or raises Failed. None of them executes what a model wrote."""

from __future__ import annotations

import ast
import itertools
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

from markertrace.plans.qualification.diffs import apply_diff
from markertrace.plans.qualification.failures import AttemptFailed, quoted
from markertrace.plans.qualification.turns import ModelTurn, ToolCall
from markertrace.strict_json import Malformed, loads
from markertrace.text import shorten

_FENCED = re.compile(r"^```[\w+-]*[ \t]*\n(.*?)^```", re.DOTALL | re.MULTILINE)
_DECORATION = " \t\r\n`*\"'."
_JSON_WHITESPACE = " \t\r\n"
RUN_ON_HINT = "The model's EOS list may lack the token that ends a tool call."


def equals(answer: str, expected: str) -> None:
    """Emphasis, quotes and a full stop around the answer are let pass. Any other word is not."""
    if answer.strip() != expected and answer.strip(_DECORATION) != expected:
        raise AttemptFailed("wrong_answer", f"Expected {quoted(expected)}, and got {quoted(answer.strip())}.")


def contains(answer: str, expected: str) -> None:
    """As a whole word or number, so that neither 117 nor 17.5 passes for 17."""
    starts_a_word = r"(?<!\w)(?<!\d[.,])" if re.match(r"\w", expected) else ""
    ends_a_word = r"(?!\w|[.,]\d)" if re.match(r"\w", expected[-1:]) else ""
    if not re.search(starts_a_word + re.escape(expected) + ends_a_word, answer):
        raise AttemptFailed("wrong_answer", f"Expected {quoted(expected)} somewhere in {quoted(answer.strip())}.")


def matches(answer: str, pattern: str) -> None:
    if not re.fullmatch(pattern, answer.strip(), re.DOTALL):
        raise AttemptFailed("wrong_answer", f"Expected a match of {quoted(pattern)}, and got {quoted(answer.strip())}.")


def strict_json(answer: str, expected: Any) -> None:
    """The whole answer is one JSON value: no prose, no fence, no repeated key, no NaN."""
    try:
        found = _parse_json(answer)
    except Malformed as error:
        raise AttemptFailed("invalid_json", f"The answer is not one JSON value ({error}): {quoted(answer)}.") from error
    if not _json_equal(found, expected):
        raise AttemptFailed("wrong_answer", f"Expected {_short_json(expected)}, and got {_short_json(found)}.")


def tool_call(turn: ModelTurn, name: str, arguments: Mapping[str, Any]) -> ToolCall:
    if not turn.calls:
        raise AttemptFailed(
            "no_tool_call",
            f"Expected a call to {name}, and got the text {quoted(turn.content.strip())}. "
            "If that is a call, check the server's --tool-call-parser.",
        )
    if len(turn.calls) > 1:
        raise AttemptFailed("extra_tool_calls", f"Expected one tool call, and got {len(turn.calls)}. {RUN_ON_HINT}")
    (call,) = turn.calls
    if call.name != name:
        raise AttemptFailed("wrong_tool_call", f"Expected a call to {name}, and got one to {quoted(call.name)}.")
    if not call.id:
        raise AttemptFailed("wrong_tool_call", "The tool call has no id, so no client could return its result.")
    try:
        strict_json(call.arguments, arguments)
    except AttemptFailed as failure:
        raise AttemptFailed("wrong_tool_call", f"The arguments of {name} are wrong. {failure.message}") from None
    return call


def diff_gives(answer: str, path: str, before: str, after: str) -> None:
    patched = apply_diff(_without_fence(answer), path, before)
    pairs = itertools.zip_longest(patched.splitlines(keepends=True), after.splitlines(keepends=True), fillvalue="")
    for number, (found, wanted) in enumerate(pairs, start=1):
        if found != wanted:
            message = f"The diff applies, but leaves line {number} as {quoted(found)}, not {quoted(wanted)}."
            raise AttemptFailed("wrong_answer", message)


def adds_two_numbers(answer: str, name: str) -> None:
    """Judged by its syntax tree: a function of two parameters that returns their sum."""
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(_without_fence(answer).strip())
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise AttemptFailed("invalid_code", f"The answer is not Python ({error}): {quoted(answer.strip())}.") from None
    functions = [node for node in module.body if isinstance(node, ast.FunctionDef) and node.name == name]
    if not (functions and _returns_sum(functions[-1])):
        raise AttemptFailed("wrong_answer", f"Expected {name}(a, b) to return a + b, and got {quoted(answer.strip())}.")


def _returns_sum(function: ast.FunctionDef) -> bool:
    parameters = sorted(parameter.arg for parameter in function.args.args)
    has_docstring = ast.get_docstring(function) is not None
    statements = function.body[1:] if has_docstring else function.body
    match statements:
        case [ast.Return(ast.BinOp(ast.Name(left), ast.Add(), ast.Name(right)))]:
            return sorted((left, right)) == parameters
        case [ast.Assign([ast.Name(total)], ast.BinOp(ast.Name(left), ast.Add(), ast.Name(right))), ast.Return(value)]:
            return isinstance(value, ast.Name) and value.id == total and sorted((left, right)) == parameters
    return False


def _without_fence(answer: str) -> str:
    fenced = _FENCED.search(answer)
    return fenced[1] if fenced else answer


def _parse_json(answer: str) -> Any:
    text = answer.strip(_JSON_WHITESPACE)
    if not text:
        raise Malformed("it is empty")
    if text != text.strip():  # the parser would let such a character pass
        raise Malformed("it has white space around it that JSON does not allow")
    return loads(text.encode(errors="replace"))


def _json_equal(found: Any, expected: Any) -> bool:
    """Equality as JSON has it. Python holds True equal to 1, and JSON does not."""
    if isinstance(expected, dict) and isinstance(found, dict):
        return found.keys() == expected.keys() and all(_json_equal(found[key], expected[key]) for key in expected)
    if isinstance(expected, list) and isinstance(found, list):
        return len(found) == len(expected) and all(map(_json_equal, found, expected))
    return isinstance(found, bool) == isinstance(expected, bool) and bool(found == expected)


def _short_json(value: Any) -> str:
    return shorten(json.dumps(value), 80)
