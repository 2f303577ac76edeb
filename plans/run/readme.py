"""The bundle's README.md: what the run found, the limits of that, and how to check it."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from markertrace.analyzers.verdicts.codes import RECONCILED
from markertrace.bundles import replay
from markertrace.bundles.layout import REPRODUCTION, REQUESTS, RESPONSES, Label
from markertrace.bundles.manifest import Analysis
from markertrace.format.header import CPU
from markertrace.plans.run.outcome import RunOutcome
from markertrace.plans.run.reproduction import CAUTION
from markertrace.plans.run.summary import summary
from markertrace.plans.spec.trials import REPLACED_MEMBERS
from markertrace.text import printable

#: A command line cannot name the files of a long sweep one by one.
MAX_NAMED_FILES = 200
_LABEL_TEXT: dict[str, str] = {
    Label.REHEARSAL: "A rehearsal: real vLLM and a tiny model on the CPU, through Triton's interpreter. "
    "It is not CUDA.",
    Label.NO_PROMOTION: "No promotion: this run does not show that an image may serve.",
    Label.DIRTY_SOURCE: "The checkout had uncommitted changes, so plan.lock names the source by its hash alone.",
}


def readme(outcome: RunOutcome, analyses: Sequence[Analysis], may_reproduce: bool = True) -> str:
    """`may_reproduce` is false for a public copy that has no reproduce.toml."""
    paragraphs = [
        f"# Evidence of one run of `{outcome.plan}`",
        "## Finding",
        _code_block(summary(outcome)),
        *(_reproduction_paragraphs(outcome) if may_reproduce else ()),
        "## Limits",
        "\n".join(f"- {limit}" for limit in _limits(outcome)),
        *_note_paragraphs(outcome),
        "## Check it",
        "In this folder, `sha256sum -c SHA256SUMS` checks each file. `manifest.json` gives their roles.",
        *_replay_paragraphs(outcome, analyses),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _reproduction_paragraphs(outcome: RunOutcome) -> Iterator[str]:
    if outcome.sweep and outcome.sweep.hit:
        yield "## See it again"
        yield f"`{REPRODUCTION}` is a plan for that one request. With `BUNDLE` set to this folder, from outside it:"
        yield _code_block(reproduce_command(outcome, f'"$BUNDLE/{REPRODUCTION}"'))
        yield CAUTION


def reproduce_command(outcome: RunOutcome, plan_argument: str) -> str:
    where = "--rehearse" if Label.REHEARSAL in outcome.labels else "--endpoint URL --logs PATH"
    return f"markertrace run {plan_argument} {where} --out again"


def _limits(outcome: RunOutcome) -> Iterator[str]:
    yield from (_LABEL_TEXT[label] for label in outcome.labels if label in _LABEL_TEXT)
    if outcome.candidate and outcome.candidate.selftest == CPU and Label.REHEARSAL not in outcome.labels:
        yield "The server's selftest ran on a CPU, in Triton's interpreter. This is not a CUDA run."
    if outcome.sweep:
        yield "Its rates are for these cases and settings on this server, and not for other traffic."
    else:
        yield "It speaks of these requests alone. It gives no rate, and says nothing of earlier ones."
    if outcome.receipts:
        yield "Forced means that the budget stored the token. Sampled means only that the budget did not write it."
        yield "The logs here are an excerpt: headers, selftest receipts and this run's own records."
    if outcome.candidate and outcome.candidate.traces_steps:
        yield "Step detail was traced, so no timing here is a measure of performance."


def _note_paragraphs(outcome: RunOutcome) -> Iterator[str]:
    open_checks = [check for check in outcome.checks if check.status in ("unverified", "waived")]
    lines = [f"{check.name}, {check.status}: {check.detail}" for check in open_checks]
    lines += [note for note in outcome.notes if not note.startswith(REPLACED_MEMBERS)]  # the summary has those
    if lines:
        yield "What was not verified, and other notes:"
        yield _code_block("\n".join(map(printable, lines)))


def _replay_paragraphs(outcome: RunOutcome, analyses: Sequence[Analysis]) -> Iterator[str]:
    if not analyses:
        yield "There is no analysis to repeat: the run got no reply with a trace."
    for analysis, receipt in zip(analyses, outcome.receipts, strict=True):
        if len(analysis.responses) > MAX_NAMED_FILES:
            if len(analysis.responses) < len(outcome.requests):  # the folders hold files that were not analyzed
                yield f"`markertrace bundle replay` on this folder repeats `{analysis.receipt}` ({receipt.status})."
                continue
            analysis = replace(analysis, responses=[RESPONSES], requests=[REQUESTS])
        command = " \\\n  ".join(replay.command_of(analysis))
        exit_code = 0 if receipt.status == RECONCILED else 1
        yield (
            "From the root of a markertrace checkout, with nothing installed and `BUNDLE` set to this folder, "
            f"this repeats `{analysis.receipt}`:"
        )
        yield f"```sh\n{command}\n```"
        yield f"Expected exit code: {exit_code} ({receipt.status})."


def _code_block(text: str) -> str:
    """Whatever a plan or a server wrote goes in one of these, where it stays text."""
    return textwrap.indent(text, "    ")
