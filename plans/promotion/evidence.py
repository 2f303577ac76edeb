"""What a qualification's bundle says about an image."""

from __future__ import annotations

from dataclasses import dataclass

from markertrace.bundles import layout
from markertrace.bundles.manifest import read_document
from markertrace.bundles.verify import Bundle
from markertrace.errors import Refused
from markertrace.plans.qualification.results import GateOutcome
from markertrace.plans.recording.events import CandidateFacts
from markertrace.plans.run.outcome import RunOutcome
from markertrace.plans.spec.plan import Plan, parse_plan

QUALIFY_ADVICE = "Run `markertrace run qualify` against the image itself."


@dataclass(frozen=True)
class Evidence:
    labels: list[str]
    plan: Plan
    outcome: RunOutcome

    @property
    def candidate(self) -> CandidateFacts:
        return self.outcome.candidate or CandidateFacts()

    @property
    def gates(self) -> list[GateOutcome]:
        return self.outcome.qualification.gates if self.outcome.qualification else []

    @property
    def fingerprint(self) -> str:
        """The system_fingerprint of the replies that the gates judged. It is empty if they had none."""
        return self.outcome.qualification.system_fingerprint if self.outcome.qualification else ""


def evidence_in(bundle: Bundle) -> Evidence:
    """Only what the run itself sealed counts. Nothing that was added later can qualify an image."""
    sealed_by_run = {file.path for file in bundle.manifests[0].files}
    if layout.PLAN not in sealed_by_run or layout.OUTCOME not in sealed_by_run:
        raise Refused(f"{bundle.folder} is not the bundle of a run. {QUALIFY_ADVICE}")
    plan = parse_plan(bundle.read(layout.PLAN), bundle.folder / layout.PLAN)
    return Evidence(bundle.labels, plan, read_document(bundle.folder, layout.OUTCOME, RunOutcome))
