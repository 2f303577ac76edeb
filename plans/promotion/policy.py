"""Whether the evidence shows that an image may serve. It runs nothing and asks nobody.

An image may serve if one real qualification run passed every gate, on that very image and model revision, with no file
patched in place, and if the switch file has a way back. docs/reference/promotion.md lists the code of each objection.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import NamedTuple

from markertrace.analyzers.verdicts.codes import RECONCILED
from markertrace.bundles.layout import Label
from markertrace.format.header import CUDA, ROCM
from markertrace.plans.promotion.evidence import QUALIFY_ADVICE, Evidence
from markertrace.plans.promotion.switch import Switch
from markertrace.plans.qualification.results import GATES
from markertrace.plans.qualification.settings import CapacitySettings, CheckSettings, PreflightSettings, QualitySettings
from markertrace.plans.qualification.thinking import ThinkingControl


class Objection(NamedTuple):
    code: str
    message: str


def objections(evidence: Evidence, switch: Switch) -> list[Objection]:
    """All of them at once, since each new qualification costs a GPU run."""
    return [
        *_is_a_qualification(evidence),
        *_every_gate_passed(evidence),
        *_ran_on_this_image(evidence, switch),
        *_every_check_reached_it(evidence, switch),
        *_log_is_the_candidates(evidence),
        *_has_no_overlay(evidence, switch),
        *_has_a_way_back(switch),
    ]


def caveats(evidence: Evidence) -> Iterator[str]:
    """What does not stand in the way, and what whoever confirms should know."""
    yield from _plan_caveats(evidence)
    candidate = evidence.candidate
    if (digests := len(candidate.images)) > 1:
        yield f"The image command printed {digests} digests, and the run cannot tell which of them served."
    if candidate.overlay is None:
        yield "That no file was patched in place rests on the switch file's word."
    if candidate.selftest not in (None, CUDA):
        place = "ROCm" if candidate.selftest == ROCM else "a CPU"
        yield f"The candidate's selftest ran on {place}. This is not a CUDA run."
    if Label.DIRTY_SOURCE in evidence.labels:
        yield "The checks ran from a checkout with uncommitted changes."
    if unverified := [check.name for check in evidence.outcome.checks if check.status == "unverified"]:
        yield f"The run could not verify: {', '.join(unverified)}."


def _is_a_qualification(evidence: Evidence) -> Iterator[Objection]:
    labels = {*evidence.labels, *evidence.outcome.labels}
    # Every rehearsal is also labelled no-promotion and traced at step detail, which would only say the same again.
    is_rehearsal = Label.REHEARSAL in labels
    if is_rehearsal:
        message = f"This is a rehearsal: a tiny model on the CPU, and not your image. {QUALIFY_ADVICE}"
        yield Objection("rehearsal", message)
    if evidence.plan.purpose != "qualification" or (Label.NO_PROMOTION in labels and not is_rehearsal):
        message = f"This is a diagnostic run: it answers one question, and clears nothing. {QUALIFY_ADVICE}"
        yield Objection("diagnostic", message)
    elif evidence.candidate.traces_steps and not is_rehearsal:
        yield Objection(
            "diagnostic",
            "The server was traced at step detail, which is for diagnosis and voids capacity. "
            "Qualify it as it will serve, without MARKERTRACE_DETAIL=steps.",
        )
    if Label.PUBLIC in labels:
        yield Objection("public_copy", "This is a public copy, with its identifiers replaced. Promote the original.")


def _every_gate_passed(evidence: Evidence) -> Iterator[Objection]:
    gates = {gate.name: gate for gate in evidence.gates}
    if missing := [name for name in GATES if name not in gates]:
        message = f"These gates did not run: {', '.join(missing)}. The qualify plan has all three."
        yield Objection("gate_missing", message)
    failed_gates = [gate for gate in gates.values() if gate.status != "passed"]
    for gate in failed_gates:
        checks = ", ".join(f"{check.name} ({check.score})" for check in gate.checks if check.status != "passed")
        yield Objection("gate_failed", f"{gate.name} did not pass: {checks or 'the run ended first'}.")
    outcome = evidence.outcome
    if outcome.status != "passed" and not failed_gates:
        stops = " ".join(stop.message for stop in outcome.stopped)
        failed_checks = " ".join(check.detail for check in outcome.checks if check.failed)
        yield Objection("run_failed", f"The run did not pass. {stops or failed_checks or 'See its README.md.'}")


def _ran_on_this_image(evidence: Evidence, switch: Switch) -> Iterator[Objection]:
    candidate = evidence.candidate
    if not candidate.images:
        yield Objection("image_unverified", "The run did not see which image served. Qualify with --image-command.")
    elif switch.digest not in candidate.images:
        yield Objection("other_image", f"The gates ran on {', '.join(candidate.images)}, not on {switch.digest}.")
    if not candidate.revision:
        yield Objection(
            "revision_unverified",
            "The run did not see the model's revision. Qualify with --logs, or have --image-command print "
            "the server's --revision.",
        )
    elif candidate.revision != switch.revision:
        yield Objection("other_revision", f"The gates ran on revision {candidate.revision}, not on {switch.revision}.")


def _every_check_reached_it(evidence: Evidence, switch: Switch) -> Iterator[Objection]:
    """A gate passes on the checks that it ran, and on whichever servers answered them."""
    skipped = {name for gate in evidence.gates for name in gate.skipped}
    if unaccepted := sorted(skipped.difference(switch.accept_skipped)):
        yield Objection(
            "checks_skipped",
            "The plan skipped checks. Qualify with them, or if the image may serve without them, "
            f"add them to the switch file: accept_skipped = {json.dumps(unaccepted)}",
        )
    qualification = evidence.outcome.qualification
    if qualification and qualification.mixed_servers:
        cause = "The replies have more than one system_fingerprint, so other servers answered some checks."
        yield Objection("mixed_servers", f"{cause} {QUALIFY_ADVICE}")


def _log_is_the_candidates(evidence: Evidence) -> Iterator[Objection]:
    """This matters because the revision and the absence of an overlay are read from the log's header."""
    statuses = {choice.status for request in evidence.outcome.requests for choice in request.judged}
    if evidence.candidate.format and RECONCILED not in statuses:
        yield Objection(
            "log_unmatched",
            "None of the run's requests was reconciled with its log, which may be another server's. "
            "Check --logs, and that nothing between strips token ids.",
        )


