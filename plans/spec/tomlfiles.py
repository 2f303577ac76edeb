"""Reads a TOML file into a type. A mistake gets its key, and the nearest valid name."""

from __future__ import annotations

import difflib
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import inspect

from markertrace.errors import MarkertraceError
from markertrace.text import shorten

MAX_BYTES = 1 << 20
T = TypeVar("T")


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise MarkertraceError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(content) > MAX_BYTES:
        raise MarkertraceError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB. Check that it is the right file.")
    return content


def parse(content: bytes, kind: type[T], source: object, advice: Mapping[str, str] | None = None) -> T:
    """`advice` is for keys that people will try, and that belong somewhere else."""
    try:
        document = tomllib.loads(content.decode("utf-8-sig"))
        info = inspect.type_info(kind)
        _check_names(document, info, "", {**_homes(info), **(advice or {})})
        return msgspec.convert(document, kind)
    except UnicodeDecodeError:
        raise MarkertraceError(f"{source} is not UTF-8, which TOML requires. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise MarkertraceError(f"{source} is not valid TOML: {error}.") from None
    except (msgspec.ValidationError, ValueError) as error:
        problem, _, key = str(error).replace(" | null", "").partition(" - at `$.")
        problem = re.sub(r"^Object missing required field `(\w+)`", r"`\1` is missing. Add it", problem)
        raise MarkertraceError(
            f"{source}: {key.rstrip('`') + ': ' if key else ''}{problem}{'' if problem[-1:] in '.?' else '.'}"
        ) from None


def nearest(name: str, valid: Iterable[str]) -> str:
    choices = sorted(valid)
    close = difflib.get_close_matches(name.lower(), choices, n=1, cutoff=0.5)
    return f"Did you mean `{close[0]}`?" if close else f"Choose from: {', '.join(choices)}"


def _homes(root: inspect.Type) -> dict[str, str]:
    """For a right name in the wrong table: the outermost tables that have it."""
    tables: dict[str, list[str]] = {}
    for name, table in _keys(root, ""):
        tables.setdefault(name, []).append(table)
    homes = {}
    for name, found in tables.items():
        depth = min(table.count(".") for table in found)
        places = " or ".join(table for table in found if table.count(".") == depth)
        homes[name] = "It belongs at the top, before any table" if "" in found else f"It belongs under {places}"
    return homes


def _keys(kind: inspect.Type, key: str, header: str = "[{}]") -> Iterator[tuple[str, str]]:
    if isinstance(kind, inspect.UnionType):
        for each in kind.types:
            yield from _keys(each, key, header)
    elif isinstance(kind, inspect.ListType):
        yield from _keys(kind.item_type, key, "[[{}]]")
    elif isinstance(kind, inspect.StructType):
        for field in kind.fields:
            yield field.encode_name, key and header.format(key)
            yield from _keys(field.type, f"{key}.{field.encode_name}".lstrip("."))


def _check_names(value: object, kind: inspect.Type, key: str, advice: Mapping[str, str]) -> None:
    if isinstance(kind, inspect.UnionType):
        for each in kind.types:
            _check_names(value, each, key, advice)
    elif isinstance(kind, inspect.ListType) and isinstance(value, list):
        for index, item in enumerate(value):
            _check_names(item, kind.item_type, f"{key}[{index}]", advice)
    elif isinstance(kind, inspect.LiteralType) and value not in kind.values:
        raise ValueError(f"{key} cannot be {shorten(repr(value))}. {nearest(str(value), map(str, kind.values))}")
    elif isinstance(kind, inspect.Metadata):
        pattern = getattr(kind.type, "pattern", None)
        if pattern and isinstance(value, str) and not re.search(pattern, value):
            raise ValueError(f"{key} cannot be {shorten(repr(value))}. Give {(kind.extra or {})['form']}")
    elif isinstance(kind, inspect.StructType) and isinstance(value, dict):
        fields = {field.encode_name: field.type for field in kind.fields}
        for name, item in value.items():
            inner = f"{key}.{name}".lstrip(".")
            if name not in fields:
                raise ValueError(f"there is no key `{shorten(inner)}`. {advice.get(name) or nearest(name, fields)}")
            _check_names(item, fields[name], inner, advice)
