"""Sets each figure of A beside B's, and says whether chance explains the gap."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter, methodcaller
from typing import Literal, NamedTuple

from msgspec import Struct

from markertrace.chance import Share, Value, share_in
from markertrace.studies.compare import inference
from markertrace.studies.compare.inference import Median, Test
from markertrace.studies.compare.sides import Observation

#: The most that the chance may be of any row differing, if A and B are samples of one distribution.
LEVEL = 0.05
FORCED, UNKNOWN, LENGTH, RIGHT_ANSWER = "forced", "unknown", "reasoning_tokens", "right_answer"


class Basis(NamedTuple):
    """The requests that the figures cover. If paired, each of `a` is the partner of the one at its place in `b`."""

    a: Sequence[Observation]
    b: Sequence[Observation]
    is_paired: bool


class Measure(Struct):
    #: One of the four names above, or a finding's code.
    name: str
    is_finding: bool
    a: Share | Median
    b: Share | Median
    result: Literal["higher_in_a", "higher_in_b", "within_chance", "too_few", "not_compared"] = "not_compared"
    #: Multiplied by the number of rows tested, as Bonferroni's bound asks.
    p: float | None = None
    #: Both are None unless the figures cover pairs.
    pairs_higher_in_a: int | None = None
    pairs_higher_in_b: int | None = None

    @property
    def differs(self) -> bool:
        return self.result in ("higher_in_a", "higher_in_b")


class _Trait(NamedTuple):
    name: str
    #: Gives None where the evidence does not show it.
    of: Callable[[Observation], int | None]
    is_finding: bool = False


def measure_all(basis: Basis) -> list[Measure]:
    measured = [_measure(trait, basis) for trait in _traits([*basis.a, *basis.b])]
    rows_tested = max(1, sum(test.varies for _, test in measured if test))
    for measure, test in measured:
        if test is None:
            continue
        measure.p = min(test.p * rows_tested, 1.0)
        if measure.p <= LEVEL:
            measure.result = "higher_in_b" if test.b_is_higher else "higher_in_a"
        else:
            measure.result = "too_few" if test.least_p * rows_tested > LEVEL else "within_chance"
    return [measure for measure, _ in measured]


def _traits(observations: Sequence[Observation]) -> list[_Trait]:
    traits = [
        _Trait(FORCED, attrgetter("is_forced")),
        _Trait(UNKNOWN, lambda each: each.outcome == "unknown"),
        _Trait(LENGTH, attrgetter("reasoning_tokens")),
    ]
    if any(each.right_answer is not None for each in observations):
        traits.append(_Trait(RIGHT_ANSWER, attrgetter("right_answer")))
    codes = {code for each in observations for code in each.findings}
    return traits + [_Trait(code, methodcaller("has", code), is_finding=True) for code in sorted(codes)]


def _measure(trait: _Trait, basis: Basis) -> tuple[Measure, Test | None]:
    in_a, in_b = _sample(trait, basis.a), _sample(trait, basis.b)
    summarise = inference.median_in if trait.name == LENGTH else share_in
    measure = Measure(trait.name, trait.is_finding, summarise(in_a), summarise(in_b))
    if not basis.is_paired:
        return measure, inference.unpaired_test(in_a, in_b) if in_a and in_b else None
    changes = _changes(trait, basis)
    if not changes:
        return measure, None
    measure.pairs_higher_in_a = sum(change.value < 0 for change in changes)
    measure.pairs_higher_in_b = sum(change.value > 0 for change in changes)
    return measure, inference.paired_test(changes)


def _sample(trait: _Trait, observations: Sequence[Observation]) -> list[Value]:
    return [Value(each.draw, value) for each in observations if (value := trait.of(each)) is not None]


def _changes(trait: _Trait, basis: Basis) -> list[Value]:
    """B less A, for each pair in which both are known."""
    changes = []
    for a, b in zip(basis.a, basis.b, strict=True):
        in_a, in_b = trait.of(a), trait.of(b)
        if in_a is not None and in_b is not None:
            draw = a.draw if a.asked else b.draw  # only a side that has the request knows its seed
            changes.append(Value(draw, in_b - in_a))
    return changes
