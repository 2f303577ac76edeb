"""The sentences that the terminal and the page share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from markertrace.chance import percent
from markertrace.report.answers import count
from markertrace.studies.budget.curve import Curve, Estimate, Need, requests_needed
from markertrace.studies.budget.needs import LeftOut
from markertrace.studies.budget.sample import Sample
from markertrace.studies.budget.study import Study
from markertrace.text import shorten

MAX_NAMED = 4
POOLING = (
    "Pooling assumes that budgets were not chosen by difficulty. "
    "If harder requests were given other budgets or caps than easier ones, these figures are biased."
)


class Answer(NamedTuple):
    headline: str
    detail: str


def answer(study: Study) -> Answer:
    target, curve = f"{study.target * 100:g}%", study.curve
    if curve is None:
        return Answer("No estimate: no request can be used.", "Analyze the logs of a traced server, and give that.")
    if study.suggested is None:
        return Answer(f"This data cannot show which budget forces at most {target}.", _what_is_lacking(study, curve))
    (estimate,) = curve.at([study.suggested])
    return Answer(
        f"A budget of {study.suggested:,} forces at most {target} of requests.",
        f"It would force {_about(estimate)}, and is the smallest budget whose upper bound meets {target}.",
    )


def interval(estimate: Estimate) -> str:
    if estimate.low is None or estimate.high is None:
        return "past what the data covers"
    return f"{percent(estimate.low)} to {percent(estimate.high)}"


def _about(estimate: Estimate) -> str:
    return f"about {percent(estimate.forced_share or 0)} (95% interval: {interval(estimate)})"


def _what_is_lacking(study: Study, curve: Curve) -> str:
    (last,) = curve.at([curve.longest])
    used, needed = len(study.sample.needs), requests_needed(study.target)
    if (last.forced_share or 0) > study.target:
        too_few = f", in at least {needed:,} requests" if used < needed else ""
        return (
            f"The data ends at a budget of {last.budget:,}, which would still force {_about(last)}. "
            f"Give the reasoning more room, with a larger budget or none and a cap to match{too_few}."
        )
    return (
        f"A budget of {last.budget:,} would force {_about(last)}. "
        f"Too few requests went that far to rule out more: it takes at least {needed:,} with room to finish."
    )


def accounting(sample: Sample) -> list[tuple[int, str, list[tuple[int, str]]]]:
    """Where every request went: a count, its heading, and the counts that make it up."""
    kinds = Counter(map(_kind, sample.needs))
    repeats = [
        (sample.given_twice, "given more than once"),
        (sample.same_draw, "the same prompt and seed as another, so the same reasoning"),
    ]
    groups = {
        "used": [(number, kind) for kind, number in kinds.most_common()],
        "left out": [(sample.left_out[why], why.value) for why in LeftOut],
        "repeats, not counted again": repeats,
    }
    totals = {heading: sum(number for number, _ in parts) for heading, parts in groups.items()}
    return [
        (totals[heading], heading, [part for part in parts if part[0]])
        for heading, parts in groups.items()
        if totals[heading] or heading == "used"
    ]


def _kind(need: Need) -> str:
    if not need.is_censored:
        return "ended the reasoning unforced" if need.tokens else "opened no span, so no budget can force them"
    if need.tokens == need.budget:
        return "used the whole budget, and wanted at least that"
    return "cut off by a cap, a stop string, an abort or the log's end, and wanted at least that much"


def notes(sample: Sample) -> Iterator[str]:
    """What a reader must know before quoting the figures."""
    yield from _pooled(sample)
    if empty := [each.name for each in sample.inputs if not each.records]:
        yield f"There is no request in {_some(empty)}."
    if sample.forced_and_left_out:
        yield f"The budget forced {sample.forced_and_left_out:,} of those left out, so the true shares may be higher."
    if sample.not_reconciled:
        yield f"Of those used, {sample.not_reconciled:,} came from the workers' trace, unchecked against a response."
    for held, requests in sorted(sample.guesses.items()):
        yield (
            f"For {count(requests, 'request')}, an earlier release did not record how many tokens follow the open "
            f"marker in the prompt, which count against the budget. That was taken to be {held:,}. "
            "Analyze the logs again for exact figures."
        )
    if len({each.questions for each in sample.accuracy}) > 1:
        yield "The budgets were not all run on the same questions, so their right answers may differ for that reason."
    if sample.needs:
        yield POOLING


def _pooled(sample: Sample) -> Iterator[str]:
    models = sorted({build.model for build in sample.builds if build.model})
    builds = sorted({build.vllm for build in sample.builds if build.vllm})
    if len(models) > 1:
        yield f"This pools {len(models):,} models: {_some(models)}. Estimate for each by itself, as lengths differ."
    if len(builds) > 1:
        yield f"This pools {len(builds):,} builds: {_some(builds)}."
    detailed = [build for build in sample.builds if build.details]
    if len(detailed) > len({(build.model, build.vllm) for build in detailed}):
        yield "This pools servers whose sources, runner or model revision differ. `markertrace compare` shows how."
    if sample.unnamed_starts and sample.unnamed_starts + len(builds) > 1:
        what = "build" if all(build.model for build in sample.builds) else "model and build"
        yield f"Some inputs do not name their {what}, so this may pool different ones."


def _some(names: Iterable[str]) -> str:
    names = list(names)
    more = [f"and {len(names) - MAX_NAMED:,} more"] if len(names) > MAX_NAMED else []
    return "; ".join([*map(shorten, names[:MAX_NAMED]), *more])
