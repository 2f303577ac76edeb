"""A whole comparison. Its fields are the keys of `compare --json`, which docs/reference/compare.md describes."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Literal, get_args

from msgspec import Struct

from markertrace.report.outcomes import RequestOutcome
from markertrace.studies.compare import answer, limits
from markertrace.studies.compare.builds import BuildFact, compare_builds
from markertrace.studies.compare.measures import Basis, Measure, measure_all
from markertrace.studies.compare.pairs import Pair, Partners, describe_pair, find_partners
from markertrace.studies.compare.sides import Side, read_side
from markertrace.studies.compare.unlike_requests import unlike_settings
from markertrace.studies.compare.wording import listing

SCHEMA = "markertrace-comparison/1"


class SideSummary(Struct):
    path: str
    kind: Literal["bundle", "receipt"]
    receipt_sha256: str
    requests: int
    #: Over all its requests, paired or not.
    outcomes: dict[str, int]


class Comparison(Struct):
    schema: str
    result: answer.Result
    headline: str
    details: list[str]
    a: SideSummary
    b: SideSummary
    builds: list[BuildFact]
    #: Which requests the measures cover.
    basis: Literal["pairs", "all"]
    measures: list[Measure]
    pairs: list[Pair]
    limits: list[str]


def compare(path_a: Path, path_b: Path) -> Comparison:
    a, b = read_side("A", path_a), read_side("B", path_b)
    builds = compare_builds(a, b)
    partners = find_partners(a, b)
    pairs = [describe_pair(each, a, b) for each in partners]
    basis = _choose_basis(a, b, partners)
    measures = measure_all(basis)
    result, headline = answer.headline(measures, pairs)

    details = list(answer.about_measures(measures))
    if a.source.receipt.sha256 == b.source.receipt.sha256:
        details.append("A and B are the very same receipt.")
    if not basis.is_paired and (unlike := unlike_settings(a, b)):
        details.append(f"The requests differ in {listing(unlike)}. That alone may move any figure.")
        if result == "differs":
            headline += ", but they were sent different requests"
    details += answer.about_pairs(pairs)
    details += answer.what_is_not_shown(result, basis)
    details += answer.what_is_left_out(a, basis.a)
    details += answer.what_is_left_out(b, basis.b)
    details.append(answer.about_builds(builds))

    return Comparison(
        schema=SCHEMA,
        result=result,
        headline=headline,
        details=details,
        a=_summary(a),
        b=_summary(b),
        builds=builds,
        basis="pairs" if basis.is_paired else "all",
        measures=measures,
        pairs=pairs,
        limits=[
            *limits.of_pairing(a, b, basis, pairs),
            *limits.of_side(a.label, basis.a),
            *limits.of_side(b.label, basis.b),
            *limits.of_draws(basis),
            *limits.of_builds(builds),
            *limits.of_receipts(a, b),
        ],
    )


def _choose_basis(a: Side, b: Side, partners: list[Partners]) -> Basis:
    """Pairs compare like with like, so they are used wherever they cover half of the smaller side."""
    if partners and 2 * len(partners) >= min(len(a.observations), len(b.observations)):
        return Basis([each.a for each in partners], [each.b for each in partners], is_paired=True)
    return Basis(a.observations, b.observations, is_paired=False)


def _summary(side: Side) -> SideSummary:
    source, outcomes = side.source, Counter(each.outcome for each in side.observations)
    return SideSummary(
        path=str(source.path),
        kind="bundle" if source.bundle else "receipt",
        receipt_sha256=source.receipt.sha256,
        requests=len(side.observations),
        outcomes={outcome: outcomes[outcome] for outcome in get_args(RequestOutcome)},
    )
