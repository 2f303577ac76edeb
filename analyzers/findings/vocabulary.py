"""Turn and tool-call ids, and token text: from a tokenizer, the trace's header or a family's preset."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from markertrace.analyzers.model import ServerStart
from markertrace.errors import MarkertraceError
from markertrace.format.roles import SPELLINGS, roles_in

Roles = Mapping[str, Sequence[int]]


def _roles(*ids: Sequence[int]) -> Roles:
    return dict(zip(SPELLINGS, ids, strict=True))


#: Family -> an id in its open marker -> turn starts, turn ends, tool-call starts, tool-call ends.
FAMILIES: Mapping[str, Mapping[int, Roles]] = {
    "qwen3": {151667: _roles([151644], [151643, 151645], [151657], [151658])},
    "deepseek": dict.fromkeys((128798, 128821), _roles([0, 128803, 128804], [1], [128806], [128807])),
    "glm": {
        154841: _roles([154826, 154827, 154828, 154829], [154820, 154827, 154829], [154843], [154844]),
        151350: _roles([151335, 151336, 151337, 151338], [151329, 151336, 151338], [151352], [151353]),
    },
    "harmony": {200005: _roles([200006], [199999, 200002, 200012], [], [])},
}


class Vocabulary:
    def __init__(self, tokenizer: str | None = None, family: str | None = None) -> None:
        if family is not None and family not in FAMILIES:
            raise MarkertraceError(f"There is no family {family!r}. Choose one of: {', '.join(FAMILIES)}.")
        self._family = family
        self._tokenizer = load_tokenizer(tokenizer) if tokenizer else None
        self._own_roles = roles_in(self._tokenizer.get_vocab()) if self._tokenizer else None
        self.has_text = self._tokenizer is not None

    def check(self, starts: Sequence[ServerStart]) -> None:
        """Another model's tokenizer would hide true findings and raise false ones."""
        for start in starts if self._own_roles else ():
            traced = set(self._roles_by_trace(start).get("turn_start", ()))
            other_turns = traced and self._own_roles and traced.isdisjoint(self._own_roles["turn_start"])
            if start.markers and (other_turns or not self.knows([*start.markers.start, *start.markers.forced_end])):
                raise MarkertraceError(
                    "The tokenizer lacks the trace's marker or turn ids, so it is another model's. Pass the served one."
                )

    def roles(self, start: ServerStart) -> Roles:
        return self._own_roles or self._roles_by_trace(start)

    def _roles_by_trace(self, start: ServerStart) -> Roles:
        traced: Roles = start.header.get("roles", {})
        if not self._family and any(traced.values()):
            return traced
        opening = start.markers.start if start.markers else ()
        families = [FAMILIES[self._family]] if self._family else FAMILIES.values()
        fitting = (roles for presets in families for token, roles in presets.items() if token in opening)
        return next(fitting, next(iter(FAMILIES[self._family].values())) if self._family else {})

    def text(self, tokens: Sequence[int], special: bool = False) -> str:
        assert self._tokenizer
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=not special))

    def knows(self, tokens: Sequence[int]) -> bool:
        return self._tokenizer is not None and max(tokens, default=0) < self._tokenizer.get_vocab_size()


def load_tokenizer(place: str) -> Any:
    """`place` is a tokenizer.json, a folder that holds one, or a model's name on Hugging Face."""
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise MarkertraceError("--tokenizer needs the tokenizers package. Run: pip install tokenizers") from None
    path = os.path.join(place, "tokenizer.json") if os.path.isdir(place) else place
    is_a_name = not os.path.exists(place) and place.count("/") == 1 and place[0] not in "./" and place[-5:] != ".json"
    try:
        if is_a_name:
            return Tokenizer.from_pretrained(place)
        with open(path, encoding="utf-8-sig") as file:
            return Tokenizer.from_str(file.read())
    except Exception as error:  # the library raises nothing narrower
        raise MarkertraceError(
            f"Cannot load a tokenizer from {path}: {error!s:.200}. Give a tokenizer.json, its folder or a model's name."
        ) from None
