"""Lenient access to the fields that servers fill in differently. None of them can make a response malformed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

Json = dict[str, Any]


def text_in(value: Json, key: str) -> str:
    text = value.get(key)
    return text if type(text) is str else ""


def count_in(value: Json, key: str) -> int | None:
    count = value.get(key)
    return count if type(count) is int and count >= 0 else None


def object_in(value: Json, key: str) -> Json:
    member = value.get(key)
    return member if type(member) is dict else {}


def objects_in(value: Json, key: str) -> list[Json]:
    members = value.get(key)
    return [member for member in members if type(member) is dict] if type(members) is list else []


def joined_text(parts: Iterable[Json], *keys: str) -> str:
    """The text of content parts or blocks, each of which holds its own under one of `keys`."""
    return "".join(text_in(part, key) for part in parts for key in keys)


def without_nulls(value: Json) -> Json:
    return {key: member for key, member in value.items() if member is not None}
