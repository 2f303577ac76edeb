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
from markertrace.plans.spec.plan import Limits, Plan, PlanCase, PlanFile
from markertrace.plans.spec.settings import REPEATED_CLOSE, RequestSettings, Sweep
from markertrace.plans.spec.site import Site
from markertrace.plans.spec.trials import Trial, body_of
from markertrace.rehearsal.practice import DOUBTFUL_PROMPT, practice_chain
from markertrace.rehearsal.server import CpuServer, require_vllm

SCRATCH_PREFIX = "markertrace-cpu-"
#: What a small machine can hold.
MAX_RANKS, MAX_DRAFTS = 2, 3
#: The tiny model closes its reasoning by itself after 26 tokens.
MAX_BUDGET, MAX_TOKENS = 32, 64
#: The interpreter makes a few tokens a second.
SLOWDOWN = 5
MIN_REQUEST_S, MIN_STARTUP_S = 120, 600
_DOUBT_NOTE = (
    f'The tiny model was asked "{DOUBTFUL_PROMPT}", on which it is built to close twice now and then. '
    "That shows how a hunt goes, and nothing about a real model."
)


@contextlib.contextmanager
def cpu_job(file: PlanFile, lock: Lock, out: Path, notes: list[str], *, scale: bool) -> Iterator[Job]:
    """The server has the plan's topology as far as it can. Its model and log last until the block ends."""
    require_vllm()
    plan = file.plan
    flags = ["--max-model-len", "4096"]
    if scale:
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
        if any(DOUBTFUL_PROMPT in str(case.own_body()) for case in job.plan.cases):
            job.chain = practice_chain()
            job.notes.append(_DOUBT_NOTE)
        yield job


def scaled(plan: Plan) -> Plan:
    limits = _slowed(plan.limits)
    if plan.checks:
        return replace(plan, limits=limits, checks=scaling.scaled(plan.checks))
    sweep = _capped_sweep(plan.sweep) if plan.sweep else None
    cases = [_capped_case(plan, case) for case in plan.cases]
    if sweep and sweep.until == REPEATED_CLOSE:
        cases = [_doubted(case) for case in cases]
    return replace(plan, limits=limits, constants=_capped(plan.constants), cases=cases, sweep=sweep)


def _capped_case(plan: Plan, case: PlanCase) -> PlanCase:
    """The caps go into its settings, which prevail over a saved body's own values."""
    body = body_of(plan, Trial(case.name, case, {}))
    wanted = {
        "thinking_token_budget": (body.get("thinking_token_budget"), MAX_BUDGET),
        "max_tokens": (body.get("max_completion_tokens") or body.get("max_tokens") or MAX_TOKENS, MAX_TOKENS),
    }
    swept = plan.sweep.axes if plan.sweep else {}
    caps = {key: min(value, cap) for key, (value, cap) in wanted.items() if isinstance(value, int) and key not in swept}
    # What the real model is expected to do says nothing of the tiny one.
    return replace(case, settings=replace(case.settings, **caps), expect=None)


def _doubted(case: PlanCase) -> PlanCase:
    """Gives the hunt something to find. A chat history or a saved request is left as it is."""
    return replace(case, prompt=f"{case.prompt} {DOUBTFUL_PROMPT}") if case.prompt else case


def _capped_sweep(sweep: Sweep) -> Sweep:
    """Values that the cap makes equal become one."""

    def capped(values: list[int] | None, cap: int) -> list[int] | None:
        return values and list(dict.fromkeys(min(value, cap) for value in values))

    return replace(
        sweep,
        thinking_token_budget=capped(sweep.thinking_token_budget, MAX_BUDGET),
        max_tokens=capped(sweep.max_tokens, MAX_TOKENS),
    )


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
