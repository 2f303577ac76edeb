"""The answer in words. It comes first, so it must never say more than the evidence does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal

from markertrace.chance import Share, percent, rate_ruled_out
from markertrace.report.answers import count
from markertrace.studies.compare.builds import BuildFact, is_source
from markertrace.studies.compare.measures import FORCED, LENGTH, RIGHT_ANSWER, UNKNOWN, Basis, Measure
from markertrace.studies.compare.pairs import Pair
from markertrace.studies.compare.sides import Observation, Side
from markertrace.studies.compare.wording import MAX_NAMED, listing, tally

Result = Literal["differs", "outputs_differ", "no_difference_found", "too_few", "not_compared"]
_WHAT_IS_HIGHER = {
    FORCED: "the budget forced more closes",
    UNKNOWN: "more requests are unknown",
    LENGTH: "the reasoning is longer",
    RIGHT_ANSWER: "more answers are right",
}


def headline(measures: Sequence[Measure], pairs: Sequence[Pair]) -> tuple[Result, str]:
    if differing := _differing(measures):
        return "differs", f"A and B differ: {_what_is_higher(differing[0])}"
    repeatable = [pair for pair in pairs if pair.should_repeat and pair.tokens != "not_kept"]
    if parted := sum(pair.tokens == "parted" for pair in repeatable):
        total = count(len(repeatable), "seeded or greedy pair")
        return "outputs_differ", f"A and B gave different tokens in {parted:,} of {total}"
    if unlike := sum({pair.a.outcome, pair.b.outcome} == {"forced", "sampled"} for pair in repeatable):
        return "outputs_differ", f"A and B gave the same tokens, but different verdicts in {count(unlike, 'pair')}"
    results = {each.result for each in measures if each.name != UNKNOWN}
    if repeatable or "within_chance" in results:
        return "no_difference_found", "No difference was found between A and B"
    if "too_few" in results:
        return "too_few", "There are too few independent requests to tell A from B"
    return "not_compared", "A and B could not be compared"


def about_measures(measures: Sequence[Measure]) -> Iterator[str]:
    for each in _differing(measures)[:MAX_NAMED]:
        yield f"Beyond chance, {_what_is_higher(each)}: {_figures(each)}."
    # A rare fault matters even where its count proves nothing.
    for each in [each for each in measures if _is_one_sided(each)][:MAX_NAMED]:
        yield f"Only one side has {each.name}: {_figures(each)}. Chance could explain that."
    if blind := [each.name for each in measures if each.is_finding and each.result == "not_compared"]:
        yield (
            f"Found, but not compared: {listing(blind)}. To check both sides, "
            "analyze each with this version of markertrace, its whole trace, --request and --response."
        )


def about_pairs(pairs: Sequence[Pair]) -> Iterator[str]:
    compared = [pair for pair in pairs if pair.tokens != "not_kept"]
    if repeatable := [pair for pair in compared if pair.should_repeat]:
        yield f"Of {count(len(repeatable), 'seeded or greedy pair')}, {_how_many_part(repeatable)}."
    if unseeded := [pair for pair in compared if pair.sampling == "unseeded"]:
        yield f"Of {count(len(unseeded), 'pair')} with no seed, which need not repeat, {_how_many_part(unseeded)}."
    if unsure := [pair for pair in compared if pair.sampling == "not_recorded"]:
        yield f"Of {count(len(unsure), 'pair')}, {_how_many_part(unsure)}. A receipt does not say which had a seed."


def what_is_not_shown(result: Result, basis: Basis) -> Iterator[str]:
    if result == "outputs_differ":
        yield (
            "No figure differs beyond chance. Batching alone can change a seeded output: "
            "compare two runs of one build to see how often."
        )
    draws = min(len({each.draw for each in side if each.is_described}) for side in (basis.a, basis.b))
    if result in ("no_difference_found", "too_few") and draws:
        yield (
            f"That does not show that they are the same: {count(draws, 'independent request')} can miss a fault "
            f"that comes up to {percent(rate_ruled_out(draws))} of the time."
        )


def what_is_left_out(side: Side, covered: Sequence[Observation]) -> Iterator[str]:
    """`covered` are those of its requests that the figures cover."""
    if not side.observations:
        yield " ".join([f"{side.label} holds no request.", *(each.message for each in side.source.head.reasons[:1])])
    if not_judged := side.source.count_not_judged():
        yield (
            f"No figure includes {count(not_judged, 'request')} of {side.label} that failed or went unanalyzed. "
            "Its run.json says why."
        )
    numbers = {each.number for each in covered}
    if others := [each for each in side.observations if each.number not in numbers]:
        found = tally(word for each in others for word in (each.outcome, *each.findings))
        yield f"No figure includes {count(len(others), 'request')} of {side.label} with no partner ({found})."
    if unknown := [each for each in covered if each.outcome == "unknown"]:
        forced = sum(each.outcome == "forced" for each in covered)
        least, most = percent(forced / len(covered)), percent((forced + len(unknown)) / len(covered))
        reasons = tally(each.why_unknown or "no reason given" for each in unknown)
        yield (
            f"{side.label}'s forced share leaves out {count(len(unknown), 'unknown request')} ({reasons}). "
            f"Counting all, it is between {least} and {most}."
        )


def about_builds(builds: Sequence[BuildFact]) -> str:
    differing = [fact for fact in builds if fact.result == "differs"]
    names = [fact.name for fact in differing if not is_source(fact)]
    if sources := sum(map(is_source, differing)):
        names.append(count(sources, "source file"))
    if names:
        return f"The builds differ in {listing(names)}."
    if any(fact.result == "not_recorded" for fact in builds):
        return "The builds are not fully recorded, so they may differ."
    return "The builds agree in all that a trace records, which is not every file or flag."


def _differing(measures: Sequence[Measure]) -> list[Measure]:
    """Findings come first, as a fault tends to be the cause of the rest."""
    return sorted((each for each in measures if each.differs), key=lambda each: not each.is_finding)


def _what_is_higher(measure: Measure) -> str:
    what = f"{measure.name} is more common" if measure.is_finding else _WHAT_IS_HIGHER[measure.name]
    return f"{what} in {'A' if measure.result == 'higher_in_a' else 'B'}"


def _figures(measure: Measure) -> str:
    a, b = measure.a, measure.b
    if isinstance(a, Share) and isinstance(b, Share):
        return f"{a.count:,} of {a.total:,} in A, and {b.count:,} of {b.total:,} in B"
    if measure.pairs_higher_in_a is not None:  # the medians may be equal
        return (
            f"A's is the longer in {count(measure.pairs_higher_in_a, 'pair')}, and B's in {measure.pairs_higher_in_b:,}"
        )
    return f"A has {a}, and B has {b}"


def _is_one_sided(measure: Measure) -> bool:
    sides_with_it = sum(isinstance(figure, Share) and figure.count > 0 for figure in (measure.a, measure.b))
    return measure.is_finding and measure.result in ("within_chance", "too_few") and sides_with_it == 1


def _how_many_part(pairs: Sequence[Pair]) -> str:
    places = [pair.parts_at for pair in pairs if pair.parts_at is not None]
    if not places:
        return "all have the same tokens"
    if len(places) == 1:
        return f"1 has different tokens, from output index {places[0]:,}"
    return f"{len(places):,} have different tokens, the earliest from output index {min(places):,}"
