"""All that one run is given."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from markertrace.bundles.layout import Label
from markertrace.plans.recording.events import Mode
from markertrace.plans.spec.lock import Lock
from markertrace.plans.spec.plan import Plan, PlanFile
from markertrace.plans.spec.site import Site
from markertrace.plans.spec.swap import SwapFile
from markertrace.rehearsal.model import Chain
from markertrace.rehearsal.server import CpuServer
from markertrace.runtime_patches.image.build_record import Attestation


@dataclass
class Job:
    plan_file: PlanFile
    lock: Lock
    site: Site
    #: The bundle's folder, which must not exist yet.
    out: Path
    key: str | None = None
    swap: SwapFile | None = None
    cpu_server: CpuServer | None = None
    #: The CPU server's model, if it is not the usual one.
    chain: Chain | None = None
    #: In a rehearsal, this is run in place of the file's plan, and right answers are waived.
    scaled_plan: Plan | None = None
    attestation: Attestation | None = None
    #: More files for the bundle, by name.
    enclosures: Mapping[str, bytes] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def plan(self) -> Plan:
        return self.scaled_plan or self.plan_file.plan

    @property
    def mode(self) -> Mode:
        if self.swap:
            return "swap"
        return "cpu" if self.cpu_server else "attach"

    @property
    def labels(self) -> list[str]:
        labels: list[str] = [self.plan.purpose]
        if self.cpu_server:
            labels.append(Label.REHEARSAL)
        if self.lock.source.dirty:
            labels.append(Label.DIRTY_SOURCE)
        if self.cpu_server or self.plan.purpose == "diagnostic":
            labels.append(Label.NO_PROMOTION)
        return labels
