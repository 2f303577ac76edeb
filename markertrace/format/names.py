"""The names that vLLM gives the requests behind one response, and how records spell them."""

from __future__ import annotations

import hashlib

from markertrace.format.records import NO_REQUEST

MAX_NAME = 96
_PLAIN = frozenset("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.:/")


def request_name(request_id: str) -> str:
    """An id as records spell it: itself if it is short and plain, otherwise its digest."""
    if 0 < len(request_id) <= MAX_NAME and request_id != NO_REQUEST and _PLAIN.issuperset(request_id):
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
