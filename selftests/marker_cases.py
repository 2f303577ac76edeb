"""What the V2 runner's budget must do, stated row by row for short histories."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from markertrace.format.header import Markers

#: Two open tokens, and a forced end that is a phrase followed by a two-token close.
LONG_MARKERS = Markers(start=(5, 6), forced_end=(40, 41, 13), natural_end=(41, 13))


@dataclass(frozen=True)
class Turn:
    """One step of one request. The model wants `wanted[i]` on row i."""

    drafts: Sequence[int]
    wanted: Sequence[int]
    stores: Mapping[int, int]  # row -> token
    commits: Sequence[int]
    unfinished_prefill: bool = False
    already_huge: bool = False  # the wanted logit is 1e9 before the budget runs


@dataclass(frozen=True)
class Scenario:
    name: str
    prompt: Sequence[int]
    budget: int | None
    turns: Sequence[Turn]
    temperature: float = 0.0
    follows: bool = field(default=False, kw_only=True)  # it runs alone, in the slot that the one before it left

    @property
    def most_rows(self) -> int:
        return max(len(turn.wanted) for turn in self.turns)


def ordinary_tokens(markers: Markers) -> list[int]:
    """Two tokens that are in no marker."""
    in_markers = {token for marker in markers for token in marker}
    return [token for token in range(20, 200) if token not in in_markers][:2]


def for_any_markers(markers: Markers, drafts: int) -> list[Scenario]:
    """These hold whatever the markers are, so they run with the server's own."""
    r, other = ordinary_tokens(markers)
    x, three_used = markers.forced_end[0], [r, *markers.start, r, r, r]
    free, forced = Turn([], [r], {}, [r]), Turn([], [r], {0: x}, [x])
    scenarios = [
        Scenario("one under the budget", three_used, 4, [free, forced]),
        Scenario("at the budget", three_used, 3, [forced]),
        Scenario("one over the budget", three_used, 2, [forced], temperature=0.6),
        Scenario(
            "a discarded prefill chunk", three_used, 3, [Turn([], [r], {0: x}, [], unfinished_prefill=True), forced]
        ),
        Scenario("a huge logit that is no store", three_used, 9, [Turn([], [x], {}, [x], already_huge=True)]),
        Scenario("a store onto a huge logit", three_used, 3, [Turn([], [x], {0: x}, [x], already_huge=True)]),
        Scenario("a reused slot, with no budget", three_used, None, [free], follows=True),
        Scenario("a reused slot, with no open span", [r, r, r, r, r, r], 0, [free], follows=True),
    ]
    rows = drafts + 1
    for temperature, how in ((0.0, "greedy"), (0.6, "stochastic")) if drafts else ():
        for row in range(rows) if how == "greedy" else [drafts]:
            turn = Turn([r] * drafts, [r] * rows, dict.fromkeys(range(row, rows), x), [*[r] * row, x])
            scenarios.append(
                Scenario(f"accepted drafts, then a store on row {row}, {how}", three_used, 3 + row, [turn], temperature)
            )
        turn = Turn([other] * drafts, [r] * rows, dict.fromkeys(range(1, rows), x), [r])
        scenarios.append(Scenario(f"a rejected draft before the stores, {how}", three_used, 4, [turn], temperature))
    return scenarios


def for_long_markers() -> list[Scenario]:
    """With LONG_MARKERS and three drafts."""
    r, (p, x1, x2), opening = 20, LONG_MARKERS.forced_end, LONG_MARKERS.start
    one_used = [*opening, r]
    accepted = Turn([p, x1, x2], [r] * 4, {0: p, 1: x1, 2: x2}, [p, x1, x2, r])
    return [
        Scenario("a marker of several tokens", one_used, 1, [Turn([], [r], {0: t}, [t]) for t in (p, x1, x2)]),
        Scenario("a forced end as accepted drafts, greedy", one_used, 1, [accepted]),
        Scenario("a forced end as accepted drafts, stochastic", one_used, 1, [accepted], temperature=0.6),
        Scenario("a sampled prefix of the forced end", one_used, 2, [Turn([p, r], [p, r, r], {1: x1, 2: p}, [p, x1])]),
        Scenario("a sampled close", one_used, 3, [Turn([x1, x2, r], [x1, x2, r, r], {}, [x1, x2, r, r])]),
        Scenario(
            "a reopened span",
            [*one_used, r, r, x1, x2],
            1,
            [Turn([*opening, r], [*opening, r, r], {3: p}, [*opening, r, p])],
        ),
    ]
