"""Checks what a run is given. Every mistake that can be found with nothing touched is found here."""

from __future__ import annotations

import hashlib
import os
from dataclasses import replace
from pathlib import Path

import msgspec

from markertrace.bundles import layout
from markertrace.errors import MarkertraceError, Refused
from markertrace.files import read_limited
from markertrace.plans.run.job import Job
from markertrace.plans.spec import lock
from markertrace.plans.spec.plan import Plan, PlanFile
from markertrace.plans.spec.site import Site
from markertrace.runtime_patches.image.build_record import Attestation, read_build_receipt
from markertrace.runtime_patches.patches.catalog import is_version_of


def lock_for(file: PlanFile, path: Path | None) -> tuple[lock.Lock, str]:
    """The reviewed lock if there is one, or else a fresh one; and a note that says which."""
    now = lock.current_lock(file)
    if path is None and not os.path.lexists(file.lock_path):
        return now, "The plan had no lock, so it was frozen when the run began."
    path = path or file.lock_path
    frozen = lock.read_lock(path)
    lock.require_unchanged(path, frozen, now)
    return frozen, "The plan ran under a lock that was frozen beforehand."


def require_outside_bundles(path: Path) -> None:
    """A bundle holds plans that can be run, and one more file in it would break its seal."""
    for folder in Path(os.path.realpath(path)).parents:
        if all(os.path.exists(folder / name) for name in (layout.SUMS, layout.MANIFEST, layout.JOURNAL)):
            raise MarkertraceError(
                f"{path} is inside the bundle {folder}, which would no longer verify. Choose a place outside it."
            )


def require_log(plan: Plan, site: Site) -> None:
    if plan.gates.selftest != "none" and not site.has_log:
        where = "candidate.logs or candidate.logs_command in the swap file" if site.swap else "--logs or --logs-command"
        raise MarkertraceError(f"{plan.name} needs the workers' log. Give {where}.")


def attach_image_evidence(job: Job, build_path: Path | None, attestation_path: Path | None) -> Job:
    """The job with a build receipt and an attestation enclosed, once they are known to fit it."""
    enclosures = {}
    if build_path:
        read_build_receipt(build_path)  # raises if it is not one
        enclosures[layout.BUILD] = read_limited(build_path)
    if not attestation_path:
        return replace(job, enclosures=enclosures)

    enclosures[layout.ATTESTATION] = read_limited(attestation_path)
    attestation = _parse_attestation(enclosures[layout.ATTESTATION], attestation_path)
    if build_path:
        build_sha256 = hashlib.sha256(enclosures[layout.BUILD]).hexdigest()
        if attestation.build_receipt_sha256 not in (None, build_sha256):
            advice = "Attest the image again."
            raise Refused(f"{attestation_path} was made from another build receipt than {build_path}. {advice}")
    _require_attestation_fits(attestation, attestation_path, job)
    return replace(job, enclosures=enclosures, attestation=attestation)


def _parse_attestation(content: bytes, path: Path) -> Attestation:
    try:
        return msgspec.json.decode(content, type=Attestation)
    except (msgspec.MsgspecError, ValueError) as error:
        advice = "Give what `markertrace image attest` wrote."
        raise MarkertraceError(f"{path} is not an attestation: {error}. {advice}") from None


def _require_attestation_fits(attestation: Attestation, path: Path, job: Job) -> None:
    if attestation.status != "passed":
        raise Refused(f"{path} did not pass. Build the image again.")
    if job.plan.candidate.digest not in (None, *attestation.digests):
        raise Refused(f"{path} is for another image than the plan's, {attestation.image.digest}. Attest the plan's.")
    built = {patch.name: patch.digest for patch in attestation.patches}
    locked = job.lock.patches.items()
    if missing := [name for name, digest in locked if not is_version_of(name, digest, built.get(name))]:
        raise Refused(f"The image of {path} was not built with the locked {', '.join(missing)}. Build it again.")
