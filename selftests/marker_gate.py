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

from markertrace.format.header import DIRECT, MAPPED, PLAIN, Markers
from markertrace.runtime_patches.tracer.layout import Shape
from markertrace.runtime_patches.tracer.settings import StepPath
from markertrace.selftests import devices, marker_cases
from markertrace.selftests.live_trip import LiveTrip
from markertrace.selftests.marker_cases import Scenario, Turn
from markertrace.selftests.results import CaseResult, GateResult
from markertrace.selftests.rig import Rig
from markertrace.selftests.round_trip import RoundTrip
from markertrace.selftests.witness import Witness

SLOTS = 8
LIVE_CASE = "live verdicts from the same steps"
#: No ordinary logit comes near this, and a store stays above it at the gate's temperatures.
STORE_FLOOR = 1e8
_WANTED_LOGIT = 60.0
_MAX_LOGIT_BYTES = 12 << 20  # a step holds about three copies of its logits
_SMALL_VOCABULARY = 256
_VLLM_FIX = (
    "This vLLM's budget or sampler is faulty. Use a listed release; `markertrace patch check` shows what differs."
)
_TRACER_FIX = "The tracer is not exact here. Serve without MARKERTRACE=1, and report this receipt."
_LIVE_FIX = "Live verdicts are not exact here. Serve without MARKERTRACE_LIVE, and report this receipt."
_MAPPED_RING_FIX = "The tracer is not exact here with MARKERTRACE_RING=mapped. Unset that, and report this receipt."


def run(
    gate: GateResult, device: Any, markers: Markers, served: Shape, witness: Witness, path: StepPath, live: bool
) -> Iterator[CaseResult]:
    """Yields the cases. Afterwards `gate.why_not_direct` is empty if direct launches are wanted and equal."""
    trials = [_Trial(gate, device, script, witness, path.ring, live) for script in _scripts(device, markers, served)]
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


