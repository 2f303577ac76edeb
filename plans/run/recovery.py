"""Finishes what a killed run left undone. It never sends a plan's request."""

from __future__ import annotations

import asyncio
import contextlib
import shutil
from dataclasses import dataclass
from pathlib import Path

from markertrace.bundles import layout, manifest, seal
from markertrace.bundles.manifest import encode, read_document
from markertrace.bundles.verify import verify
from markertrace.errors import MarkertraceError, Refused
from markertrace.plans.capture.follower import LogFollower
from markertrace.plans.recording.commands import GRACE_S, end_orphan
from markertrace.plans.recording.events import CandidateStopped, Phase, ProcessStarted, RunStarted, RunStopped
from markertrace.plans.recording.interruption import Interruption
from markertrace.plans.recording.journal import Journal
from markertrace.plans.recording.progress import Progress
from markertrace.plans.run.on_cpu import SCRATCH_PREFIX
from markertrace.plans.run.outcome import RunOutcome
from markertrace.plans.run.runner import collect_and_restore
from markertrace.plans.run.sealing import seal_run
from markertrace.plans.servers.lifecycle import CPU_SERVER, AttachedLifecycle
from markertrace.plans.servers.restoration import Restoration, restoration_of
from markertrace.plans.servers.swapping import SwapLifecycle
from markertrace.plans.spec.plan import Plan, parse_plan
from markertrace.plans.spec.site import Site, origin_of, site_from_swap, site_with_key
from markertrace.plans.spec.swap import SwapFile, read_swap

_SITE_WITHOUT_LOG = Site(endpoint="")


def recover(folder: Path, swap_path: Path | None, key: str | None) -> RunOutcome | Restoration | None:
    """The outcome of a run that was not sealed; a new restoration, if the sealed one failed; otherwise None."""
    manifest.require_folder(folder)
    if not (folder / layout.JOURNAL).is_file():
        raise MarkertraceError(f"{folder} has no {layout.JOURNAL}, so no run there touched a server. Check the path.")
    for name in manifest.names_in(folder):
        manifest.member(folder, name)  # refuses a link, so that nothing is written through one
    progress = Progress()
    with Interruption(), contextlib.closing(Journal(folder, key, progress.show_event)) as journal:
        if not journal.first(RunStarted):
            raise MarkertraceError(f"The run in {folder} ended before it touched anything. Remove the folder.")
        plan = parse_plan(manifest.read_index(folder, layout.PLAN), folder / layout.PLAN)
        recovery = _Recovery(plan, journal, swap_path, key, progress)
        if _is_sealed(folder):
            return recovery.retry_restoration()
        asyncio.run(recovery.finish_run())
        return seal_run(plan, journal)


def _is_sealed(folder: Path) -> bool:
    sums = folder / layout.SUMS
    return sums.exists() and sums.stat().st_size > 0


@dataclass
class _Recovery:
    plan: Plan
    journal: Journal
    swap_path: Path | None
    key: str | None
    progress: Progress

    async def finish_run(self) -> None:
        journal = self.journal
        site = self._own_site()
        incumbent_is_down = restoration_of(journal).operational == "failed"
        swap = self._swap_file(site) if incumbent_is_down else None

        journal.release_space()
        self._record_the_kill()
        if swap:
            self._keep_if_changed(swap, f"{layout.SWAPS}/{journal.count(RunStopped)}.toml")

        # A command under way must end before the restoration. The CPU server is ended after its log has been read.
        orphans = journal.events_of(ProcessStarted) if site else []
        for orphan in orphans:
            if orphan.what != CPU_SERVER:
                await end_orphan(orphan, GRACE_S)
        lifecycle = self._lifecycle(swap) if swap else AttachedLifecycle()
        await collect_and_restore(lifecycle, journal, LogFollower(self._site_to_follow(site, swap), journal))
        for orphan in orphans:
            await end_orphan(orphan, grace_s=0)
        if site and journal.mode == "cpu" and Path(site.folder).name.startswith(SCRATCH_PREFIX):
            shutil.rmtree(site.folder, ignore_errors=True)

    def retry_restoration(self) -> Restoration | None:
        """For a sealed bundle, to which the new try's files are added."""
        journal = self.journal
        earlier_tries = verify(journal.folder).with_role(layout.Role.RESTORATION)
        last_try = read_document(journal.folder, earlier_tries[-1], Restoration) if earlier_tries else None
        if last_try is None or last_try.operational != "failed":
            return None
        swap = self._swap_file(self._own_site())

        journal.continue_in_memory()
        if last_try.candidate_is_gone:  # that try may not have been able to add this to the sealed journal
            journal.record_after(CandidateStopped(problem=None))
        journal.record_after(Phase("restore"))
        asyncio.run(self._lifecycle(swap).put_back())

        restoration = restoration_of(journal)
        self._keep_if_changed(swap, layout.SWAP)
        journal.write_or_defer(layout.RESTORATION, encode(restoration))
        for name, content in journal.deferred_files.items():
            seal.add(journal.folder, name, layout.role_of(name), content)
        return restoration

    def _own_site(self) -> Site | None:
        """None for a copied bundle. It may be a stranger's, so nothing that it names is run, read or signalled."""
        folder = self.journal.folder
        if not (folder / layout.SITE).exists():
            return None
        site = read_document(folder, layout.SITE, Site)
        return site if site.origin == origin_of(folder) else None

    def _swap_file(self, site: Site | None) -> SwapFile:
        swap = read_swap(self._path_of_swap_file(site))
        stored = manifest.read_index(self.journal.folder, layout.SWAP)
        self.journal.redactor.learn(stored.decode(errors="replace"), swap.content.decode(errors="replace"))
        return swap

    def _path_of_swap_file(self, site: Site | None) -> Path:
        if self.swap_path:
            return self.swap_path
        if site and site.swap and Path(site.swap).is_file():
            return Path(site.swap)
        folder = self.journal.folder
        raise Refused(f"{folder} or its swap file has moved, and no command is run from a copy. Give --swap FILE.")

    def _lifecycle(self, swap: SwapFile) -> SwapLifecycle:
        return SwapLifecycle(swap, self.plan.limits, self.key, self.journal, self.progress.remind)

    def _site_to_follow(self, site: Site | None, swap: SwapFile | None) -> Site:
        # Once the restoration has begun, the excerpt has been saved, and the candidate may be gone.
        if self.journal.reached("restore") or self.journal.reached("seal"):
            return _SITE_WITHOUT_LOG
        if site:
            return site_with_key(site, self.key)
        return site_from_swap(swap) if swap else _SITE_WITHOUT_LOG

    def _record_the_kill(self) -> None:
        last_phase = self.journal.last(Phase)
        name = last_phase.name if last_phase else "begun"
        message = f"The run's last record is in phase {name}. `markertrace restore` finished it."
        self.journal.record_after(RunStopped("killed", message))

    def _keep_if_changed(self, swap: SwapFile, name: str) -> None:
        """The bundle must show the commands that were run, if they are no longer those that the run began with."""
        content = self.journal.redactor.in_command(swap.content)
        if content != manifest.read_index(self.journal.folder, layout.SWAP):
            self.journal.write_or_defer(name, content)
