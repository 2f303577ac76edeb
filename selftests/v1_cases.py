"""What the V1 runner's budget must do, stated row by row for short histories.

It stores on at most one of a request's rows in a step. These hold on every listed release, so they keep clear of
the releases' known faults:

- No span is reopened, and no forced end with a phrase follows a sampled close.
- Where drafts are configured, a store on a step with no drafts is made only for a request that is alone.
- A request with no budget never swaps rows with one that has.
- Tokens are counted only from an open that was sampled, as one of several tokens in a prompt is miscounted.
"""

from __future__ import annotations

from collections.abc import Sequence

from markertrace.format.header import Markers
from markertrace.selftests.marker_cases import LONG_MARKERS, Scenario, Turn, ordinary_tokens


def without_drafts(markers: Markers, alone: bool) -> list[Scenario]:
    """These hold whatever the markers are. On a rig that allows drafts, each must run `alone`."""
    r, _ = ordinary_tokens(markers)
    x, three_used = markers.forced_end[0], [r, *markers.start, r, r, r]
    free, forced = Turn([], [r], {}, [r]), Turn([], [r], {0: x}, [x])
    discarded = Turn([], [r], {0: x}, [], unfinished_prefill=True)
    huge, forced_and_huge = Turn([], [x], {}, [x], already_huge=True), Turn([], [x], {0: x}, [x], already_huge=True)
    return [
        Scenario("no budget", three_used, None, [free], follows=alone),
        Scenario("a budget that runs out", [r], 2, [*_sampled([*markers.start, r, r]), forced], follows=alone),
        Scenario("at the budget", three_used, 3, [forced], follows=alone),
        Scenario("one over the budget", three_used, 2, [forced], temperature=0.6, follows=alone),
        Scenario("a discarded prefill chunk", three_used, 3, [discarded, forced], follows=alone),
        Scenario("a huge logit that is no store", three_used, 9, [huge], follows=alone),
        Scenario("a store onto a huge logit", three_used, 3, [forced_and_huge], follows=alone),
        Scenario("a reused row, with no budget", three_used, None, [free], follows=True),
        Scenario("a reused row, with no open span", [r, r, r], 0, [free], follows=True),
    ]


def with_drafts(markers: Markers, drafts: int) -> list[Scenario]:
    """These hold whatever the markers are. Each samples the open and one token, and then has drafts."""
    r, other = ordinary_tokens(markers)
    x, rows = markers.forced_end[0], drafts + 1

    def scenario(name: str, tokens_left: int, turn: Turn, temperature: float = 0.0) -> Scenario:
        return Scenario(name, [r], 1 + tokens_left, [*_sampled([*markers.start, r]), turn], temperature)

    def store_on(row: int) -> Turn:
        return Turn([r] * drafts, [r] * rows, {row: x}, [*[r] * row, x])

    rejected = Turn([other] * drafts, [r] * rows, {1: x}, [r])
    return [
        scenario("one draft, and a store after it", 1, Turn([r], [r, r], {1: x}, [r, x])),
        *(scenario(f"accepted drafts, then a store on row {row}, greedy", row, store_on(row)) for row in range(rows)),
        scenario("a rejected draft before the store, greedy", 1, rejected),
        scenario("accepted drafts within the budget", rows, Turn([r] * drafts, [r] * rows, {}, [r] * rows)),
        scenario(f"accepted drafts, then a store on row {drafts}, stochastic", drafts, store_on(drafts), 0.6),
        scenario("a rejected draft before the store, stochastic", 1, rejected, 0.6),
    ]


def for_long_markers() -> list[Scenario]:
    """With LONG_MARKERS and no drafts."""
    r, _ = ordinary_tokens(LONG_MARKERS)
    opened = _sampled([*LONG_MARKERS.start, r])
    forced_end = [Turn([], [r], {0: token}, [token]) for token in LONG_MARKERS.forced_end]
    return [
        Scenario("a marker of several tokens", [r], 1, [*opened, *forced_end, *_sampled([r])]),
        Scenario("a sampled forced end", [r], 4, [*opened, *_sampled([*LONG_MARKERS.forced_end, r])]),
    ]


def _sampled(tokens: Sequence[int]) -> list[Turn]:
    return [Turn([], [token], {}, [token]) for token in tokens]