def _has_no_overlay(evidence: Evidence, switch: Switch) -> Iterator[Objection]:
    if evidence.candidate.overlay:
        yield Objection(
            "overlay",
            "The candidate's files were patched in place, so its digest does not name the code that passed. "
            "Put the patches in a layer with `markertrace image build`, and qualify that image.",
        )
    elif evidence.candidate.overlay is None and not switch.vouch_no_overlay:
        yield Objection(
            "overlay_unverified",
            "The candidate was not traced, so nothing shows that its files were the image's own. "
            "Qualify it traced, with --logs, or set vouch_no_overlay = true in the switch file.",
        )


def _has_a_way_back(switch: Switch) -> Iterator[Objection]:
    if not switch.rollback:
        yield Objection("no_rollback", "The switch file declares no rollback. Add the commands that undo it.")


def _plan_caveats(evidence: Evidence) -> Iterator[str]:
    for gate in evidence.gates:
        if gate.skipped:
            yield f"The plan skips in {gate.name}: {', '.join(gate.skipped)}."
    checks = evidence.plan.checks
    if checks is None:
        return
    shipped = _sizes(CheckSettings(preflight=PreflightSettings()))
    smaller = [f"{name} {size} for {shipped[name]}" for name, size in _sizes(checks).items() if size < shipped[name]]
    if smaller:
        yield f"The plan asks less than the shipped one: {', '.join(smaller)}."
    if checks.thinking.label != ThinkingControl().label:
        yield f"The gates ran with {checks.thinking.label}. They say little of clients that do not send that."


def _sizes(checks: CheckSettings) -> dict[str, int]:
    """How much a plan asks. A gate that it leaves out counts with its defaults, which are the shipped plan's."""
    preflight = checks.preflight or PreflightSettings()
    capacity = checks.capacity or CapacitySettings()
    quality = checks.quality or QualitySettings()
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
