"""The marker gate: the tracer sees exactly the expected stores, and changes nothing.

That is shown with plain launches. The same steps then run with direct ones. If those differ in anything, the gate
still passes, and the server keeps to plain launches.
"""

from __future__ import annotations

import dataclasses
import hashlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from markertrace.format.header import DIRECT, MAPPED, PLAIN
from markertrace.runtime_patches.tracer.settings import StepPath
from markertrace.selftests import devices
from markertrace.selftests.live_trip import LiveTrip
from markertrace.selftests.marker_cases import Turn
from markertrace.selftests.marker_scripts import Script
from markertrace.selftests.results import CaseResult, GateResult
from markertrace.selftests.round_trip import RoundTrip
from markertrace.selftests.v1_rig import AnyRig
from markertrace.selftests.witness import Witness

LIVE_CASE = "live verdicts from the same steps"
#: No ordinary logit comes near this, and a store stays above it at the gate's temperatures.
STORE_FLOOR = 1e8
_VLLM_FIX = (
    "This vLLM's budget or sampler is faulty. Use a listed release; `markertrace patch check` shows what differs."
)
_TRACER_FIX = "The tracer is not exact here. Serve without MARKERTRACE=1, and report this receipt."
_LIVE_FIX = "Live verdicts are not exact here. Serve without MARKERTRACE_LIVE, and report this receipt."
_MAPPED_RING_FIX = "The tracer is not exact here with MARKERTRACE_RING=mapped. Unset that, and report this receipt."


def run(
    gate: GateResult, device: Any, scripts: Sequence[Script], witness: Witness, path: StepPath, live: bool
) -> Iterator[CaseResult]:
    """Yields the cases. Afterwards `gate.why_not_direct` is empty if direct launches are wanted and equal."""
    trials = [_Trial(gate, device, script, witness, path.ring, live) for script in scripts]
    for trial in trials:
        yield from trial.run()
    if live:
        problems = (trial.live_problem for trial in trials)
        yield CaseResult(LIVE_CASE, next(filter(None, problems), ""), _LIVE_FIX)
    if path.launches != DIRECT:
        gate.why_not_direct = "MARKERTRACE_LAUNCHES=plain is set"
    elif not gate.failure:
        gate.running = "direct launches, which MARKERTRACE_LAUNCHES=plain leaves out"
        devices.give_back_memory(device)  # the first rigs'
        differences = (trial.direct_difference() for trial in trials)
        gate.why_not_direct = next(filter(None, differences), "")


@dataclasses.dataclass
class _StepResult:
    """One step on one rig."""

    commits: dict[str, list[int]]
    logits: Any
    budget_state: bytes
    witnessed: list[list[int]] | None

    def digest(self) -> bytes:
        """Of all that vLLM did, bit for bit."""
        parts = (repr(self.commits).encode(), self.logits.numpy().tobytes(), self.budget_state)
        return hashlib.sha256(b"".join(parts)).digest()


def _take_step(rig: AnyRig, turns: dict[str, Turn], logits: Any, witness: Witness | None = None) -> _StepResult:
    chunks: list[Any] = []
    witnessed: list[list[int]] = []

    def keep(chunk: Any) -> None:
        chunks.append(chunk.to("cpu", copy=True))
        if witness:
            witnessed.extend(witness.read(chunk, STORE_FLOOR))

    drafts = {name: turn.drafts for name, turn in turns.items()}
    unfinished = [name for name, turn in turns.items() if turn.unfinished_prefill]
    with rig.showing_logits(keep):
        commits = rig.step(drafts, logits.to(rig.device, copy=True), unfinished)
    order = rig.order_shown() or list(range(len(logits)))
    witnessed_in_order = [witnessed[row] for row in order] if witness else None
    return _StepResult(commits, torch.cat(chunks)[order], rig.budget_state(), witnessed_in_order)


