"""One run, from an empty folder to a sealed bundle: set up, inspect, send, inspect again, put back, seal."""

from __future__ import annotations

import asyncio
import contextlib
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from markertrace.bundles.manifest import encode
from markertrace.errors import MarkertraceError
from markertrace.files import require_new
from markertrace.plans.api.client import Client
from markertrace.plans.capture.follower import Trail
from markertrace.plans.recording.events import Begun, Noted, Phase, Stopped
from markertrace.plans.recording.interruption import Interruption
from markertrace.plans.recording.journal import Journal
from markertrace.plans.recording.progress import Progress
from markertrace.plans.recording.sender import Halt, Sender
from markertrace.plans.run import sealing, summary
from markertrace.plans.run.context import Session, Work
from markertrace.plans.run.outcome import Outcome
from markertrace.plans.run.probe import probe
from markertrace.plans.run.qualify import examine
from markertrace.plans.servers.inspection import Inspector
from markertrace.plans.servers.lifecycle import Attached, OnCpu, Stage, Swapped
from markertrace.plans.spec import lock
from markertrace.plans.spec.plan import Plan, PlanFile
from markertrace.plans.spec.site import Site, SwapFile, placed
from markertrace.rehearsal.server import CpuServer
from markertrace.runtime_patches.image.build_record import Attestation


def work_of(plan: Plan) -> Work:
    """What this plan does with a candidate that has passed its checks."""
    return examine if plan.checks else probe


@dataclass
class Run:
    file: PlanFile
    lock: lock.Lock
    site: Site
    out: Path
    key: str | None = None
    swap: SwapFile | None = None
    cpu_server: CpuServer | None = None
    #: The plan as a rehearsal runs it, with right answers waived.
    scaled: Plan | None = None
    attestation: Attestation | None = None
    #: More files for the bundle, by name.
    enclosures: Mapping[str, bytes] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def plan(self) -> Plan:
        return self.scaled or self.file.plan

    @property
    def labels(self) -> list[str]:
        diagnostic = self.plan.purpose == "diagnostic"
        present = {
            self.plan.purpose: True,
            summary.REHEARSAL: self.cpu_server,
            summary.DIRTY: self.lock.source.dirty,
            summary.NO_PROMOTION: diagnostic or self.cpu_server,
        }
        return [label for label, applies in present.items() if applies]


def run(job: Run) -> Outcome:
    """Raises only if the run cannot begin, or its folder cannot be sealed. All else is in the outcome."""
    client, progress = Client(job.site.endpoint, job.key), Progress()
    with Interruption() as interruption, contextlib.closing(_begin(job, progress)) as journal:
        asyncio.run(_conduct(job, _stage(job, interruption, progress), client, journal, interruption))
        return sealing.close(job.plan, journal)


def _begin(job: Run, progress: Progress) -> Journal:
    job.out.parent.mkdir(parents=True, exist_ok=True)
    require_new(job.out)
    job.out.mkdir()
    files = {
        sealing.PLAN: job.file.content,
        sealing.LOCK: encode(job.lock),
        sealing.SITE: encode(placed(job.site, job.out, job.swap, job.key)),
        **({sealing.SWAP: job.swap.stored(job.key)} if job.swap else {}),
        **job.enclosures,
    }
    try:
        journal = Journal(job.out, job.key, progress)
        journal.reserve_space()
        for name, content in files.items():
            journal.write(name, content)
        journal.commit(Begun("swap" if job.swap else "cpu" if job.cpu_server else "attach", job.labels))
    except OSError as error:
        shutil.rmtree(job.out)
        raise MarkertraceError(
            f"Cannot write to {job.out}: {error.strerror}. Nothing was touched; free some space."
        ) from None
    for text in job.notes:
        journal.note(Noted(text))
    return journal


def _stage(job: Run, interruption: Interruption, progress: Progress) -> Stage:
    def waiting() -> None:
        interruption.check()
        progress.still("vLLM is still starting")

    if job.cpu_server:
        return OnCpu(job.cpu_server, waiting)
    return Swapped(job.swap, job.plan.limits, job.key, progress.still) if job.swap else Attached()


async def _conduct(job: Run, stage: Stage, client: Client, journal: Journal, interruption: Interruption) -> None:
    trail = Trail(job.site, journal)
    try:
        async with client:
            await interruption.allow(_work(job, stage, client, journal, trail))
    except asyncio.CancelledError:
        journal.note(Stopped("interrupted", f"{interruption.name} ended the run."))
    except Exception as error:  # whatever it was, the bundle must say so and the incumbent must come back
        journal.note(stop_for(error))
    finally:
        await wind_up(stage, journal, trail)


async def _work(job: Run, stage: Stage, client: Client, journal: Journal, trail: Trail) -> None:
    plan, patches = job.plan, lock.patches_of(job.file)
    await stage.set_up(journal, trail)
    journal.commit(Phase("inspect"))
    inspector = Inspector(plan, job.site, client, trail, journal, patches, job.attestation, bool(job.cpu_server))
    seen = await inspector.before()
    journal.commit(Phase("send"))
    session = Session(plan, seen, client, Sender(client, journal, plan.limits), trail, journal, bool(job.scaled))
    halted = False
    try:
        await work_of(plan)(session)
    except Halt as halt:
        journal.note(stop_for(halt))
        halted = True
    journal.commit(Phase("inspect-again"))
    await inspector.again(after_failure=halted)


async def wind_up(stage: Stage, journal: Journal, trail: Trail) -> None:
    try:
        try:
            await trail.catch_up()
        finally:
            trail.save()
    except Exception as error:
        journal.note(stop_for(error))
    if not isinstance(stage, Attached):
        journal.note(Phase("restore"))
    try:
        await stage.put_back(journal)
    except Exception as error:
        journal.note(stop_for(error))


def stop_for(error: Exception) -> Stopped:
    if isinstance(error, Halt):
        return Stopped(error.code, str(error))
    if isinstance(error, OSError):
        return Stopped("io_error", f"{error}. Nothing is sent that cannot be recorded first; check the disk.")
    if isinstance(error, MarkertraceError):
        return Stopped("refused", str(error))
    return Stopped("internal_error", f"{error!a}. This is a fault in markertrace; please report it.")
