"""Turns a call into a run. Every mistake that can be found with nothing touched is found here."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from markertrace.errors import MarkertraceError, Refused
from markertrace.files import read_limited
from markertrace.plans.api.client import base_url
from markertrace.plans.qualification import scaling
from markertrace.plans.run import sealing
from markertrace.plans.run.runner import Run
from markertrace.plans.spec import lock
from markertrace.plans.spec.plan import Plan, PlanFile, Settings
from markertrace.plans.spec.site import Site
from markertrace.rehearsal.server import CpuServer, require_vllm
from markertrace.runtime_patches.image.build_record import Attestation, read_build_receipt

SCRATCH_PREFIX = "markertrace-cpu-"
#: The interpreter makes a few tokens a second, and the tiny model has 26 to think.
MOST_BUDGET, MOST_TOKENS, SLOWER, LEAST_REQUEST_S = 32, 64, 5, 120
MOST_RANKS, MOST_DRAFTS = 2, 3


def lock_for(file: PlanFile, path: Path | None) -> tuple[lock.Lock, str]:
    """The reviewed lock if there is one, or else a fresh one; and a note that says which."""
    now = lock.lock_now(file)
    if path is None and not os.path.lexists(file.lock_path):
        return now, "The plan had no lock, so it was frozen when the run began."
    path = path or file.lock_path
    frozen = lock.read_lock(path)
    lock.require_unchanged(path, frozen, now)
    return frozen, "The plan ran under a lock that was frozen beforehand."


def attached_site(
    endpoint: str, model: str | None, logs: Sequence[Path], logs_command: str | None, image_command: str | None
) -> Site:
    for path in logs:
        if not (path.is_file() or path.is_dir()):
            raise MarkertraceError(
                f"{path} is not a log file or folder. For a pipe or a container, use --logs-command."
            )
    commands = _argv("--logs-command", logs_command), _argv("--image-command", image_command)
    return Site(base_url(endpoint), model, [str(path.absolute()) for path in logs], *commands, os.getcwd())


def _argv(flag: str, text: str | None) -> list[str]:
    if text is None:
        return []
    try:
        is_json = text.lstrip().startswith("[")
        argv = msgspec.json.decode(text, type=list[str]) if is_json else shlex.split(text)
    except (ValueError, msgspec.MsgspecError) as error:
        raise MarkertraceError(f"{flag} cannot be split into arguments: {error}. Check its quotes.") from None
    if not argv or not shutil.which(argv[0]):
        raise MarkertraceError(f"{flag}: there is no program {''.join(argv[:1])!r}. Check its name and PATH.")
    if operators := {"|", "||", "&&", ";", ">", "2>&1"} & {*argv}:
        raise MarkertraceError(f"{flag} runs without a shell, so {min(operators)} means nothing. Put it in a script.")
    return argv


def require_logs(plan: Plan, site: Site) -> None:
    if plan.gates.selftest != "none" and not (site.logs or site.logs_command):
        where = "candidate.logs or candidate.logs_command in the swap file" if site.swap else "--logs or --logs-command"
        raise MarkertraceError(f"{plan.name} needs the workers' log. Give {where}.")


def with_image_papers(job: Run, build: Path | None, attestation: Path | None) -> Run:
    enclosures, attested = {}, None
    if build:
        read_build_receipt(build)
        enclosures[sealing.BUILD] = read_limited(build)
    if attestation:
        enclosures[sealing.ATTESTATION] = read_limited(attestation)
        try:
            attested = msgspec.json.decode(enclosures[sealing.ATTESTATION], type=Attestation)
        except (msgspec.MsgspecError, ValueError) as error:
            advice = "Give what `markertrace image attest` wrote."
            raise MarkertraceError(f"{attestation} is not an attestation: {error}. {advice}") from None
        if build and attested.build_receipt_sha256 not in (None, hashlib.sha256(enclosures[sealing.BUILD]).hexdigest()):
            raise Refused(f"{attestation} was made from another build receipt than {build}. Attest the image again.")
        _require_fit(attested, attestation, job)
    return replace(job, enclosures=enclosures, attestation=attested)


def _require_fit(attested: Attestation, path: Path, job: Run) -> None:
    built = {each.name: each.digest for each in attested.patches}
    if attested.status != "passed":
        raise Refused(f"{path} did not pass. Build the image again.")
    if job.plan.candidate.digest not in (None, attested.image.digest):
        raise Refused(f"{path} is for another image than the plan's, {attested.image.digest}. Attest the plan's.")
    if others := [name for name, digest in job.lock.patches.items() if built.get(name) != digest]:
        raise Refused(f"The image of {path} was not built with the locked {', '.join(others)}. Build it again.")


@contextlib.contextmanager
def on_cpu(file: PlanFile, frozen: lock.Lock, out: Path, notes: list[str], *, scale: bool) -> Iterator[Run]:
    """A run against the CPU server, in the plan's topology as far as a small machine can hold it."""
    require_vllm()
    fixed = file.plan.candidate
    with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX) as scratch:
        server = CpuServer(
            Path(scratch, "tiny"),
            Path(scratch, "server.log"),
            ranks=min(fixed.tp or 1, MOST_RANKS),
            drafts=min(fixed.drafts or 0, MOST_DRAFTS),
            flags=("--max-model-len", "4096", *(scaling.SERVER_FLAGS if file.plan.checks else ())),
            env={"MARKERTRACE_DETAIL": "steps"},
            start_timeout_s=max(file.plan.limits.startup_s, 600),
        )
        site = Site(server.url, server.name, [str(server.log)], folder=scratch)
        if scale:
            caps = f"budgets were capped at {MOST_BUDGET} and max_tokens at {MOST_TOKENS}"
            caps = scaling.NOTE if file.plan.checks else caps
            notes = [*notes, f"Right answers were waived, {caps}, and deadlines were at least {SLOWER} times as long."]
        yield Run(file, frozen, site, out, cpu_server=server, scaled=scaled(file.plan) if scale else None, notes=notes)


def scaled(plan: Plan) -> Plan:
    changed = msgspec.structs.replace
    request_s = max(plan.limits.request_s * SLOWER, LEAST_REQUEST_S)
    window_s = plan.limits.window_s * request_s / plan.limits.request_s
    constants = _capped(changed(plan.constants, max_tokens=plan.constants.max_tokens or MOST_TOKENS))
    return changed(
        plan,
        constants=plan.constants if plan.checks else constants,
        checks=plan.checks and scaling.scaled(plan.checks),
        limits=changed(plan.limits, request_s=request_s, window_s=window_s, trace_s=plan.limits.trace_s * SLOWER),
        # What the real model is expected to do says nothing of the tiny one.
        cases=[changed(case, settings=_capped(case.settings), expect=None) for case in plan.cases],
    )


def _capped(settings: Settings) -> Settings:
    budget, tokens = settings.thinking_token_budget, settings.max_tokens
    return msgspec.structs.replace(
        settings,
        thinking_token_budget=budget and min(budget, MOST_BUDGET),
        max_tokens=tokens and min(tokens, MOST_TOKENS),
    )