class _Trial:
    """One script on an untraced rig and a traced one, and later on a third that launches directly."""

    def __init__(self, gate: GateResult, device: Any, script: Script, witness: Witness, ring: str, live: bool) -> None:
        self._gate, self._device, self._script, self._ring = gate, device, script, ring
        self._witness = witness if witness.present else None
        self._tracer_fix = _MAPPED_RING_FIX if ring == MAPPED else _TRACER_FIX
        self._failures: dict[str, CaseResult] = {}
        self._outputs: dict[str, list[int]] = {}
        self._is_live = live
        self.live_problem = ""  # after `run`
        # What plain launches gave.
        self._step_digests: list[bytes] = []
        self._slabs = b""

    def run(self) -> list[CaseResult]:
        scenarios = self._script.scenarios
        untraced, traced = self._new_rig(), self._new_rig()
        with tempfile.TemporaryDirectory(prefix="markertrace-gate-") as folder:
            with RoundTrip(Path(folder), traced, self._script.markers, StepPath(PLAIN, self._ring)) as trip:
                live = LiveTrip(traced, self._script.markers) if self._is_live else None
                for turns, logits in self._script.play([untraced, traced]):
                    self._gate.running = next(iter(turns))
                    expected = _take_step(untraced, turns, logits)
                    found = _take_step(traced, turns, logits, self._witness)
                    self._check_step(turns, expected, found)
                    if live:
                        live.take(found.commits)
            self._gate.running = "reconciling the gate's own trace"
            for name, problem in trip.problems(scenarios, self._outputs):
                self._note(name, problem, self._tracer_fix)
        if live:
            self._gate.running = LIVE_CASE
            self.live_problem = live.problem(scenarios)
        self._slabs = trip.slabs
        return [self._failures.get(scenario.name, CaseResult(scenario.name)) for scenario in scenarios]

    def direct_difference(self) -> str:
        """After `run`: the first way in which direct launches differ from plain ones, or nothing."""
        rig, path = self._new_rig(), StepPath(DIRECT, self._ring)
        with (
            tempfile.TemporaryDirectory(prefix="markertrace-gate-") as folder,
            RoundTrip(Path(folder), rig, self._script.markers, path) as trip,
        ):
            for (turns, logits), plain_digest in zip(self._script.play([rig]), self._step_digests, strict=True):
                if _take_step(rig, turns, logits).digest() != plain_digest:
                    return f'direct launches changed a logit, a token or the cache at "{next(iter(turns))}"'
        if rig.tracer and rig.tracer.first_fault:
            return f"direct launches met a {rig.tracer.first_fault:.300}"
        if trip.slabs != self._slabs:
            return "direct launches observed something else than plain ones"
        return ""

    def _new_rig(self) -> AnyRig:
        return self._script.rig(self._device, self._script.markers, self._script.shape)

    def _check_step(self, turns: dict[str, Turn], untraced: _StepResult, traced: _StepResult) -> None:
        self._step_digests.append(traced.digest())
        first = 0
        for name, turn in turns.items():
            rows = slice(first, first + len(turn.wanted))
            self._outputs.setdefault(name, []).extend(untraced.commits[name])
            self._note(name, _vllm_problem(turn, untraced.logits[rows], untraced.commits[name]), _VLLM_FIX)
            self._note(name, _tracer_problem(name, turn, rows, untraced, traced), self._tracer_fix)
            first = rows.stop

    def _note(self, name: str, problem: str, fix: str) -> None:
        """A scenario fails with its first problem."""
        if problem:
            self._failures.setdefault(name, CaseResult(name, problem, fix))


def _huge(turn: Turn) -> dict[int, int]:
    return dict(enumerate(turn.wanted)) if turn.already_huge else dict(turn.stores)


def _vllm_problem(turn: Turn, logits: Any, commits: list[int]) -> str:
    found, expected = (logits >= STORE_FLOOR).nonzero().tolist(), [list(pair) for pair in sorted(_huge(turn).items())]
    if found != expected:
        return f"the stores, as [row, token], are {found[:8]} and should be {expected}"
    if commits != list(turn.commits):
        return f"vLLM committed {commits} and should have committed {list(turn.commits)}"
    return ""


def _tracer_problem(name: str, turn: Turn, rows: slice, untraced: _StepResult, traced: _StepResult) -> str:
    if not torch.equal(untraced.logits[rows].view(torch.int32), traced.logits[rows].view(torch.int32)):
        return "tracing changed a logit"
    if untraced.commits[name] != traced.commits[name]:
        return f"tracing changed the tokens from {untraced.commits[name]} to {traced.commits[name]}"
    if untraced.budget_state != traced.budget_state:
        return "tracing changed the budget's cache"
    expected = [[1, _huge(turn)[row]] if row in _huge(turn) else [0, 0] for row in range(len(turn.wanted))]
    if traced.witnessed is not None and traced.witnessed[rows] != expected:
        return f"CuPy read back, as [count, token] for each row, {traced.witnessed[rows]} and not {expected}"
    return ""
