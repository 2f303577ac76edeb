"""JSON with no duplicate keys, no NaN and no deep nesting, and typed access to its fields."""

from __future__ import annotations

import json
from array import array
from collections import Counter
from collections.abc import Iterator
from typing import Any

try:
    import orjson
except ImportError:  # the results are the same without it, only slower
    orjson = None  # type: ignore[assignment]

MAX_DEPTH = 64


class Malformed(ValueError):
    """Says what is wrong. The caller adds where."""


class CutShort(Malformed):
    def __init__(self) -> None:
        super().__init__("its JSON is cut short")


class TooDeep(Malformed):
    def __init__(self) -> None:
        super().__init__(f"its JSON nests deeper than the limit of {MAX_DEPTH}")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        counts = Counter(key for key, _ in pairs)
        repeated = min(key for key, count in counts.items() if count > 1)
        raise Malformed(f"the JSON key {repeated!r:.60} is a duplicate")
    return value


def _constant(name: str) -> None:
    raise Malformed(f"{name} is not JSON")


_decoder = json.JSONDecoder(object_pairs_hook=_object, parse_constant=_constant)


def loads(text: bytes) -> Any:
    if orjson and b"\\u003" not in text:
        try:
            value = orjson.loads(text)
            # orjson keeps the last of two equal keys. The one that it drops takes a colon with it.
            if orjson.dumps(value).count(b":") == text.count(b":"):
                return _shallow(value, text.count(b"[") + text.count(b"{"))
        except (orjson.JSONDecodeError, orjson.JSONEncodeError):
            pass
    values = load_each(text)
    value = next(values, None)
    for _ in values:
        raise Malformed("more JSON follows the first value")
    return value


def loads_plain(text: bytes) -> Any:
    """For text whose outline the caller has checked."""
    try:
        return orjson.loads(text) if orjson else json.loads(text)
    except ValueError:
        raise Malformed("it is not valid JSON") from None


def is_json(text: str) -> bool:
    """By the grammar alone, whichever parser is installed: a number may have any size, and NaN is no number."""
    try:
        json.loads(text, parse_int=str, parse_constant=int)
    except (ValueError, RecursionError):
        return False
    return True


def load_each(text: bytes) -> Iterator[Any]:
    """Each of the JSON values that follow one another in `text`."""
    source, at = text.decode(errors="replace").strip(), 0
    while at < len(source):
        value, at = _value_at(source, at)
        yield value


def load_members(text: bytes) -> Iterator[Any]:
    """Each member of the list that `text` is, with only one in memory at a time."""
    source, at = text.decode(errors="replace"), 0
    separator = "["
    while source.startswith(separator, at):
        value, at = _value_at(source, _after_space(source, at + 1))
        yield value
        separator = ","
    if at == len(source):
        raise CutShort
    require(source[at:].strip() == "]", "it is not one JSON list")


def is_one_list(text: bytes) -> bool:
    """Whether `load_members` will get to the end. A list that is cut short raises CutShort."""
    try:
        for _ in load_members(text):
            pass
    except CutShort:
        raise
    except Malformed:
        return False
    return True


def _value_at(source: str, at: int) -> tuple[Any, int]:
    """The value that starts there, and where the next thing does."""
    try:
        value, end = _decoder.raw_decode(source, at)
    except RecursionError:
        raise TooDeep from None
    except json.JSONDecodeError as error:
        if error.pos >= len(source) or error.msg.startswith("Unterminated"):
            raise CutShort from None
        where = f"line {error.lineno}, " if error.lineno > 1 else ""
        raise Malformed(f"its JSON is not valid ({error.msg}: {where}column {error.colno})") from None
    except Malformed:
        raise
    except ValueError:
        raise Malformed("it holds a number with too many digits") from None
    return _shallow(value, source.count("[", at, end) + source.count("{", at, end)), _after_space(source, end)


def _after_space(source: str, at: int) -> int:
    end: int = json.decoder.WHITESPACE.match(source, at).end()  # type: ignore[attr-defined]
    return end


def _shallow(value: Any, brackets: int) -> Any:
    level = [value] if brackets > MAX_DEPTH else []
    for _ in range(MAX_DEPTH):
        if not level:
            return value
        members = (v.values() if type(v) is dict else v for v in level if type(v) in (dict, list))
        level = [member for group in members for member in group if type(member) in (dict, list)]
    if level:
        raise TooDeep
    return value


_NAMES = {int: "an integer", str: "a string", bool: "true or false", list: "a list", dict: "an object"}
_INTEGER_LIMIT = 1 << 63  # orjson reads larger ones as floats


def field(record: Any, key: str, kind: type, *others: type) -> Any:
    """`record[key]`, which must be of exactly one of these types: true is not 1, and neither is 1.0."""
    if type(record) is not dict:
        raise Malformed(f"an object with {key} was expected")
    value = record.get(key)
    if type(value) is kind or type(value) in others:
        if type(value) is not int or abs(value) < _INTEGER_LIMIT:
            return value
    elif key not in record:
        raise Malformed(f"{key} is missing")
    raise Malformed(f"{key} is not {_NAMES.get(kind, 'a number')}")


def optional(record: Any, key: str, *kinds: type) -> Any:
    return field(record, key, *kinds, type(None))


def integers(value: Any, name: str, count: int | None = None, typecode: str = "i") -> list[int]:
    try:
        if type(value) is list and count in (None, len(value)) and set(map(type, value)) <= {int}:
            array(typecode, value)
            return value
    except OverflowError:
        pass
    raise Malformed(f"{name} is not a list of {f'{count} ' if count else ''}integers in range")


def token_ids(record: Any, key: str) -> list[int]:
    return integers(field(record, key, list), key, typecode="I")


def strings(record: Any, key: str) -> list[str]:
    words: list[str] = field(record, key, list)
    require(all(type(word) is str for word in words), f"{key} is not a list of strings")
    return words


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Malformed(problem)
