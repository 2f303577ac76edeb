"""What stands for a prompt under --drop-prompts. Equal prompts stay equal and others differ, in any two bundles."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator
from itertools import count, cycle, islice
from typing import Any, get_args

from markertrace.analyzers.findings.conventions import Conventions, as_phrase
from markertrace.format.families import FAMILIES, MARKER_TEXTS
from markertrace.format.header import Markers
from markertrace.format.masking import marker_lead, marks_in
from markertrace.format.records import digest_of
from markertrace.plans.spec.settings import Effort

#: Members of a request or of a plan's case that hold nothing but what the model reads or must follow.
_PROMPT_MEMBERS = {"messages", "prompt", "input", "instructions", "documents", "tools", "tool_choice", "chat_template"}
_PROMPT_MEMBERS |= {"response_format", "structured_outputs", "guided_json", "guided_choice", "earlier", "tool", "diff"}
#: Elsewhere any text with a space in it goes too, except under these.
_KEPT_MEMBERS = {"question", "answer", "stop", "model"}
#: Within a prompt, only the API's own keys and words stay.
_API_KEYS = {"role", "content", "type", "text", "reasoning", "reasoning_content", "tool_calls", "tool_call_id", "id"}
_API_KEYS |= {"function", "name", "arguments", "parameters", "json", "json_object", "json_schema", "schema"}
_API_WORDS = {"system", "developer", "user", "assistant", "tool", "function", "text", "json_object", "json_schema"}
_API_WORDS |= {"auto", "required", "enabled", "disabled", *get_args(Effort)}
_MARKER_TEXT = re.compile("|".join(re.escape(text) for pair in MARKER_TEXTS for text in pair))
_FIRST_FILLER_ID = 32
#: The conventions of each known model, by its open marker. An older trace does not state its roles.
_KNOWN_MODELS = [Conventions.of(family, ids) for family in FAMILIES.values() for ids in family.id_sets.values()]


def without_prompts(value: Any, key: str = "") -> Any:
    """A request, or any part of one."""
    if key in _KEPT_MEMBERS:
        return value
    if key in _PROMPT_MEMBERS or (isinstance(value, str) and len(value.split()) > 1):
        return _emptied(value, _label_of(value))
    if isinstance(value, dict) and key == "chat_template_kwargs":
        return {name: _template_argument(member) for name, member in value.items()}
    if isinstance(value, dict):
        return {name: without_prompts(member, name) for name, member in value.items()}
    return [without_prompts(member, key) for member in value] if isinstance(value, list) else value


def _template_argument(value: Any) -> Any:
    """A switch or a number is a setting. A template can put anything else into the prompt."""
    return value if isinstance(value, int | float) else _emptied(value, _label_of(value))


def _label_of(value: Any) -> str:
    return f"anon-prompt-{int(hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12], 16)}"


def _emptied(value: Any, label: str) -> Any:
    """The same shape, with the label for each text. Markers stay, as findings ask whether a prompt left one open."""
    if isinstance(value, dict):
        members = enumerate(value.items(), start=1)
        return {key if key in _API_KEYS else f"key-{number}": _emptied(each, label) for number, (key, each) in members}
    if isinstance(value, list):
        return [_emptied(member, label) for member in value]
    if isinstance(value, str) and value and value not in _API_WORDS:
        return " ".join([label, *_MARKER_TEXT.findall(value)])
    return 0 if type(value) in (int, float) else value


class Filler:
    """Stands in for prompts' token ids. It must hear of the markers first."""

    def __init__(self) -> None:
        self._markers: set[Markers] = set()
        self._kept_ids: set[int] = set()
        self._new_digests: dict[str, str] = {}

    def keep(self, markers: Markers, role_ids: set[int]) -> None:
        self._markers.add(markers)
        self._kept_ids |= role_ids
        for known in _KNOWN_MODELS:
            if known.markers and known.markers.start == markers.start:
                self._kept_ids.update(as_phrase(ids)[0] for role in known.roles.values() for ids in role)

    def ids_for(self, prompt: list[int]) -> list[int]:
        """As many ids, with markers and the signs of turns in their places. The rest spell the prompt's digest."""
        digest = digest_of(prompt)
        alphabet = list(islice(self._unused_ids(), 16))
        public = list(islice(cycle([alphabet[int(digit, 16)] for digit in digest]), len(prompt)))
        for markers in self._markers:
            lead = marker_lead(prompt, markers)
            public[len(prompt) - len(lead) :] = lead
            for index, token in marks_in(prompt, markers, self._kept_ids):
                public[index] = token
        self._new_digests[digest] = digest_of(public)
        return public

    def digest_for(self, digest: str) -> str:
        """For a request with no reply, there are no ids to make a new one from."""
        return self._new_digests.get(digest) or hashlib.sha256(digest.encode()).hexdigest()[: len(digest)]

    def _unused_ids(self) -> Iterator[int]:
        used = self._kept_ids.union(*(marker for markers in self._markers for marker in markers))
        return (token for token in count(_FIRST_FILLER_ID) if token not in used)
