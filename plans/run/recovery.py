"""Finishes what a killed run left undone. It never sends a plan's request."""

from __future__ import annotations

import asyncio
import contextlib
import shutil
from pathlib import Path

from markertrace.bundles import manifest, seal
from markertrace.bundles.layout import JOURNAL, SUMS
from markertrace.bundles.manifest import encode, read_document
from markertrace.bundles.verify import verify
from markertrace.errors import MarkertraceError, Refused
from markertrace.plans.api.keys import api_key
from markertrace.plans.capture.follower import Trail
from markertrace.plans.recording.commands import GRACE_S, end_orphan
from markertrace.plans.recording.events import Begun, Phase, Started, Stopped, Vacated
from markertrace.plans.recording.interruption import Interruption
from markertrace.plans.recording.journal import Journal
from markertrace.plans.recording.progress import Progress
from markertrace.plans.run import sealing
from markertrace.plans.run.outcome import Outcome
from markertrace.plans.run.preparation import SCRATCH_PREFIX
from markertrace.plans.run.runner import wind_up
from markertrace.plans.servers.incumbent import CANDIDATE_STOPPED, Restoration, restoration_of
from markertrace.plans.servers.lifecycle import CPU_SERVER, Attached, Stage, Swapped
from markertrace.plans.spec.plan import Plan, parse_plan
from markertrace.plans.spec.site import Site, SwapFile, origin_of, read_swap, site_of, with_key


def recover(folder: Path, swap_path: Path | None) -> Outcome | Restoration | None:
    """The outcome of a run that was not sealed; a new restoration, if the sealed one failed; otherwise None."""
    manifest.require_folder(folder)
    if not (folder / JOURNAL).is_file():
        raise MarkertraceError(f"{folder} has no {JOURNAL}, so no run there touched a server. Check the path.")
    for name in manifest.names_in(folder):
        manifest.member(folder, name)  # nothing is written through a link
    progress = Progress()
    with Interruption(), contextlib.closing(Journal(folder, api_key(), progress)) as journal:
        if not journal.all(Begun):
            raise MarkertraceError(f"The run in {folder} ended before it touched anything. Remove the folder.")
        plan = parse_plan(manifest.read_index(folder, sealing.PLAN), folder / sealing.PLAN)
        if (folder / SUMS).exists() and (folder / SUMS).stat().st_size:
            return _try_again(plan, journal, swap_path, progress)
        asyncio.run(_finish(plan, journal, swap_path, progress))
        return sealing.close(plan, journal)


async def _finish(plan: Plan, journal: Journal, swap_path: Path | None, progress: Progress) -> None:
    site = _own_site(journal.folder)
    pending = restoration_of(journal).operational == "failed"
    swap = _swap(journal.folder, site, swap_path) if pending else None
    stage: Stage = Swapped(swap, plan.limits, api_key(), progress.still) if swap else Attached()
    phase = next((each.name for each in reversed(journal.all(Phase))), "begun")
    journal.release_space()
    journal.note(Stopped("killed", f"The run's last record is in phase {phase}. `markertrace restore` finished it."))
    if swap and swap.stored(api_key()) != manifest.read_index(journal.folder, sealing.SWAP):
        journal.keep(f"swaps/{len(journal.all(Stopped))}.toml", swap.stored(api_key()))
    orphans = journal.all(Started) if site else []
    for orphan in orphans:
        if orphan.what != CPU_SERVER:
            await end_orphan(orphan, GRACE_S)
    # Once the restoration has begun, the logs have been saved, and the candidate may be gone.
    saved = journal.reached("restore") or journal.reached("seal")
    logs = with_key(site, api_key()) if site else site_of(swap) if swap else None
    await wind_up(stage, journal, Trail(Site("") if saved or logs is None else logs, journal))
    for orphan in orphans:
        await end_orphan(orphan, 0)
    if site and journal.all(Begun)[0].mode == "cpu" and Path(site.folder).name.startswith(SCRATCH_PREFIX):
        shutil.rmtree(site.folder, ignore_errors=True)


def _try_again(plan: Plan, journal: Journal, swap_path: Path | None, progress: Progress) -> Restoration | None:
    folder = journal.folder
    earlier = verify(folder).with_role("restoration")
    if not earlier or (last := read_document(folder, earlier[-1], Restoration)).operational != "failed":
        return None
    swap = _swap(folder, _own_site(folder), swap_path)
    journal.detach()
    if any(check.name == CANDIDATE_STOPPED and check.status != "failed" for check in last.checks):
        journal.note(Vacated(None))  # an earlier try saw this, and could not add to the sealed journal
    journal.note(Phase("restore"))
    asyncio.run(Swapped(swap, plan.limits, api_key(), progress.still).put_back(journal))
    restoration = restoration_of(journal)
    if swap.stored(api_key()) != manifest.read_index(folder, sealing.SWAP):
        journal.keep(sealing.SWAP, swap.stored(api_key()))
    journal.keep(sealing.RESTORATION, encode(restoration))
    for name, content in journal.unsaved.items():
        seal.add(folder, name, sealing.role_of(name), content)
    return restoration


def _own_site(folder: Path) -> Site | None:
    """None for a copy. It may be a stranger's, so nothing that it names is run, read or signalled."""
    site = read_document(folder, sealing.SITE, Site) if (folder / sealing.SITE).exists() else None
    return site if site and site.origin == origin_of(folder) else None


def _swap(folder: Path, site: Site | None, path: Path | None) -> SwapFile:
    path = path or (Path(site.swap) if site and site.swap and Path(site.swap).is_file() else None)
    if path is None:
        raise Refused(f"{folder} or its swap file has moved, and no command is run from a copy. Give --swap FILE.")
    return read_swap(path)
