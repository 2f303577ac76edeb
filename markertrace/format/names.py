"""The names that vLLM gives the requests behind one response, and how records spell them."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable

from markertrace.format.records import NO_REQUEST

MAX_NAME = 96
#: What each route puts before a client's X-Request-Id.
ID_PREFIXES = ("chatcmpl-", "cmpl-", "generate-tokens-", "resp_")
#: A name that is spelled as a digest cannot be taken apart, so it is looked for among this many choices.
CHOICES_TRIED = 128
#: A run keeps, and publishing renames, the names of at least so many choices, as a failed reply shows no count.
MIN_CHOICES = 16
_SAMPLE_NUMBER = re.compile(r"[0-9]+_(.+)")
_PROMPT_OR_TURN_NUMBER = re.compile(r"(cmpl-.+)-[0-9]+|(.*[^0-9].*)_[0-9]+")
_PLAIN = frozenset("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.:/")


def is_spelled_out(text: str) -> bool:
    """Whether it can stand in a record's name as it is."""
    return 0 < len(text) <= MAX_NAME and _PLAIN.issuperset(text)


def request_name(request_id: str) -> str:
    """An id as records spell it: itself if it is short and plain, otherwise its digest."""
    if is_spelled_out(request_id) and request_id != NO_REQUEST:
        return request_id
    return "#" + hashlib.sha256(request_id.encode("utf-8", "surrogatepass")).hexdigest()[:32]


def worker_name(response_id: str, *, sample: int | None = None, prompt: int | None = None) -> str:
    """vLLM numbers the prompts of a completion, and numbers the samples only when n > 1: `1_cmpl-abc-0`."""
    request_id = response_id
    if prompt is not None:
        request_id = f"{request_id}-{prompt}"
    if sample is not None:
        request_id = f"{sample}_{request_id}"
    return request_name(request_id)


def all_worker_names(response_id: str, max_choices: int) -> list[str]:
    """Every name that a request behind this response can have, on any route. The order is the same for every id."""
    names = [worker_name(response_id)]
    for number in range(max_choices):
        names.append(worker_name(response_id, sample=number))
        names.append(worker_name(response_id, prompt=number))
        names.append(request_name(f"{response_id}_{number}"))  # a turn of the Responses API, or a batch's chat
        max_samples = max_choices // (number + 1)
        names += [worker_name(response_id, sample=sample, prompt=number) for sample in range(max_samples)]
    return names


class WantedIds:
    """Knows the responses and the traced requests that belong to some ids, as a person would quote them.

    Each is a response's id, the X-Request-Id that it was made from, or a request's name in the log.
    """

    def __init__(self, ids: Iterable[str]) -> None:
        self._response_ids = {prefix + wanted for wanted in ids for prefix in ("", *ID_PREFIXES)}
        #: The names that do not spell their id out.
        self.digests = {
            name
            for response_id in self._response_ids
            if request_name(f"{CHOICES_TRIED}_{response_id}-{CHOICES_TRIED}").startswith("#")
            for name in all_worker_names(response_id, CHOICES_TRIED)
            if name.startswith("#")
        }

    @property
    def spellings(self) -> set[str]:
        return self._response_ids | self.digests

    def has_response(self, response_id: str | None) -> bool:
        return response_id in self._response_ids

    def has_name(self, name: str) -> bool:
        return name in self.digests or not self._response_ids.isdisjoint(response_ids_behind(name))


def ids_without_a_request(ids: Iterable[str], names: Iterable[str]) -> list[str]:
    """The ids to which none of these names or responses' ids belongs."""
    found = {response_id for name in names for response_id in response_ids_behind(name)}
    return [wanted for wanted in ids if found.isdisjoint(WantedIds([wanted]).spellings)]


def response_ids_behind(name: str) -> list[str]:
    """Each id that a name can have been made from, by taking off the numbers that vLLM adds."""
    ids = [name]
    if sample := _SAMPLE_NUMBER.fullmatch(name):
        ids.append(sample[1])
    numbered = filter(None, map(_PROMPT_OR_TURN_NUMBER.fullmatch, ids))
    return ids + [match[1] or match[2] for match in numbered]
