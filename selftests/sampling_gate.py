"""The sampling gate: top-p and top-k keep a forced token, and otherwise keep what they should.

vLLM has two sets of kernels for this. The split kernels serve top-p alone on up to 64 rows. One whole-row kernel,
`_topk_topp_kernel`, serves any top-k and any larger batch.
Before 0.30 there is only that one, and PyTorch for under 8 rows.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from markertrace.format.header import Build
from markertrace.selftests.interpreter import has_split_kernels
from markertrace.selftests.results import CaseResult, GateResult

Logits = NDArray[np.float32]


class BatchShape(NamedTuple):
    vocabulary: int
    forced_token: int
    rows: int


class WholeRowBatch(NamedTuple):
    """A batch that vLLM sends to its whole-row kernel.

    Its last rows have `top_ps` and are judged. The others are idle, as the interpreter runs each row in turn.
    """

    name: str
    rows: int
    top_k: int | None
    top_ps: tuple[float, ...]


POLICY = "upstream-count-v1"
TOP_P = 0.95
#: The kernels sum in float32, and a healthy one ends a token short on about one row in a thousand, with a mass of
#: some 4e-8 under p. This allowance is half of one boundary token at the CUDA shapes.
ROUNDING = 1e-6
SEEDS = (58231, 42)
FORCED_LOGITS = (1e9, 1e9 / 0.6)  # as stored, and after a temperature of 0.6
CUDA_SHAPES = (
    BatchShape(131072, 13, 4),
    BatchShape(131072, 13, 64),
    BatchShape(154856, 154842, 4),
    BatchShape(154856, 154842, 64),
)
CPU_SHAPES = (BatchShape(1024, 13, 1), BatchShape(1024, 13, 2), BatchShape(1208, 1194, 1), BatchShape(1208, 1194, 2))
WHOLE_ROW_BATCHES = (
    WholeRowBatch("top-k", rows=2, top_k=200, top_ps=(TOP_P, 1.0)),
    WholeRowBatch("65 rows", rows=65, top_k=None, top_ps=(TOP_P, TOP_P)),
)
_WAIVE = "To study the fault, waive this gate: MARKERTRACE_WAIVE=sampling, or --waive sampling for `selftest`."
_OTHER_BUILD = f"Serve a build whose top-p and top-k pass. {_WAIVE}"
_SPLIT_TOP_P = (
    f"On vLLM 0.30 to 0.32 this is the split top-p fault: apply the split-top-p patch, or use 0.33 or later. {_WAIVE}"
)


def run(
    gate: GateResult, device: Any, build: Build, shapes: Sequence[BatchShape] | None = None
) -> Iterator[CaseResult]:
    shapes = shapes or (CUDA_SHAPES if device.type == "cuda" else CPU_SHAPES)
    sampler = importlib.import_module("vllm.v1.sample.ops.topk_topp_sampler")
    if has_split_kernels():
        fix = _OTHER_BUILD if "split-top-p" in build.patches else _SPLIT_TOP_P
        yield from _forced_top_p_cases(gate, sampler, device, shapes, forced_problem, fix)
        yield from _ordinary_top_p_cases(gate, sampler, device, shapes, ordinary_problem)
    else:
        yield from _forced_top_p_cases(gate, sampler, device, shapes, forced_whole_row_problem, _OTHER_BUILD)
        yield from _ordinary_top_p_cases(gate, sampler, device, shapes, ordinary_whole_row_problem)
    for batch in WHOLE_ROW_BATCHES:  # in one vocabulary, as each is another compile
        yield from _whole_row_cases(gate, sampler, device, shapes[-1], batch)


def _forced_top_p_cases(
    gate: GateResult, sampler: Any, device: Any, shapes: Sequence[BatchShape], judge: Callable[..., str], fix: str
) -> Iterator[CaseResult]:
    generator = np.random.default_rng(SEEDS[0])
    for vocabulary, token, rows in shapes:
        for value in FORCED_LOGITS:
            gate.running = f"forced token {token} of {vocabulary}, {rows} rows, logit {value:.3g}"
            logits = _noise(rows, vocabulary, generator).to(device)
            logits[:, token] = value
            masked = _masked(sampler.apply_top_k_top_p, logits)
            yield CaseResult(gate.running, judge(logits.cpu().numpy(), masked, token), fix)


def _ordinary_top_p_cases(
    gate: GateResult, sampler: Any, device: Any, shapes: Sequence[BatchShape], judge: Callable[..., str]
) -> Iterator[CaseResult]:
    for seed in SEEDS:
        generator = np.random.default_rng(seed)
        for vocabulary, _, rows in shapes:
            gate.running = f"ordinary rows, seed {seed}, vocabulary {vocabulary}, {rows} rows"
            logits = _noise(rows, vocabulary, generator).to(device)
            masked = _masked(sampler.apply_top_k_top_p, logits)
            native = _masked(sampler.apply_top_k_top_p_pytorch, logits)
            problem = judge(logits.cpu().numpy(), masked, native)
            yield CaseResult(gate.running, problem, _OTHER_BUILD, _figures(masked, native))


def _whole_row_cases(
    gate: GateResult, sampler: Any, device: Any, shape: BatchShape, batch: WholeRowBatch
) -> Iterator[CaseResult]:
    judged = slice(-len(batch.top_ps), None)
    top_p = torch.ones(batch.rows, dtype=torch.float32, device=device)
    top_p[judged] = torch.tensor(batch.top_ps, dtype=torch.float32, device=device)
    top_k = None if batch.top_k is None else torch.full((batch.rows,), batch.top_k, dtype=torch.int32, device=device)
    logits = _noise(batch.rows, shape.vocabulary, np.random.default_rng(SEEDS[0])).to(device)

    def masked_by(function: Any) -> Logits:
        return np.asarray(function(logits.clone(), top_k, top_p)[judged].cpu().numpy())

    gate.running = f"{batch.name}, ordinary rows, vocabulary {shape.vocabulary}"
    masked, native = masked_by(sampler.apply_top_k_top_p), masked_by(sampler.apply_top_k_top_p_pytorch)
    problem = ordinary_whole_row_problem(logits[judged].cpu().numpy(), masked, native)
    yield CaseResult(gate.running, problem, _OTHER_BUILD, _figures(masked, native))

    for value in FORCED_LOGITS:
        gate.running = f"{batch.name}, forced token {shape.forced_token} of {shape.vocabulary}, logit {value:.3g}"
        logits[:, shape.forced_token] = value
        masked = masked_by(sampler.apply_top_k_top_p)
        problem = forced_whole_row_problem(logits[judged].cpu().numpy(), masked, shape.forced_token)
        yield CaseResult(gate.running, problem, _OTHER_BUILD)


def _noise(rows: int, vocabulary: int, generator: np.random.Generator) -> Any:
    """Drawn on the host: a CUDA generator gives other rows on each model of GPU."""
    return torch.from_numpy(generator.standard_normal((rows, vocabulary), dtype=np.float32))


def _masked(top_p: Any, logits: Any) -> Logits:
    p = torch.full((len(logits),), TOP_P, dtype=torch.float32, device=logits.device)
    return np.asarray(top_p(logits.clone(), None, p).cpu().numpy())


def forced_problem(logits: Logits, masked: Logits, token: int) -> str:
    for row, (before, after) in enumerate(zip(logits, masked, strict=True)):
        survivors = np.flatnonzero(after != -np.inf).tolist()
        if survivors != [token]:
            forced = "the forced one among them" if token in survivors else "the forced one was masked"
            return f"{len(survivors)} tokens survived top-p on row {row}, and {forced}"
        if after[token] != before[token]:
            return f"top-p changed the forced logit on row {row}"
    return ""


def forced_whole_row_problem(logits: Logits, masked: Logits, token: int) -> str:
    """Beside so large a logit a healthy whole-row kernel may mask nothing. The others then have no probability."""
    for row, after in enumerate(masked):
        if after[token] == -np.inf:
            return f"the forced token was masked on row {row}"
    return _changed_logit_problem(logits, masked)


def ordinary_problem(logits: Logits, masked: Logits, native: Logits) -> str:
    if problem := _count_problem(masked, native) or _changed_logit_problem(logits, masked):
        return problem
    for row, (before, after) in enumerate(zip(logits, masked, strict=True)):
        prefix = reference_prefix(before)
        # By value, as the reference does not say which of two equal logits comes first.
        if not np.array_equal(np.sort(after)[::-1][: len(prefix)], prefix):
            return f"the mask of row {row} lacks part of the float64 reference prefix"
    return ""


def ordinary_whole_row_problem(logits: Logits, masked: Logits, native: Logits) -> str:
    """It must keep about as many as the PyTorch path, and the largest ones."""
    if problem := _count_problem(masked, native) or _changed_logit_problem(logits, masked):
        return problem
    for row, (before, after) in enumerate(zip(logits, masked, strict=True)):
        kept = after != -np.inf
        if before[~kept].max(initial=-np.inf) > before[kept].min(initial=np.inf):
            return f"row {row} lost a logit that is larger than one that it kept"
    return ""


def _count_problem(masked: Logits, native: Logits) -> str:
    difference, largest = count_figures(masked, native)
    if within_policy(difference, largest):
        return ""
    return f"a row's kept count differs from the PyTorch path's by {difference} of {largest}, outside {POLICY}"


def _changed_logit_problem(logits: Logits, masked: Logits) -> str:
    for row, (before, after) in enumerate(zip(logits, masked, strict=True)):
        kept = after != -np.inf
        if not np.array_equal(before[kept].view(np.int32), after[kept].view(np.int32)):
            return f"the kernel changed a logit that it kept, on row {row}"
    return ""


def _figures(masked: Logits, native: Logits) -> dict[str, Any]:
    difference, largest = count_figures(masked, native)
    return {"policy": POLICY, "rows": len(masked), "D": difference, "K": largest}


def count_figures(masked: Logits, native: Logits) -> tuple[int, int]:
    """D and K: the largest difference in kept count from vLLM's PyTorch path, and that path's largest count."""
    counts = (masked != -np.inf).sum(axis=1)
    native_counts = (native != -np.inf).sum(axis=1)
    return int(np.abs(counts - native_counts).max()), int(native_counts.max())


def within_policy(difference: int, largest: int) -> bool:
    return difference <= 3 or difference < 0.005 * largest


def reference_prefix(logits: Logits) -> Logits:
    """The fewest largest logits whose mass reaches p, to within rounding."""
    descending = np.sort(logits)[::-1]
    mass = np.exp(descending.astype(np.float64) - float(descending[0])).cumsum()
    return descending[: int(np.searchsorted(mass, (TOP_P - ROUNDING) * mass[-1])) + 1]
