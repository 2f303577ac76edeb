"""What could not be compared, and what else may explain a difference. Each is a sentence or two, with its cause."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from markertrace.report.answers import count
from markertrace.studies.compare.builds import BuildFact
from markertrace.studies.compare.measures import Basis
from markertrace.studies.compare.pairs import Pair
from markertrace.studies.compare.sides import Observation, Side
from markertrace.studies.compare.wording import listing, tally

MAX_NOTES = 8


def of_pairing(a: Side, b: Side, basis: Basis, pairs: Sequence[Pair]) -> Iterator[str]:
    if bare := " and ".join(side.label for side in (a, b) if side.observations and not side.has_bodies):
        yield (
            f"The evidence of {bare} shows no prompts, seeds or temperatures; a run's bundle does. "
            "Such requests are taken to be independent, which repeats of one seeded or greedy request are not."
        )
        if not pairs:
            yield (
                "No request could be paired, so no tokens were compared. Receipts are paired only if both were made "
                "with the same --request files, one for each response."
            )
    elif not pairs:
        yield "No tokens were compared, as no request has the same prompt, seed and settings on both sides."
    if pairs and not basis.is_paired:
        yield f"Most requests have no partner, so the figures cover all, and not only the {count(len(pairs), 'pair')}."
    if not_kept := sum(pair.tokens == "not_kept" for pair in pairs):
        yield (
            f"The tokens of {count(not_kept, 'pair')} could not be compared. A receipt keeps only those of its first "
            "200 responses and of troubled ones. A log of markers only has none."
        )
    if other_prompts := sum(bool(pair.prompt_ids_differ) for pair in pairs):
        yield (
            f"In {count(other_prompts, 'pair')} the servers made different token ids of the same prompt. "
            "Check the chat templates and the tokenizers."
        )


def of_side(label: str, covered: Sequence[Observation]) -> Iterator[str]:
    """`covered` are those of its requests that the figures cover."""
    if undescribed := [each for each in covered if not each.is_described]:
        findings = tally(code for each in undescribed for code in each.findings)
        yield (
            f"Lengths and findings leave out {count(len(undescribed), 'request')} of {label} that no trace describes "
            f"to the end{f' (with {findings})' if findings else ''}."
        )
    if unchecked := sum(each.is_workers_word for each in covered):
        yield f"In {label}, the verdicts of {count(unchecked, 'request')} were not checked against a response."


def of_draws(basis: Basis) -> Iterator[str]:
    in_a, in_b = (len({each.draw for each in side}) for side in (basis.a, basis.b))
    if in_a < len(basis.a) or in_b < len(basis.b):
        yield (
            "Requests with one prompt and one seed, or with one prompt and greedy sampling, are not independent. "
            f"Tests and intervals count each such group once, which leaves {in_a:,} in A and {in_b:,} in B."
        )


def of_builds(builds: Sequence[BuildFact]) -> Iterator[str]:
    if missing := [fact.name for fact in builds if fact.result == "not_recorded"]:
        yield f"One side or both do not record these, so they may differ: {listing(missing, most=20)}."
    if pooled := [fact.name for fact in builds if len(fact.a) > 1 or len(fact.b) > 1]:
        yield f"A side pools servers that differ in {listing(pooled)}."
    if any(fact.result == "differs" and fact.name in ("model", "start marker") for fact in builds):
        yield "The models may differ. If their tokenizers do, token ids and lengths cannot be compared."


def of_receipts(a: Side, b: Side) -> Iterator[str]:
    head_a, head_b = a.source.head, b.source.head
    if head_a.rules != head_b.rules:
        yield f"A was judged under {head_a.rules} and B under {head_b.rules}, which may leave other requests unknown."
    if head_a.analyzer_sha256 != head_b.analyzer_sha256:
        yield "Different versions of markertrace wrote the receipts, and may count findings or lengths differently."
    labels = defaultdict(list)
    for side in (a, b):
        for note in dict.fromkeys(side.source.head.notes[:MAX_NOTES]):
            labels[note].append(side.label)
    yield from (f"{' and '.join(sides)}: {note}" for note, sides in labels.items())