@dataclasses.dataclass(frozen=True)
class _Script:
    """Scenarios, and the markers and sizes of the rigs that play them."""

    markers: Markers
    shape: Shape
    scenarios: Sequence[Scenario]

    def play(self, rigs: Sequence[Rig]) -> Iterator[tuple[dict[str, Turn], Any]]:
        """Yields each step's turns and logits, while those requests are on the rigs. They are the same every time."""
        noise = torch.Generator().manual_seed(0)
        for batch in self._batches():
            for rig in rigs:
                _add_requests(rig, batch)
            for number in range(max(len(scenario.turns) for scenario in batch)):
                turns = {scenario.name: scenario.turns[number] for scenario in batch if number < len(scenario.turns)}
                yield turns, self._logits(turns, noise)
            for rig in rigs:
                for scenario in batch:  # the last slot freed is the next one given out
                    rig.remove(scenario.name)

    def _batches(self) -> Iterator[list[Scenario]]:
        """Like steps go together, so that both the plain and the rejection sampler run."""
        max_rows = max(_MAX_LOGIT_BYTES // (self.shape.vocabulary * 4), self.shape.rows)
        batch: list[Scenario] = []
        for scenario in self.scenarios:
            if batch and not _can_join(batch, scenario, max_rows):
                yield batch
                batch = []
            batch.append(scenario)
        yield batch

    def _logits(self, turns: dict[str, Turn], noise: Any) -> Any:
        wanted = [(token, turn.already_huge) for turn in turns.values() for token in turn.wanted]
        logits = torch.randn(len(wanted), self.shape.vocabulary, generator=noise, dtype=torch.float32, device="cpu")
        for row, (token, huge) in enumerate(wanted):
            logits[row, token] = 1e9 if huge else _WANTED_LOGIT
        return logits


def _scripts(device: Any, markers: Markers, served: Shape) -> list[_Script]:
    """One with the server's markers and drafts, and one with long markers and three drafts."""
    # Triton compiles for whether 16 divides a stride, so these sizes warm the kernels that serving will launch.
    longest = 16 * (len(markers.start) + served.rows + 1) + served.max_model_len % 16
    shape = dataclasses.replace(served, slots=SLOTS, max_model_len=longest)
    if device.type != "cuda" or shape.rows * shape.vocabulary * 4 > _MAX_LOGIT_BYTES:
        markers, shape = _shrunk(markers, shape)

    long_markers, with_long_markers = marker_cases.LONG_MARKERS, marker_cases.for_long_markers()
    if served.rows == 1:  # the first script then has no drafts
        any_markers = marker_cases.for_any_markers(long_markers, drafts=3)
        with_long_markers += [scenario for scenario in any_markers if scenario.turns[0].drafts]
    return [
        _Script(markers, shape, marker_cases.for_any_markers(markers, shape.rows - 1)),
        _Script(long_markers, Shape(SLOTS, 4, _SMALL_VOCABULARY, 64), with_long_markers),
    ]


def _shrunk(markers: Markers, shape: Shape) -> tuple[Markers, Shape]:
    """Markers of the same lengths and pattern, in a small vocabulary."""
    ids = sorted({token for sequence in markers for token in sequence})
    small = Markers(*(tuple(_SMALL_VOCABULARY + ids.index(token) for token in sequence) for sequence in markers))
    vocabulary = _SMALL_VOCABULARY + 16 * (len(ids) // 16 + 1) + shape.vocabulary % 16
    return small, dataclasses.replace(shape, vocabulary=vocabulary)


def _can_join(batch: list[Scenario], scenario: Scenario, max_rows: int) -> bool:
    rows = [len(member.turns[0].drafts) + 1 for member in (*batch, scenario)]
    runs_alone = scenario.follows or batch[0].follows
    same_sampler = (rows[0] == 1) == (rows[-1] == 1)
    return same_sampler and not runs_alone and len(batch) < SLOTS and sum(rows) <= max_rows


def _add_requests(rig: Rig, batch: list[Scenario]) -> None:
    for scenario in batch:
        rig.add(
            scenario.name,
            scenario.prompt,
            max_tokens=sum(len(turn.commits) for turn in scenario.turns),
            thinking_token_budget=scenario.budget,
            temperature=scenario.temperature,
        )


@dataclasses.dataclass
class _StepResult:
    """One step on one rig."""

    commits: dict[str, list[int]]
    logits: Any
    caches: Any
    witnessed: list[list[int]] | None

    def digest(self) -> bytes:
        """Of all that vLLM did, bit for bit."""
        parts = (repr(self.commits).encode(), self.logits.numpy().tobytes(), self.caches.numpy().tobytes())
        return hashlib.sha256(b"".join(parts)).digest()


def _take_step(rig: Rig, turns: dict[str, Turn], logits: Any, witness: Witness | None = None) -> _StepResult:
    stage, chunks = rig.sampler.apply_sampling_params, []
    witnessed: list[list[int]] = []

    def keep_result(*args: Any, **kwargs: Any) -> Any:
        result = stage(*args, **kwargs)
        chunks.append(result.to("cpu", copy=True))
        if witness:
            witnessed.extend(witness.read(result, STORE_FLOOR))
        return result

    rig.sampler.apply_sampling_params = keep_result
    drafts = {name: turn.drafts for name, turn in turns.items()}
    unfinished = [name for name, turn in turns.items() if turn.unfinished_prefill]
    commits = rig.step(drafts, logits.to(rig.device, copy=True), unfinished)
    rig.sampler.apply_sampling_params = stage
    state = rig.sampler.thinking_budget_state
    caches = torch.stack([state.cached_last_start, state.cached_last_end, state.cached_scan_pos]).cpu()
    return _StepResult(commits, torch.cat(chunks), caches, witnessed if witness else None)


class _Trial:
    """One script on an untraced rig and a traced one, and later on a third that launches directly."""

    def __init__(self, gate: GateResult, device: Any, script: _Script, witness: Witness, ring: str, live: bool) -> None:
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

    def _new_rig(self) -> Rig:
        return Rig(self._device, self._script.markers, self._script.shape)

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
    if not torch.equal(untraced.caches, traced.caches):
        return "tracing changed the budget's cache"
    if untraced.commits[name] != traced.commits[name]:
        return f"tracing changed the tokens from {untraced.commits[name]} to {traced.commits[name]}"
    expected = [[1, _huge(turn)[row]] if row in _huge(turn) else [0, 0] for row in range(len(turn.wanted))]
    if traced.witnessed is not None and traced.witnessed[rows] != expected:
        return f"CuPy read back, as [count, token] for each row, {traced.witnessed[rows]} and not {expected}"
    return ""
