"""Says which of a response's outputs a name in the log stands for."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

from markertrace.format.names import CHOICES_TRIED, ID_PREFIXES, request_name

#: After these, `_1` is most likely part of a client's own id. Only the chat route for batches adds it.
_PREFIXES_WITHOUT_TURNS = ("chatcmpl-", "cmpl-", "generate-tokens-")


def title(name: str, request_id: str) -> str:
    """Such as `cmpl-a, prompt 0, choice 1` for the name `1_cmpl-a-0`."""
    spelled = _spellings(request_id).get(name, name) if name.startswith("#") else name
    for prefix in (*ID_PREFIXES, ""):
        response_id = prefix + request_id
        if parts := re.fullmatch(rf"(?:([0-9]+)_)?{re.escape(response_id)}(?:-([0-9]+)|_([0-9]+))?", spelled):
            choice, prompt, turn = parts.groups()
            if turn and response_id.startswith(_PREFIXES_WITHOUT_TURNS):
                return f"{spelled} (another request's id, unless this was a batch of chats)"
            numbers = {"prompt": prompt, "choice": choice, "turn": turn}
            return ", ".join([response_id, *(f"{word} {number}" for word, number in numbers.items() if number)])
    return name


@functools.cache
def _spellings(request_id: str) -> dict[str, str]:
    """What each digest that can be made of this id stands for."""
    return {request_name(full): full for prefix in ("", *ID_PREFIXES) for full in _numbered(prefix + request_id)}


def _numbered(response_id: str) -> Iterator[str]:
    yield response_id
    for number in range(CHOICES_TRIED):
        yield from (f"{number}_{response_id}", f"{response_id}-{number}", f"{response_id}_{number}")
        yield from (f"{sample}_{response_id}-{number}" for sample in range(CHOICES_TRIED // (number + 1)))
