"""Pairs the requests that both sides were sent, and finds the first token at which each pair's outputs part."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from itertools import zip_longest
from typing import Literal, NamedTuple

from msgspec import Struct

from markertrace.analyzers.verdicts.codes import Code
from markertrace.asked import Sampling
from markertrace.report.outcomes import RequestOutcome
from markertrace.studies.compare.sides import Observation, Side

CONTEXT_TOKENS = 4


class Partners(NamedTuple):
    a: Observation
    b: Observation


class Member(Struct):
    name: str
    outcome: RequestOutcome
    findings: list[str]
    #: Where they part: its ids from there on, up to CONTEXT_TOKENS. It is empty if this output ends there.
    then: list[int] | None


class Pair(Struct):
    sampling: Sampling
    tokens: Literal["same", "parted", "not_kept"]
    parts_at: int | None
    #: Where they part: the last ids that they share.
    before: list[int] | None
    #: The servers made different ids of the same prompt. None unless both responses give them.
    prompt_ids_differ: bool | None
    a: Member
    b: Member

    @property
    def should_repeat(self) -> bool:
        return self.sampling in ("greedy", "seeded")


def find_partners(a: Side, b: Side) -> list[Partners]:
    """In A's order. Repeats of one request are paired in the order in which they were sent."""
    keyed = _keyed_by_body if a.has_bodies and b.has_bodies else _keyed_by_file_hash
    waiting: defaultdict[Hashable, deque[Observation]] = defaultdict(deque)
    for key, observation in keyed(b):
        waiting[key].append(observation)
    return [Partners(observation, waiting[key].popleft()) for key, observation in keyed(a) if waiting.get(key)]


def _keyed_by_body(side: Side) -> Iterator[tuple[Hashable, Observation]]:
    return (((each.asked, each.choice), each) for each in side.observations if each.asked)


def _keyed_by_file_hash(side: Side) -> Iterator[tuple[Hashable, Observation]]:
    """A receipt hashes files. A hash stands for one request only where each response and request had its own file."""
    head = side.source.head
    responses = sum(each.choice == 0 for each in side.observations)
    if not responses == len(head.request_sha256) == len(head.response_sha256):
        return
    if any(reason.code == Code.MALFORMED_REQUEST for reason in head.reasons):
        return
    hashes, digest = iter(head.request_sha256), None
    for each in side.observations:
        if each.choice == 0:
            digest = next(hashes)
        if digest:
            yield (digest, each.choice), each


def describe_pair(partners: Partners, a: Side, b: Side) -> Pair:
    prompt_a, output_a = a.token_ids(partners.a)
    prompt_b, output_b = b.token_ids(partners.b)
    asked = partners.a.asked or partners.b.asked
    pair = Pair(
        sampling=asked.sampling if asked else "not_recorded",
        tokens="not_kept",
        parts_at=None,
        before=None,
        prompt_ids_differ=prompt_a != prompt_b if prompt_a and prompt_b else None,
        a=_member(partners.a),
        b=_member(partners.b),
    )
    if output_a is None or output_b is None:
        return pair
    index = _first_difference(output_a, output_b)
    if index is None:
        pair.tokens = "same"
        return pair
    pair.tokens, pair.parts_at = "parted", index
    pair.before = output_a[max(index - CONTEXT_TOKENS, 0) : index]
    pair.a.then = output_a[index : index + CONTEXT_TOKENS]
    pair.b.then = output_b[index : index + CONTEXT_TOKENS]
    return pair


def worth_showing(pairs: list[Pair]) -> list[Pair]:
    """Those that part, or whose verdicts or findings differ. Those that should have repeated come first."""
    unlike = (
        pair
        for pair in pairs
        if pair.tokens == "parted" or (pair.a.outcome, pair.a.findings) != (pair.b.outcome, pair.b.findings)
    )
    return sorted(unlike, key=lambda pair: (not pair.should_repeat, pair.a.findings == pair.b.findings))


def _member(observation: Observation) -> Member:
    return Member(observation.name, observation.outcome, sorted(observation.findings), then=None)


def _first_difference(a: list[int], b: list[int]) -> int | None:
    return next((index for index, (ours, theirs) in enumerate(zip_longest(a, b)) if ours != theirs), None)
