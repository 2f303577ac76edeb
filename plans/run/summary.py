"""An outcome in words: for the terminal, and as the bundle's README."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence

from markertrace.analyzers.findings.finding import POST_STOP_TAIL
from markertrace.bundles import replay
from markertrace.bundles.manifest import Analysis
from markertrace.plans.run.judged import JudgedClose
from markertrace.plans.run.outcome import NOT_EXERCISED, Outcome, Sent
from markertrace.plans.servers.incumbent import Restoration
from markertrace.text import printable

REHEARSAL, NO_PROMOTION, DIRTY = "rehearsal", "no-promotion", "dirty-source"
_MOST_REQUESTS = 20
_MEANINGS = {
    REHEARSAL: "A rehearsal: real vLLM and a tiny model on the CPU, through Triton's interpreter. It is not CUDA.",
    NO_PROMOTION: "No promotion: this run does not show that an image may serve.",
    DIRTY: "The checkout had uncommitted changes, so plan.lock names the source by its hash alone.",
}
_FUNCTIONAL = {
    "passed": "passed the strict-JSON smoke",
    "regressed": "REGRESSED: the strict-JSON smoke passed before the swap, and fails now",
    "failed_before_and_after": "not shown: the strict-JSON smoke failed both before and after, which is no regression",
    "failed": "failed the strict-JSON smoke",
    "not_run": "not tried",
}


def summary(outcome: Outcome) -> str:
    return "\n".join(map(printable, _lines(outcome)))


def _lines(outcome: Outcome) -> Iterator[str]:
    yield f"{outcome.plan}: {outcome.status} ({', '.join(outcome.labels) or 'no labels'})"
    yield f"Question: {outcome.question}"
    why = " (no response has such a close)" if outcome.answer == NOT_EXERCISED else ""
    yield f"Answer:   {outcome.answer}{why}"
    yield from (f"Stopped:  {each.code}: {each.message}" for each in outcome.stopped)
    yield ""
    yield f"Requests: {len(outcome.requests)} of at most {outcome.request_limit}"
    if outcome.qualification:
        yield from outcome.qualification.lines()
    else:
        few = len(outcome.requests) <= _MOST_REQUESTS
        for request in [each for each in outcome.requests if few or each.problem][:_MOST_REQUESTS]:
            yield from _request(request)
    yield from (f"  {each.name}: not sent, because {each.why}" for each in outcome.skipped)
    for number, each in enumerate(outcome.receipts):
        reasons = f" ({', '.join(each.reasons)})" if each.reasons else ""
        yield f"{'Beside it:' if number else 'Analysis:'} {each.status} under {each.rules}{reasons}"
    if not any(each.code == "gate_failed" for each in outcome.stopped):
        yield from (f"Failed: {check.name}: {check.detail}" for check in outcome.checks if check.status == "failed")
    for status, heading in (("unverified", "Not verified"), ("waived", "Waived")):
        if names := [check.name for check in outcome.checks if check.status == status]:
            yield f"{heading}: {', '.join(names)}"
    if outcome.restoration:
        yield from restoration_lines(outcome.restoration)


def _request(request: Sent) -> Iterator[str]:
    closes = [_close(close) for entry in request.judged for close in entry.closes]
    reasons = [reason for entry in request.judged for reason in entry.reasons]
    without_closes = "unknown" if reasons else "no close" if request.judged else "answered, not analyzed"
    answer = {True: "; right answer", False: "; wrong answer", None: ""}[request.right_answer]
    yield f"  {request.name}: {request.problem or ', '.join(closes) or without_closes}{answer}"
    if request.trace_problem:
        yield f"    trace: {request.trace_problem}"
        # The analyzer sees only the excerpt, so its guess at why that is empty would mislead.
        reasons = [reason for reason in reasons if reason.code not in ("no_trace", "no_matching_trace")]
    yield from (f"    {reason.code}: {reason.message}" for reason in reasons)
    findings = dict.fromkeys(finding.code for entry in request.judged for finding in entry.findings)
    findings.pop(POST_STOP_TAIL, None)
    if findings:
        yield f"    findings: {', '.join(findings)}"


def _close(close: JudgedClose) -> str:
    text = f"index {close.index} {close.verdict}"
    if isinstance(close.probability, float):
        anyway = "; the model would have closed there anyway" if close.was_argmax else ""
        text += f" (p={close.probability:.2g} before the store{anyway})"
    return text


def restoration_lines(restoration: Restoration) -> Iterator[str]:
    if restoration.operational == "not_needed":
        yield "Restoration: not needed; the incumbent was never stopped"
        return
    unverified = [check.name for check in restoration.checks if check.status == "unverified"]
    gaps = f" (not verified: {', '.join(unverified)})" if unverified else ""
    yield f"Operational restoration: {'restored' if restoration.operational == 'restored' else 'FAILED'}{gaps}"
    yield from (f"  {check.name}: {check.detail}" for check in restoration.checks if check.status == "failed")
    failures = (f"  {ran.what} {ran.problem}; its output is in restoration.json" for ran in restoration.failed_commands)
    yield from dict.fromkeys(failures)
    yield f"Functional acceptance: {_FUNCTIONAL[restoration.functional]}"


def readme(outcome: Outcome, analyses: Sequence[Analysis]) -> str:
    """Whatever a plan or a server wrote is inside a code block, where it stays text."""
    parts = [f"# Evidence of one run of `{outcome.plan}`", "## Finding", _block(summary(outcome))]
    parts += ["## Limits", "\n".join(f"- {limit}" for limit in _limits(outcome))]
    gaps = [f"{c.name}, {c.status}: {c.detail}" for c in outcome.checks if c.status in ("unverified", "waived")]
    if gaps or outcome.notes:
        parts += ["What was not verified, and other notes:", _block("\n".join(map(printable, gaps + outcome.notes)))]
    parts += [
        "## Check it",
        "In this folder, `sha256sum -c SHA256SUMS` checks each file. `manifest.json` gives their roles.",
    ]
    for analysis, receipted in zip(analyses, outcome.receipts, strict=True):
        command = " \\\n  ".join(replay.command_of(analysis))
        parts += [
            f"From the root of a markertrace checkout, with nothing installed and `BUNDLE` set to this folder, "
            f"this repeats `{analysis.receipt}`:",
            f"```sh\n{command}\n```",
            f"Expected exit code: {0 if receipted.status == 'reconciled' else 1} ({receipted.status}).",
        ]
    if not analyses:
        parts.append("There is no analysis to repeat: the run got no reply with a trace.")
    return "\n\n".join(parts) + "\n"


def _limits(outcome: Outcome) -> Iterator[str]:
    yield from (_MEANINGS[label] for label in outcome.labels if label in _MEANINGS)
    yield "It speaks of these requests alone. It gives no rate, and says nothing of earlier ones."
    if outcome.receipts:
        yield "Forced means that the budget stored the token. Sampled means only that the budget did not write it."
        yield "The logs here are an excerpt: headers, selftest receipts and this run's own records."
    if outcome.candidate and outcome.candidate.traces_steps:
        yield "Step detail was traced, so no timing here is a measure of performance."


def _block(text: str) -> str:
    return textwrap.indent(text, "    ")
