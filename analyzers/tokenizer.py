"""Loads a tokenizer, which is the one thing that the analyzer needs a library for."""

from __future__ import annotations

import os
from typing import Any

from markertrace.errors import MarkertraceError

#: The library cannot report that memory ran out: it ends the process.
MAX_TOKENIZER_BYTES = 48 << 20


def load_tokenizer(place: str | None) -> Any:
    """`place` is a tokenizer.json, a folder that holds one, or a model's name on Hugging Face. None gives None."""
    if not place:
        return None
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise MarkertraceError("--tokenizer needs the tokenizers package. Run: pip install tokenizers") from None
    path = os.path.join(place, "tokenizer.json") if os.path.isdir(place) else place
    if os.path.isfile(path) and os.path.getsize(path) > MAX_TOKENIZER_BYTES:
        limit = f"{MAX_TOKENIZER_BYTES >> 20} MiB"
        raise MarkertraceError(f"{path} is over the limit of {limit} for a tokenizer. Give the model's tokenizer.json.")
    try:
        if _is_a_model_name(place):
            return Tokenizer.from_pretrained(place)
        with open(path, encoding="utf-8-sig") as file:
            return Tokenizer.from_str(file.read(MAX_TOKENIZER_BYTES))
    except Exception as error:  # the library raises nothing narrower
        raise MarkertraceError(
            f"Cannot load a tokenizer from {path}: {error!s:.200}. Give a tokenizer.json, its folder or a model's name."
        ) from None


def _is_a_model_name(place: str) -> bool:
    """Such as Qwen/Qwen3-8B. A mistyped path should be reported, and not looked up online."""
    if os.path.exists(place):
        return False
    return place.count("/") == 1 and not place.startswith((".", "/")) and not place.endswith(".json")
