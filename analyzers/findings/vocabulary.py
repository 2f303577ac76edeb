"""Turn and tool-call ids, and token text: from a tokenizer, the trace's header or a family's preset."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from markertrace.analyzers.verdicts.model import ServerStart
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


def _preset_for(open_marker: Sequence[int], families: Iterable[Mapping[int, Roles]]) -> Roles:
    return next((roles for presets in families for token, roles in presets.items() if token in open_marker), {})


class Vocabulary:
    """`tokenizer` is one from the tokenizers package."""

    def __init__(self, tokenizer: Any = None, family: str | None = None) -> None:
        if family is not None and family not in FAMILIES:
            raise MarkertraceError(f"There is no family {family!r}. Choose one of: {', '.join(FAMILIES)}.")
        self._family = family
        self._tokenizer = tokenizer
        self.has_text = tokenizer is not None
        self._tokenizer_roles: Roles = roles_in(tokenizer.get_vocab()) if self.has_text else {}

    def check(self, starts: Sequence[ServerStart]) -> None:
        """Another model's tokenizer would hide true findings and raise false ones."""
        if self.has_text and not all(map(self._tokenizer_fits, starts)):
            raise MarkertraceError(
                "The tokenizer lacks the trace's marker or turn ids, so it is another model's. Pass the served one."
            )

    def _tokenizer_fits(self, start: ServerStart) -> bool:
        if start.markers is None:
            return True
        turn_starts = set(self._roles_without_tokenizer(start).get("turn_start", ()))
        if turn_starts and turn_starts.isdisjoint(self._tokenizer_roles["turn_start"]):
            return False
        return self.knows([*start.markers.start, *start.markers.forced_end])

    def roles(self, start: ServerStart) -> Roles:
        return self._tokenizer_roles or self._roles_without_tokenizer(start)

    def _roles_without_tokenizer(self, start: ServerStart) -> Roles:
        """From the named family; else from the header; else from the preset whose open marker the trace uses."""
        open_marker = start.markers.start if start.markers else ()
        if self._family:
            presets = FAMILIES[self._family]
            return _preset_for(open_marker, [presets]) or next(iter(presets.values()))
        if start.header and any(start.header.roles.values()):
            return start.header.roles
        return _preset_for(open_marker, FAMILIES.values())

    def text(self, tokens: Sequence[int], special: bool = False) -> str:
        assert self._tokenizer
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=not special))

    def knows(self, tokens: Sequence[int]) -> bool:
        return self._tokenizer is not None and max(tokens, default=0) < self._tokenizer.get_vocab_size()
