"""One run, from an empty folder to a sealed bundle: set up, inspect, send, inspect again, put back, seal."""

from __future__ import annotations

import asyncio
import contextlib
import shutil
from collections.abc import Iterator

from markertrace.bundles import layout
from markertrace.bundles.manifest import encode
from markertrace.errors import MarkertraceError
from markertrace.files import require_new
from markertrace.plans.api.client import Client
from markertrace.plans.api.keys import Redactor
from markertrace.plans.capture.follower import LogFollower
from markertrace.plans.recording.events import Phase, RunNote, RunStarted, RunStopped
from markertrace.plans.recording.halt import Halt
from markertrace.plans.recording.interruption import Interruption
from markertrace.plans.recording.journal import Journal
from markertrace.plans.recording.progress import Progress
from markertrace.plans.recording.sender import Sender
from markertrace.plans.run.context import RunContext, Work
from markertrace.plans.run.job import Job
from markertrace.plans.run.outcome import RunOutcome
from markertrace.plans.run.probe import send_cases
from markertrace.plans.run.qualify import run_gates
from markertrace.plans.run.sealing import seal_run
from markertrace.plans.run.sweep import send_sweep
from markertrace.plans.servers.inspection import Inspector
from markertrace.plans.servers.lifecycle import AttachedLifecycle, CpuLifecycle, ServerLifecycle
from markertrace.plans.servers.requirements import Requirements
from markertrace.plans.servers.swapping import SwapLifecycle
from markertrace.plans.spec.lock import patches_of
from markertrace.plans.spec.plan import Plan
from markertrace.plans.spec.site import site_for_bundle


def run(job: Job) -> RunOutcome:
    """Raises only if the run cannot begin, or its folder cannot be sealed. All else is in the outcome."""
    client = Client(job.site.endpoint, job.key)  # first, as it refuses a bad key before there is a folder
    progress = Progress()
    with Interruption() as interruption, contextlib.closing(_begin_bundle(job, progress)) as journal:
        lifecycle = _lifecycle_for(job, journal, interruption, progress)
        asyncio.run(_work_then_restore(job, lifecycle, client, journal, interruption))
        return seal_run(job.plan, journal)


async def collect_and_restore(lifecycle: ServerLifecycle, journal: Journal, follower: LogFollower) -> None:
    """Save the log's excerpt, which may go with the candidate, and then put things back. Each step is always tried."""
    with _errors_recorded(journal):
        await follower.catch_up()
    with _errors_recorded(journal):
        follower.save()
    if not isinstance(lifecycle, AttachedLifecycle):
        journal.record_after(Phase("restore"))
    with _errors_recorded(journal):
        await lifecycle.put_back()


def _begin_bundle(job: Job, progress: Progress) -> Journal:
    job.out.parent.mkdir(parents=True, exist_ok=True)
    require_new(job.out)
    job.out.mkdir()
    files = {
        layout.PLAN: job.plan_file.content,
        layout.LOCK: encode(job.lock),
        layout.SITE: encode(site_for_bundle(job.site, job.out, job.swap, job.key)),
        **{layout.saved_request_name(case): body for case, body in job.plan_file.saved_requests.items()},
        **job.enclosures,
    }
    if job.swap:
        files[layout.SWAP] = Redactor(job.key).in_command(job.swap.content)
    try:
        journal = Journal(job.out, job.key, progress.show_event)
        journal.reserve_space()
        for name, content in files.items():
            journal.write_file(name, content)
        journal.record_before(RunStarted(job.mode, job.labels))
    except OSError as error:
        shutil.rmtree(job.out)
        advice = "Nothing was touched; free some space."
        raise MarkertraceError(f"Cannot write to {job.out}: {error.strerror}. {advice}") from None
    for text in job.notes:
        journal.record_after(RunNote(text))
    return journal


def _lifecycle_for(job: Job, journal: Journal, interruption: Interruption, progress: Progress) -> ServerLifecycle:
    def while_vllm_starts() -> None:
        interruption.raise_if_signalled()
        progress.remind("vLLM is still starting")

    if job.cpu_server:
        return CpuLifecycle(job.cpu_server, journal, while_vllm_starts, job.chain)
    if job.swap:
        return SwapLifecycle(job.swap, job.plan.limits, job.key, journal, progress.remind)
    return AttachedLifecycle()


async def _work_then_restore(
    job: Job, lifecycle: ServerLifecycle, client: Client, journal: Journal, interruption: Interruption
) -> None:
    follower = LogFollower(job.site, journal)
    try:
        with _errors_recorded(journal):
            async with client:
                await interruption.allow(_set_up_and_work(job, lifecycle, client, journal, follower))
    except asyncio.CancelledError:
        journal.record_after(RunStopped("interrupted", f"{interruption.signal_name} ended the run."))
    finally:
        await collect_and_restore(lifecycle, journal, follower)


async def _set_up_and_work(
    job: Job, lifecycle: ServerLifecycle, client: Client, journal: Journal, follower: LogFollower
) -> None:
    plan = job.plan
    requirements = Requirements(plan, patches_of(job.plan_file), job.attestation, on_cpu_server=job.mode == "cpu")
    await lifecycle.set_up(follower)

    journal.record_before(Phase("inspect"))
    inspector = Inspector(requirements, client, follower, journal)
    inspection = await inspector.inspect()

    journal.record_before(Phase("send"))
    context = RunContext(
        plan=plan,
        candidate=inspection.facts,
        client=client,
        sender=Sender(client, journal, plan.limits),
        follower=follower,
        journal=journal,
        waive_answers=job.scaled_plan is not None,
    )
    halted = False
    try:
        await _work_of(plan)(context)
    except Halt as halt:
        journal.record_after(_stop_for(halt))
        halted = True

    journal.record_before(Phase("inspect-again"))
    await inspector.inspect_again(inspection, after_failure=halted)


def _work_of(plan: Plan) -> Work:
    if plan.checks:
        return run_gates
    return send_sweep if plan.sweep else send_cases


@contextlib.contextmanager
def _errors_recorded(journal: Journal) -> Iterator[None]:
    """Whatever goes wrong inside, the bundle must say so and the incumbent must come back."""
    try:
        yield
    except Exception as error:
        journal.record_after(_stop_for(error))


def _stop_for(error: Exception) -> RunStopped:
    if isinstance(error, Halt):
        return RunStopped(error.code, str(error))
    if isinstance(error, OSError):
        return RunStopped("io_error", f"{error}. Nothing is sent that cannot be recorded first; check the disk.")
    if isinstance(error, MarkertraceError):
        return RunStopped("refused", str(error))
    return RunStopped("internal_error", f"{error!a}. This is a fault in markertrace; please report it.")
