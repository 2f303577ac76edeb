"""The served model's conventions, and the text of its tokens: from a tokenizer, the trace's header or a family."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from markertrace.analyzers.facts.client import Choice
from markertrace.analyzers.findings.conventions import Conventions, Roles
from markertrace.analyzers.verdicts.model import ServerStart
from markertrace.errors import MarkertraceError
from markertrace.format.families import FAMILIES, ROLES, Family
from markertrace.format.header import Markers
from markertrace.format.roles import SPELLINGS

__all__ = ["FAMILIES", "Conventions", "Roles", "Vocabulary"]

#: The special tokens within a spelling. A tokenizer that lacks one is not of that family.
_SPECIAL_TOKEN = re.compile(r"<[^<>]+>|｜DSML｜")


def _presets(family: Family) -> list[Conventions]:
    return [Conventions.of(family, ids) for ids in family.id_sets.values()]


class Vocabulary:
    """What the user said of the model. `tokenizer` is one from the tokenizers package, and `family` is a name."""

    def __init__(self, tokenizer: Any = None, family: str | None = None) -> None:
        if family is not None and family not in FAMILIES:
            raise MarkertraceError(f"There is no family {family!r}. Choose one of: {', '.join(FAMILIES)}.")
        self._family_name = family
        self._family = FAMILIES[family] if family else None
        self._tokenizer = tokenizer
        self.has_text = tokenizer is not None
        self._by_start: dict[tuple[str, Markers | None], Conventions] = {}

    def check(self, starts: Sequence[ServerStart]) -> None:
        """Refuses another model's family or tokenizer, which would hide true findings and raise false ones."""
        for start in starts:
            self._check_family(start)
            if self.has_text and not self._tokenizer_fits(start):
                raise MarkertraceError(
                    "The tokenizer lacks the trace's marker or turn ids, so it is another model's. Pass the served one."
                )

    def of_trace(self, start: ServerStart) -> Conventions:
        """The conventions of a traced server. Its markers are the trace's."""
        key = start.engine, start.markers
        if key not in self._by_start:
            self._by_start[key] = self._with_tokenizer(start) if self.has_text else self._without_tokenizer(start)
        return self._by_start[key]

    def roles(self, start: ServerStart) -> Roles:
        return self.of_trace(start).roles

    def of_response(self, choice: Choice) -> Conventions:
        """The conventions where there is no trace.

        Ids are used only if the response shows some of them, or if the tokenizer has all of the response's.
        """
        best = max(self._candidates, key=lambda candidate: candidate.signs_in(choice), default=None)
        if best and (self.knows(choice.tokens) or best.signs_in(choice)):
            return best
        return Conventions.of(self._family, {}) if self._family else Conventions()

    def text(self, tokens: Sequence[int], special: bool = False) -> str:
        assert self._tokenizer
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=not special))

    def reasoning_text(self, tokens: Sequence[int], conventions: Conventions) -> str:
        """What a parser makes of the tokens that follow an open marker: their text, less the family's label."""
        text, label = self.text(tokens), conventions.family.label if conventions.family else ""
        return "" if text == label.rstrip() else text.removeprefix(label)

    def answer_text(self, tokens: Sequence[int], conventions: Conventions) -> str:
        """What a parser makes of the tokens that follow a close: their text, less the family's wrapper."""
        text = self.text(tokens)
        if conventions.family is None or not any(conventions.family.answer_wrapper):
            return text
        before, after = (self.text(self._encode(part)) for part in conventions.family.answer_wrapper)
        return text.removeprefix(before).removesuffix(after)

    def knows(self, tokens: Sequence[int]) -> bool:
        """Whether each of these has a text. A token that the trace hides is negative, and has none."""
        if self._tokenizer is None or min(tokens, default=0) < 0:
            return False
        return bool(max(tokens, default=0) < self._tokenizer.get_vocab_size())

    def _check_family(self, start: ServerStart) -> None:
        if self._family is None or not self._family.id_sets or start.markers is None:
            return
        if any(preset.fits_trace(start) for preset in _presets(self._family)):
            return
        fitting = [name for name, family in FAMILIES.items() if any(p.fits_trace(start) for p in _presets(family))]
        way_out = f"Use --family {fitting[0]}" if fitting else "Pass the served model's --tokenizer instead"
        raise MarkertraceError(
            f"--family {self._family_name} has the ids of {'; '.join(self._family.id_sets)}. They do not fit this "
            f"trace, whose open marker is {list(start.markers.start)}. {way_out}, or leave --family out."
        )

    def _tokenizer_fits(self, start: ServerStart) -> bool:
        if start.markers is None:
            return True
        turn_starts = set(self._without_tokenizer(start).roles.get("turn_start", ()))
        if turn_starts and turn_starts.isdisjoint(self._tokenizer_roles["turn_start"]):
            return False
        return self.knows([*start.markers.start, *start.markers.forced_end])

    def _without_tokenizer(self, start: ServerStart) -> Conventions:
        """The header's roles, and what a fitting family adds: phrases, and tokens that an older tracer did not know."""
        served = start.header.roles if start.header else {}
        families = [self._family] if self._family else FAMILIES.values()
        fitting = [preset for family in families for preset in _presets(family) if preset.fits_trace(start)]
        preset = max(fitting, key=lambda preset: preset.shares_open_marker(start), default=Conventions())
        roles = {role: list(dict.fromkeys([*served.get(role, ()), *preset.roles.get(role, ())])) for role in ROLES}
        conventions = replace(preset, markers=start.markers, roles=roles)
        if _have_the_same_text(preset.markers, start.markers):
            return conventions
        return replace(conventions, open_text="", close_text="")

    def _with_tokenizer(self, start: ServerStart) -> Conventions:
        conventions = Conventions(family=self._family, markers=start.markers, roles=self._tokenizer_roles)
        if start.markers is None:
            return conventions
        open_text = self.text(start.markers.start, special=True)
        close_text = self.text(start.markers.natural_end, special=True)
        alike = (candidate.family for candidate in self._candidates if candidate.shares_open_marker(start))
        return replace(conventions, family=next(alike, self._family), open_text=open_text, close_text=close_text)

    @functools.cached_property
    def _candidates(self) -> list[Conventions]:
        """All that the user's tokenizer or family may stand for, the likeliest first."""
        if not self.has_text:
            return _presets(self._family) if self._family else []
        if self._family:
            return [self._encoded(self._family)]
        families = [family for family in FAMILIES.values() if self._has_tokens_of(family.open + family.close)]
        families.sort(key=self._count_of_known_spellings, reverse=True)
        # A model that has no token for a marker spells the usual one out, in several tokens.
        return [self._encoded(family) for family in families or [FAMILIES["qwen3"]]]

    def _encoded(self, family: Family) -> Conventions:
        ids = {text: encoded for text in (family.open, family.close) if (encoded := self._encode(text))}
        return replace(Conventions.of(family, ids), roles=self._tokenizer_roles)

    def _count_of_known_spellings(self, family: Family) -> int:
        return sum(self._has_tokens_of(spelling) for role in ROLES for spelling in family.spellings(role))

    @functools.cached_property
    def _tokenizer_roles(self) -> Roles:
        roles = {}
        for role, spellings in SPELLINGS.items():
            phrases = [self._encode(spelling) for spelling in spellings if self._has_tokens_of(spelling)]
            roles[role] = [ids[0] if len(ids) == 1 else ids for ids in phrases if ids]
        return roles

    def _has_tokens_of(self, spelling: str) -> bool:
        tokens = _SPECIAL_TOKEN.findall(spelling) or [spelling]
        return all(self._tokenizer.token_to_id(token) is not None for token in tokens)

    def _encode(self, text: str) -> tuple[int, ...]:
        token = self._tokenizer.token_to_id(text)
        return tuple(self._tokenizer.encode(text, add_special_tokens=False).ids) if token is None else (token,)


def _have_the_same_text(ours: Markers | None, theirs: Markers | None) -> bool:
    if ours is None or theirs is None:
        return False
    return (ours.start, ours.natural_end) == (theirs.start, theirs.natural_end)
