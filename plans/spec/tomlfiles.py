"""Reads a TOML file into a type. A mistake gets its key, and the nearest valid name."""

from __future__ import annotations

import difflib
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from markertrace.errors import MarkertraceError
from markertrace.files import read_limited
from markertrace.text import shorten

MAX_BYTES = 1 << 20
#: The header of the keys that stand before any table.
_TOP_LEVEL = ""
#: The key of the advice for a list that stands where one value belongs.
A_LIST = "[]"
T = TypeVar("T")


def read_bytes(path: Path) -> bytes:
    return read_limited(path, MAX_BYTES)


def parse(content: bytes, kind: type[T], source: object, advice: Mapping[str, str] | None = None) -> T:
    """`source` names the file in errors. `advice` is for keys that people will try, and that belong in no table."""
    schema = inspect.type_info(kind)
    all_advice = {**_advice_for_misplaced_keys(schema), **(advice or {})}
    try:
        document = tomllib.loads(content.decode("utf-8-sig"))
        _check_value(document, schema, "", all_advice)
        return msgspec.convert(document, kind)
    except UnicodeDecodeError:
        raise MarkertraceError(f"{source} is not UTF-8, which TOML requires. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise MarkertraceError(f"{source} is not valid TOML: {error}.") from None
    except (msgspec.ValidationError, ValueError) as error:
        raise MarkertraceError(f"{source}: {_reworded(error)}") from None


def suggestion(name: str, valid: Iterable[str], cutoff: float = 0.5) -> str:
    """A sentence that offers the valid name nearest to `name`, or else all of them."""
    choices = sorted(valid)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1, cutoff=cutoff)
    return f"Did you mean `{nearest[0]}`?" if nearest else f"Choose from: {', '.join(choices)}"


def _reworded(error: Exception) -> str:
    """Turns msgspec's "Expected `int | null` - at `$.a.b`" into "a.b: Expected `int`.", as TOML has no null."""
    problem, _, location = str(error).replace(" | null", "").partition(" - at `$.")
    problem = re.sub(r"^Object missing required field `(\w+)`", r"`\1` is missing. Add it", problem)
    problem = re.sub(r"^(Expected `str`, got `(?:int|float|bool)`)$", r"\1. Put it in quotes", problem)
    if not problem.endswith((".", "?")):
        problem += "."
    return f"{location.rstrip('`')}: {problem}" if location else problem


def _advice_for_misplaced_keys(schema: inspect.Type) -> dict[str, str]:
    """For a right name in the wrong table: a sentence that gives the outermost tables that have it."""
    headers_by_name = defaultdict(list)
    for name, header in _names_with_headers(schema, ""):
        headers_by_name[name].append(header)
    advice = {}
    for name, headers in headers_by_name.items():
        if _TOP_LEVEL in headers:
            advice[name] = "It belongs at the top, before any table"
            continue
        min_depth = min(header.count(".") for header in headers)
        outermost = [header for header in headers if header.count(".") == min_depth]
        advice[name] = f"It belongs under {' or '.join(outermost)}"
    return advice


def _names_with_headers(schema: inspect.Type, key: str, in_list: bool = False) -> Iterator[tuple[str, str]]:
    """Every name under `key`, with the header of its table: ("tp", "[candidate]") or ("prompt", "[[cases]]")."""
    if isinstance(schema, inspect.UnionType):
        for option in schema.types:
            yield from _names_with_headers(option, key, in_list)
    elif isinstance(schema, inspect.ListType):
        yield from _names_with_headers(schema.item_type, key, in_list=True)
    elif isinstance(schema, inspect.StructType):
        header = f"[[{key}]]" if in_list else f"[{key}]"
        for field in schema.fields:
            yield field.encode_name, header if key else _TOP_LEVEL
            yield from _names_with_headers(field.type, _dotted(key, field.encode_name))


def _check_value(value: object, schema: inspect.Type, key: str, advice: Mapping[str, str]) -> None:
    """Raise ValueError for the mistakes that msgspec would explain poorly: unknown keys, choices and patterns."""
    if isinstance(schema, inspect.UnionType):
        for option in schema.types:
            _check_value(value, option, key, advice)
    elif isinstance(schema, inspect.ListType) and isinstance(value, list):
        for index, item in enumerate(value):
            _check_value(item, schema.item_type, f"{key}[{index}]", advice)
    elif isinstance(schema, inspect.StructType) and isinstance(value, dict):
        _check_table(value, schema, key, advice)
    elif isinstance(schema, inspect.LiteralType) and value not in schema.values:
        raise ValueError(f"{key} cannot be {shorten(repr(value))}. {suggestion(str(value), map(str, schema.values))}")
    elif isinstance(schema, inspect.Metadata) and isinstance(value, str):
        _check_pattern(value, schema, key)


def _check_table(table: dict[str, Any], schema: inspect.StructType, key: str, advice: Mapping[str, str]) -> None:
    fields = {field.encode_name: field.type for field in schema.fields}
    for name, value in table.items():
        place = _dotted(key, name)
        if name not in fields:
            way_out = advice.get(place) or advice.get(name) or suggestion(name, fields)
            raise ValueError(f"there is no key `{shorten(place)}`. {way_out}")
        if A_LIST in advice:
            _check_shape(value, fields[name], place, advice)
        _check_value(value, fields[name], place, advice)


def _check_shape(value: object, schema: inspect.Type, key: str, advice: Mapping[str, str]) -> None:
    options = schema.types if isinstance(schema, inspect.UnionType) else [schema]
    takes_a_list = any(isinstance(option, inspect.ListType) for option in options)
    if isinstance(value, list) and not takes_a_list:
        raise ValueError(f"{key} takes one value. {advice.get(key, advice[A_LIST])}")
    takes_only_a_list = all(isinstance(option, inspect.ListType | inspect.NoneType) for option in options)
    if takes_only_a_list and not isinstance(value, list | dict):
        raise ValueError(f"{key} takes a list. {advice.get(key, 'Put its values in square brackets')}")


def _check_pattern(text: str, schema: inspect.Metadata, key: str) -> None:
    """A type says its pattern in words with `Meta(extra={"form": ...})`."""
    pattern = getattr(schema.type, "pattern", None)
    if pattern and schema.extra and not re.search(pattern, text):
        raise ValueError(f"{key} cannot be {shorten(repr(text))}. Give {schema.extra['form']}")


def _dotted(key: str, name: str) -> str:
    return f"{key}.{name}" if key else name
