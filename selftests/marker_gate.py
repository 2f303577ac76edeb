"""The marker gate: the tracer sees exactly the expected stores, and changes nothing."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from markertrace.format.header import Markers
from markertrace.runtime_patches.tracer.layout import Shape
from markertrace.selftests import marker_cases
from markertrace.selftests.marker_cases import Scenario, Turn
from markertrace.selftests.results import CaseResult, GateResult
from markertrace.selftests.rig import Rig
from markertrace.selftests.round_trip import RoundTrip
from markertrace.selftests.witness import Witness

SLOTS = 8
#: No ordinary logit comes near this, and a store stays above it at the gate's temperatures.
STORE_FLOOR = 1e8
_WANTED_LOGIT = 60.0
_LOGIT_BYTES = 12 << 20  # a step holds about three copies of its logits
_SMALL_VOCABULARY = 256
_VLLM_FIX = (
    "This vLLM's budget or sampler is faulty. Use a listed release; `markertrace patch check` shows what differs."
)
_TRACER_FIX = "The tracer is not exact here. Serve without MARKERTRACE=1, and report this receipt."


def run(gate: GateResult, device: Any, markers: Markers, served: Shape, witness: Witness) -> Iterator[CaseResult]:
    # Triton compiles for whether 16 divides a stride, so these sizes warm the kernels that serving will launch.
    longest = 16 * (len(markers.start) + served.rows + 1) + served.max_model_len % 16
    shape = dataclasses.replace(served, slots=SLOTS, max_model_len=longest)
    if device.type != "cuda" or shape.rows * shape.vocabulary * 4 > _LOGIT_BYTES:
        markers, shape = _shrunk(markers, shape)
    scenarios = marker_cases.for_any_markers(markers, shape.rows - 1)
    yield from _Trial(gate, device, markers, shape, witness).run(scenarios)

    scenarios = marker_cases.for_long_markers()
    if served.rows == 1:
        scenarios += [s for s in marker_cases.for_any_markers(marker_cases.LONG_MARKERS, 3) if s.turns[0].drafts]
    yield from _Trial(gate, device, marker_cases.LONG_MARKERS, Shape(SLOTS, 4, _SMALL_VOCABULARY, 64), witness).run(
        scenarios
    )


def _shrunk(markers: Markers, shape: Shape) -> tuple[Markers, Shape]:
    """Markers of the same lengths and pattern, in a small vocabulary."""
    sequences = tuple(markers)
    ids = sorted({token for sequence in sequences for token in sequence})
    small = Markers(*(tuple(_SMALL_VOCABULARY + ids.index(token) for token in sequence) for sequence in sequences))
    vocabulary = _SMALL_VOCABULARY + 16 * (len(ids) // 16 + 1) + shape.vocabulary % 16
    return small, dataclasses.replace(shape, vocabulary=vocabulary)


@dataclasses.dataclass
class _Seen:
    """One step on one rig."""

    commits: dict[str, list[int]]
    logits: Any
    caches: Any
    witnessed: list[list[int]] | None


class _Trial:
    """The same scenarios on two rigs, one of them traced."""

    def __init__(self, gate: GateResult, device: Any, markers: Markers, shape: Shape, witness: Witness) -> None:
        self._gate, self._markers, self._shape, self._witness = gate, markers, shape, witness
        self._plain, self._traced = Rig(device, markers, shape), Rig(device, markers, shape)
        self._problems: dict[str, tuple[str, str]] = {}
        self._outputs: dict[str, list[int]] = {}
        self._noise = torch.Generator().manual_seed(0)

    def run(self, scenarios: Sequence[Scenario]) -> Iterator[CaseResult]:
        with tempfile.TemporaryDirectory(prefix="markertrace-gate-") as folder:
            with RoundTrip(Path(folder), self._traced, self._markers) as trip:
                for batch in self._batches(scenarios):
                    self._run_batch(batch)
            self._gate.running = "reconciling the gate's own trace"
            for name, problem in trip.problems(scenarios, self._outputs):
                self._problems.setdefault(name, (problem, _TRACER_FIX))
        return (CaseResult(scenario.name, *self._problems.get(scenario.name, ())) for scenario in scenarios)

    def _batches(self, scenarios: Sequence[Scenario]) -> Iterator[list[Scenario]]:
        """Like steps go together, so that both the plain and the rejection sampler run."""
        room = max(_LOGIT_BYTES // (self._shape.vocabulary * 4), self._shape.rows)
        batch: list[Scenario] = []
        for scenario in scenarios:
            rows = [len(member.turns[0].drafts) + 1 for member in (*batch, scenario)]
            apart = scenario.follows or (batch and batch[0].follows) or (rows[0] == 1) != (rows[-1] == 1)
            if batch and (apart or len(batch) == SLOTS or sum(rows) > room):
                yield batch
                batch = []
            batch.append(scenario)
        yield batch

    def _run_batch(self, batch: list[Scenario]) -> None:
        self._gate.running = batch[0].name
        for rig in (self._plain, self._traced):
            for scenario in batch:
                count = sum(len(turn.commits) for turn in scenario.turns)
                settings: dict[str, Any] = {
                    "thinking_token_budget": scenario.budget,
                    "temperature": scenario.temperature,
                }
                rig.add(scenario.name, scenario.prompt, max_tokens=count, **settings)
        for number in range(max(len(scenario.turns) for scenario in batch)):
            self._step({scenario.name: scenario.turns[number] for scenario in batch if number < len(scenario.turns)})
        for rig in (self._plain, self._traced):
            for scenario in batch:  # the last slot freed is the next one given out
                rig.remove(scenario.name)

    def _step(self, turns: dict[str, Turn]) -> None:
        wanted = [(token, turn.already_huge) for turn in turns.values() for token in turn.wanted]
        logits = torch.randn(
            len(wanted), self._shape.vocabulary, generator=self._noise, dtype=torch.float32, device="cpu"
        )
        for row, (token, huge) in enumerate(wanted):
            logits[row, token] = 1e9 if huge else _WANTED_LOGIT
        plain, traced = (self._observe(rig, turns, logits) for rig in (self._plain, self._traced))
        first = 0
        for name, turn in turns.items():
            rows = slice(first, first + len(turn.wanted))
            self._outputs.setdefault(name, []).extend(plain.commits[name])
            if problem := _vllm_problem(turn, plain.logits[rows], plain.commits[name]):
                self._problems.setdefault(name, (problem, _VLLM_FIX))
            elif problem := _tracer_problem(name, turn, rows, plain, traced):
                self._problems.setdefault(name, (problem, _TRACER_FIX))
            first = rows.stop

    def _observe(self, rig: Rig, turns: dict[str, Turn], logits: Any) -> _Seen:
        stage, chunks = rig.sampler.apply_sampling_params, []
        witnessed: list[list[int]] | None = [] if self._witness.present and rig.tracer else None

        def keep_result(*args: Any, **kwargs: Any) -> Any:
            result = stage(*args, **kwargs)
            chunks.append(result.to("cpu", copy=True))
            if witnessed is not None:
                witnessed.extend(self._witness.read(result, STORE_FLOOR))
            return result

        rig.sampler.apply_sampling_params = keep_result
        drafts = {name: turn.drafts for name, turn in turns.items()}
        unfinished = [name for name, turn in turns.items() if turn.unfinished_prefill]
        commits = rig.step(drafts, logits.to(rig.device, copy=True), unfinished)
        rig.sampler.apply_sampling_params = stage
        state = rig.sampler.thinking_budget_state
        caches = torch.stack([state.cached_last_start, state.cached_last_end, state.cached_scan_pos]).cpu()
        return _Seen(commits, torch.cat(chunks), caches, witnessed)


def _huge(turn: Turn) -> dict[int, int]:
    return dict(enumerate(turn.wanted)) if turn.already_huge else dict(turn.stores)


def _vllm_problem(turn: Turn, logits: Any, commits: list[int]) -> str:
    found, expected = (logits >= STORE_FLOOR).nonzero().tolist(), [list(pair) for pair in sorted(_huge(turn).items())]
    if found != expected:
        return f"the stores, as [row, token], are {found[:8]} and should be {expected}"
    if commits != list(turn.commits):
        return f"vLLM committed {commits} and should have committed {list(turn.commits)}"
    return ""


def _tracer_problem(name: str, turn: Turn, rows: slice, plain: _Seen, traced: _Seen) -> str:
    if not torch.equal(plain.logits[rows].view(torch.int32), traced.logits[rows].view(torch.int32)):
        return "tracing changed a logit"
    if not torch.equal(plain.caches, traced.caches):
        return "tracing changed the budget's cache"
    if plain.commits[name] != traced.commits[name]:
        return f"tracing changed the tokens from {plain.commits[name]} to {traced.commits[name]}"
    expected = [[1, _huge(turn)[row]] if row in _huge(turn) else [0, 0] for row in range(len(turn.wanted))]
    if traced.witnessed is not None and traced.witnessed[rows] != expected:
        return f"CuPy read back, as [count, token] for each row, {traced.witnessed[rows]} and not {expected}"
    return ""
