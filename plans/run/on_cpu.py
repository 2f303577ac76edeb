"""Prepares a run against the CPU server: the demo as it is, or a rehearsal of any plan, scaled down."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from markertrace.plans.qualification import scaling
from markertrace.plans.run.job import Job
from markertrace.plans.spec.lock import Lock
from markertrace.plans.spec.plan import Limits, Plan, PlanFile, RequestSettings
from markertrace.plans.spec.site import Site
from markertrace.rehearsal.server import CpuServer, require_vllm

SCRATCH_PREFIX = "markertrace-cpu-"
#: What a small machine can hold.
MAX_RANKS, MAX_DRAFTS = 2, 3
#: The tiny model closes its reasoning by itself after 26 tokens.
MAX_BUDGET, MAX_TOKENS = 32, 64
#: The interpreter makes a few tokens a second.
SLOWDOWN = 5
MIN_REQUEST_S, MIN_STARTUP_S = 120, 600


@contextlib.contextmanager
def cpu_job(file: PlanFile, lock: Lock, out: Path, notes: list[str], *, scale: bool) -> Iterator[Job]:
    """The server has the plan's topology as far as it can. Its model and log last until the block ends."""
    require_vllm()
    plan = file.plan
    flags = ["--max-model-len", "4096"]
    if plan.checks:
        flags += scaling.SERVER_FLAGS
    with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX) as scratch:
        server = CpuServer(
            Path(scratch, "tiny"),
            Path(scratch, "server.log"),
            ranks=min(plan.candidate.tp or 1, MAX_RANKS),
            drafts=min(plan.candidate.drafts or 0, MAX_DRAFTS),
            flags=tuple(flags),
            env={"MARKERTRACE_DETAIL": "steps"},
            start_timeout_s=max(plan.limits.startup_s, MIN_STARTUP_S),
        )
        site = Site(server.url, server.name, logs=[str(server.log)], folder=scratch)
        job = Job(file, lock, site, out, cpu_server=server, notes=list(notes))
        if scale:
            job.scaled_plan = scaled(plan)
            job.notes.append(_scaling_note(plan))
        yield job


def scaled(plan: Plan) -> Plan:
    limits = _slowed(plan.limits)
    if plan.checks:
        return replace(plan, limits=limits, checks=scaling.scaled(plan.checks))
    constants = replace(plan.constants, max_tokens=plan.constants.max_tokens or MAX_TOKENS)
    # What the real model is expected to do says nothing of the tiny one.
    cases = [replace(case, settings=_capped(case.settings), expect=None) for case in plan.cases]
    return replace(plan, limits=limits, constants=_capped(constants), cases=cases)


def _slowed(limits: Limits) -> Limits:
    request_s = max(limits.request_s * SLOWDOWN, MIN_REQUEST_S)
    window_s = limits.window_s * request_s / limits.request_s
    return replace(limits, request_s=request_s, window_s=window_s, trace_s=limits.trace_s * SLOWDOWN)


def _capped(settings: RequestSettings) -> RequestSettings:
    return replace(
        settings,
        thinking_token_budget=scaling.at_most(settings.thinking_token_budget, MAX_BUDGET),
        max_tokens=scaling.at_most(settings.max_tokens, MAX_TOKENS),
    )


def _scaling_note(plan: Plan) -> str:
    caps = scaling.NOTE if plan.checks else f"budgets were capped at {MAX_BUDGET} and max_tokens at {MAX_TOKENS}"
    return f"Right answers were waived, {caps}, and deadlines were at least {SLOWDOWN} times as long."
