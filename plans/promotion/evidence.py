"""Whether a bundle shows that an image may serve. Pure: it runs nothing and asks nobody."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass

from markertrace.bundles.layout import Label
from markertrace.bundles.manifest import read_document
from markertrace.bundles.verify import Bundle
from markertrace.errors import Refused
from markertrace.plans.promotion.switch import Switch
from markertrace.plans.qualification.results import GATES, Finding, Gate
from markertrace.plans.qualification.settings import Capacity, Checks, Preflight, Quality
from markertrace.plans.qualification.thinking import Control
from markertrace.plans.recording.events import Seen
from markertrace.plans.run import sealing
from markertrace.plans.run.outcome import Outcome
from markertrace.plans.run.summary import DIRTY, NO_PROMOTION, REHEARSAL
from markertrace.plans.spec.plan import Plan, parse_plan

_AGAIN = "Run `markertrace run qualify` against the image itself."


@dataclass(frozen=True)
class Evidence:
    labels: list[str]
    plan: Plan
    outcome: Outcome

    @property
    def candidate(self) -> Seen:
        return self.outcome.candidate or Seen()

    @property
    def gates(self) -> list[Gate]:
        return self.outcome.qualification.gates if self.outcome.qualification else []

    @property
    def fingerprint(self) -> str:
        return self.outcome.qualification.system_fingerprint if self.outcome.qualification else ""


def evidence_in(bundle: Bundle) -> Evidence:
    """Only what the run itself sealed counts. Nothing that was added later can qualify an image."""
    sealed = {entry.path for entry in bundle.manifests[0].files}
    if not sealed >= {sealing.PLAN, sealing.OUTCOME}:
        raise Refused(f"{bundle.folder} is not the bundle of a run. {_AGAIN}")
    plan = parse_plan(bundle.read(sealing.PLAN), bundle.folder / sealing.PLAN)
    return Evidence(bundle.labels, plan, read_document(bundle.folder, sealing.OUTCOME, Outcome))


def objections(evidence: Evidence, switch: Switch) -> list[Finding]:
    """All of them at once, since each new qualification costs a GPU run."""
    found = [*_kind_of_run(evidence), *_gates(evidence), *_identity(evidence.candidate, switch)]
    found += [*_coverage(evidence, switch), *_log_is_the_candidates(evidence), *_overlay(evidence, switch)]
    if not switch.back:
        found.append(Finding("no_rollback", "The switch file declares no rollback. Add the commands that undo it."))
    return found


def caveats(evidence: Evidence) -> Iterator[str]:
    """What does not stand in the way, and what whoever confirms should know."""
    yield from (f"The plan skips in {gate.name}: {', '.join(gate.skipped)}." for gate in evidence.gates if gate.skipped)
    if checks := evidence.plan.checks:
        if smaller := list(_smaller_than_shipped(checks)):
            yield f"The plan asks less than the shipped one: {', '.join(smaller)}."
        if checks.thinking.label != Control().label:
            yield f"The gates ran with {checks.thinking.label}. They say little of clients that do not send that."
    if len(images := evidence.candidate.images) > 1:
        yield f"The image command printed {len(images)} digests, and the run cannot tell which of them served."
    if evidence.candidate.overlay is None:
        yield "That no file was patched in place rests on the switch file's word."
    if evidence.candidate.selftest == "cpu":
        yield "The candidate's selftest ran on a CPU. This is not a CUDA run."
    if DIRTY in evidence.labels:
        yield "The checks ran from a checkout with uncommitted changes."
    if unverified := [check.name for check in evidence.outcome.checks if check.status == "unverified"]:
        yield f"The run could not verify: {', '.join(unverified)}."


def _smaller_than_shipped(checks: Checks) -> Iterator[str]:
    shipped = _sizes(Checks(preflight=Preflight(), capacity=Capacity(), quality=Quality()))
    return (f"{name} {size} for {shipped[name]}" for name, size in _sizes(checks).items() if size < shipped[name])


def _sizes(checks: Checks) -> dict[str, int]:
    preflight, capacity, quality = (
        checks.preflight or Preflight(),
        checks.capacity or Capacity(),
        checks.quality or Quality(),
    )
    return {
        "needle_tokens": preflight.needle_tokens,
        "concurrent_calls": preflight.concurrent_calls,
        "repeats": preflight.repeats,
        "controls": len(preflight.controls),
        "prompt_tokens": capacity.prompt_tokens,
        "requests": sum(level.requests for level in capacity.levels),
        "concurrency": max(level.concurrency for level in capacity.levels),
        "attempts": quality.attempts,
        "context_tokens": max(quality.context_tokens),
    }


def _coverage(evidence: Evidence, switch: Switch) -> Iterator[Finding]:
    """A gate passes on the checks that it ran, and on whichever servers answered them."""
    if skipped := sorted({name for gate in evidence.gates for name in gate.skipped} - {*switch.accept_skipped}):
        yield Finding(
            "checks_skipped",
            "The plan skipped checks. Qualify with them, or if the image may serve without them, "
            f"add them to the switch file: accept_skipped = {json.dumps(skipped)}",
        )
    if evidence.outcome.qualification and evidence.outcome.qualification.mixed_servers:
        yield Finding(
            "mixed_servers",
            f"The replies have more than one system_fingerprint, so other servers answered some checks. {_AGAIN}",
        )


def _kind_of_run(evidence: Evidence) -> Iterator[Finding]:
    labels = {*evidence.labels, *evidence.outcome.labels}
    if REHEARSAL in labels:
        yield Finding("rehearsal", f"This is a rehearsal: a tiny model on the CPU, and not your image. {_AGAIN}")
    if evidence.plan.purpose != "qualification" or (NO_PROMOTION in labels and REHEARSAL not in labels):
        yield Finding("diagnostic", f"This is a diagnostic run: it answers one question, and clears nothing. {_AGAIN}")
    elif evidence.candidate.traces_steps and REHEARSAL not in labels:
        yield Finding(
            "diagnostic",
            "The server was traced at step detail, which is for diagnosis and voids capacity. "
            "Qualify it as it will serve, without MARKERTRACE_DETAIL=steps.",
        )
    if Label.PUBLIC in labels:
        yield Finding("public_copy", "This is a public copy, with its identifiers replaced. Promote the original.")


def _gates(evidence: Evidence) -> Iterator[Finding]:
    outcome, ran = evidence.outcome, {gate.name: gate for gate in evidence.gates}
    if missing := [name for name in GATES if name not in ran]:
        yield Finding("gate_missing", f"These gates did not run: {', '.join(missing)}. The qualify plan has all three.")
    failed = [gate for gate in ran.values() if gate.status != "passed"]
    for gate in failed:
        checks = ", ".join(f"{check.name} ({check.score})" for check in gate.checks if check.status != "passed")
        yield Finding("gate_failed", f"{gate.name} did not pass: {checks or 'the run ended first'}.")
    if outcome.status != "passed" and not failed:
        causes = [each.message for each in outcome.stopped] or [
            c.detail for c in outcome.checks if c.status == "failed"
        ]
        yield Finding("run_failed", f"The run did not pass. {' '.join(causes) or 'See its README.md.'}")


def _identity(seen: Seen, switch: Switch) -> Iterator[Finding]:
    if not seen.images:
        yield Finding("image_unverified", "The run did not see which image served. Qualify with --image-command.")
    elif switch.digest not in seen.images:
        yield Finding("other_image", f"The gates ran on {', '.join(seen.images)}, not on {switch.digest}.")
    if not seen.revision:
        yield Finding(
            "revision_unverified",
            "The run did not see the model's revision. Qualify with --logs, or have --image-command print "
            "the server's --revision.",
        )
    elif seen.revision != switch.revision:
        yield Finding("other_revision", f"The gates ran on revision {seen.revision}, not on {switch.revision}.")


def _log_is_the_candidates(evidence: Evidence) -> Iterator[Finding]:
    """The revision and the absence of an overlay are read from the log's header."""
    statuses = {entry.status for request in evidence.outcome.requests for entry in request.judged}
    if evidence.candidate.format and "reconciled" not in statuses:
        yield Finding(
            "log_unmatched",
            "None of the run's requests was reconciled with its log, which may be another server's. "
            "Check --logs, and that nothing between strips token ids.",
        )


def _overlay(evidence: Evidence, switch: Switch) -> Iterator[Finding]:
    if evidence.candidate.overlay:
        yield Finding(
            "overlay",
            "The candidate's files were patched in place, so its digest does not name the code that passed. "
            "Put the patches in a layer with `markertrace image build`, and qualify that image.",
        )
    elif evidence.candidate.overlay is None and not switch.vouch_no_overlay:
        yield Finding(
            "overlay_unverified",
            "The candidate was not traced, so nothing shows that its files were the image's own. "
            "Qualify it traced, with --logs, or set vouch_no_overlay = true in the switch file.",
        )
