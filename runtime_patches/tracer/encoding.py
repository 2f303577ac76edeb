"""Compact ASCII JSON: by orjson where vLLM brought it, and otherwise by the standard library."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

try:
    import orjson
except ImportError:
    orjson = None  # type: ignore[assignment]

_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)
_TOKEN_TYPE = np.dtype(np.int32)


def encode(value: Any) -> bytes:
    if orjson is None:
        return _encode_slowly(value)
    try:
        text = orjson.dumps(value)
    except TypeError:  # an integer beyond 64 bits, or a lone surrogate
        return _encode_slowly(value)
    return text if text.isascii() else _encode_slowly(value)


def encode_tokens(packed: bytes) -> bytes:
    """A JSON list of the int32 values in `packed`."""
    tokens = np.frombuffer(packed, _TOKEN_TYPE)
    if orjson is None:
        return _encode_slowly(tokens.tolist())
    return orjson.dumps(tokens, option=orjson.OPT_SERIALIZE_NUMPY)


def _encode_slowly(value: Any) -> bytes:
    return _ENCODER.encode(value).encode()
