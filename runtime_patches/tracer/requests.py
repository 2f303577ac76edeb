"""What the worker's thread tells the writer about requests."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from markertrace.runtime_patches.tracer.disclosure import Mask

#: The `end_slab` of a tenure that has not ended.
STILL_RUNNING = 1 << 62
#: What a queued request holds besides its prompt, in tokens' worth of memory.
_QUEUED_OVERHEAD = 2000
#: vLLM makes the client's id unique by appending this.
_RANDOM_SUFFIX = re.compile(r"-([0-9a-f]{8})\Z")


def ids_are_randomised() -> bool:
    from vllm import envs

    return not getattr(envs, "VLLM_DISABLE_REQUEST_ID_RANDOMIZATION", False)


def split_worker_id(worker_id: str, is_randomised: bool) -> tuple[str, str | None]:
    """The id before vLLM made it unique, and the random suffix."""
    found = _RANDOM_SUFFIX.search(worker_id) if is_randomised else None
    return (worker_id[: found.start()], found[1]) if found else (worker_id, None)


@dataclass(slots=True, eq=False)
class Request:
    """One request, from its first admission to its end. Each field that changes belongs to one thread."""

    client_id: str
    serial: int
    prompt_length: int
    suffix: str | None = None
    time: int | None = None  # of its first admission
    # The worker's thread only.
    tenure: SlotTenure | None = None
    given_up: bool = False
    # The writer's thread only.
    name: str = ""  # as records spell it
    mask: Mask | None = None  # under MARKERTRACE_TOKENS=markers
    tenure_being_written: SlotTenure | None = None
    next_piece: int = 0
    steps: int = 0
    length: int = 0  # of the prompt and the commits so far
    held_tokens: bytes = b""  # committed and not yet written, as int32
    held_observations: str = ""  # a letter for each of those
    held_since: float = 0.0
    last_commit_time: float = 0.0
    closed: bool = False


@dataclass(slots=True, eq=False)
class SlotTenure:
    """A request's time in one slot, from slab `first_slab` to just before `end_slab`. Each resumption begins one."""

    request: Request
    slot: int
    first_slab: int
    prefill_length: int
    prefill: Sequence[int]
    params: Any
    max_length: int  # read for each request, as vLLM may shrink it to fit memory after the header is out
    end_slab: int = STILL_RUNNING
    known_length: int = 0  # the writer's: the request's length after the last slab read
    lead: Sequence[int] = ()  # the writer's, for a mask: the prefill's last ids, where they begin a marker

    @property
    def queued_size(self) -> int:
        """Roughly the memory that it holds while it waits for the writer, in tokens."""
        return _QUEUED_OVERHEAD + self.prefill_length


class RequestEnd(NamedTuple):
    """The end of a request's trace, due once the slabs before `end_slab` are written. A cause means it was given up."""

    request: Request
    end_slab: int
    cause: str = ""
