"""The sampling gate: top-p keeps a forced token, and otherwise keeps what it should."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from markertrace.format.header import Build
from markertrace.selftests.results import CaseResult, GateResult

POLICY = "upstream-count-v1"
TOP_P = 0.95
#: The kernels sum in float32, and a healthy one ends a token short on about one row in a thousand, with a mass of
#: some 4e-8 under p. This allowance is half of one boundary token at the CUDA shapes.
ROUNDING = 1e-6
SEEDS = (58231, 42)
FORCED_LOGITS = (1e9, 1e9 / 0.6)  # as stored, and after a temperature of 0.6
#: Vocabulary, forced token, rows.
CUDA_SHAPES = ((131072, 13, 4), (131072, 13, 64), (154856, 154842, 4), (154856, 154842, 64))
CPU_SHAPES = ((1024, 13, 1), (1024, 13, 2), (1208, 1194, 1), (1208, 1194, 2))
_WAIVE = "To study the fault, waive this gate: MARKERTRACE_WAIVE=sampling, or --waive sampling for `selftest`."

Shapes = Sequence[tuple[int, int, int]]


def run(gate: GateResult, device: Any, build: Build, shapes: Shapes | None = None) -> Iterator[CaseResult]:
    shapes = shapes or (CUDA_SHAPES if device.type == "cuda" else CPU_SHAPES)
    sampler = importlib.import_module("vllm.v1.sample.ops.topk_topp_sampler")
    advice = "Serve a build whose top-p passes."
    if "split-top-p" not in build.patches:
        advice = (
            "On vLLM 0.30 to 0.32 this is the split top-p fault: apply the split-top-p patch, or use 0.33 or later."
        )

    generator = np.random.default_rng(SEEDS[0])
    for vocabulary, token, rows in shapes:
        for value in FORCED_LOGITS:
            gate.running = f"forced token {token} of {vocabulary}, {rows} rows, logit {value:.3g}"
            logits = _noise(rows, vocabulary, generator).to(device)
            logits[:, token] = value
            problem = forced_problem(logits.cpu().numpy(), _masked(sampler.apply_top_k_top_p, logits), token)
            yield CaseResult(gate.running, problem, f"{advice} {_WAIVE}")
    for seed in SEEDS:
        generator = np.random.default_rng(seed)
        for vocabulary, _, rows in shapes:
            gate.running = f"ordinary rows, seed {seed}, vocabulary {vocabulary}, {rows} rows"
            logits = _noise(rows, vocabulary, generator).to(device)
            kept, native = (_masked(f, logits) for f in (sampler.apply_top_k_top_p, sampler.apply_top_k_top_p_pytorch))
            difference, largest = count_figures(kept, native)
            problem = ordinary_problem(logits.cpu().numpy(), kept, native)
            figures = {"policy": POLICY, "rows": rows, "D": difference, "K": largest}
            yield CaseResult(gate.running, problem, f"Serve a build whose top-p passes. {_WAIVE}", figures)


def _noise(rows: int, vocabulary: int, generator: np.random.Generator) -> Any:
    """Drawn on the host: a CUDA generator gives other rows on each model of GPU."""
    return torch.from_numpy(generator.standard_normal((rows, vocabulary), dtype=np.float32))


def _masked(top_p: Any, logits: Any) -> NDArray[np.float32]:
    p = torch.full((len(logits),), TOP_P, dtype=torch.float32, device=logits.device)
    return np.asarray(top_p(logits.clone(), None, p).cpu().numpy())


def forced_problem(logits: NDArray[np.float32], masked: NDArray[np.float32], token: int) -> str:
    for row, (before, after) in enumerate(zip(logits, masked, strict=True)):
        survivors = np.flatnonzero(after != -np.inf).tolist()
        if survivors != [token]:
            forced = "the forced one among them" if token in survivors else "the forced one was masked"
            return f"{len(survivors)} tokens survived top-p on row {row}, and {forced}"
        if after[token] != before[token]:
            return f"top-p changed the forced logit on row {row}"
    return ""


def count_figures(masked: NDArray[np.float32], native: NDArray[np.float32]) -> tuple[int, int]:
    """D and K: the largest difference in kept count from vLLM's PyTorch path, and that path's largest count."""
    counts, native_counts = ((rows != -np.inf).sum(axis=1) for rows in (masked, native))
    return int(np.abs(counts - native_counts).max()), int(native_counts.max())


def within_policy(difference: int, largest: int) -> bool:
    return difference <= 3 or difference < 0.005 * largest


def ordinary_problem(logits: NDArray[np.float32], masked: NDArray[np.float32], native: NDArray[np.float32]) -> str:
    difference, largest = count_figures(masked, native)
    if not within_policy(difference, largest):
        return f"a row's kept count differs from the PyTorch path's by {difference} of {largest}, outside {POLICY}"
    for row, (before, after) in enumerate(zip(logits, masked, strict=True)):
        kept = after != -np.inf
        if not np.array_equal(before[kept].view(np.int32), after[kept].view(np.int32)):
            return f"top-p changed a logit that it kept, on row {row}"
        prefix = reference_prefix(before)
        # By value, as the reference does not say which of two equal logits comes first.
        if not np.array_equal(np.sort(before[kept])[::-1][: len(prefix)], prefix):
            return f"the mask of row {row} lacks part of the float64 reference prefix"
    return ""


def reference_prefix(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """The fewest largest logits whose mass reaches p, to within rounding."""
    descending = np.sort(logits)[::-1]
    mass = np.exp(descending.astype(np.float64) - float(descending[0])).cumsum()
    return descending[: int(np.searchsorted(mass, (TOP_P - ROUNDING) * mass[-1])) + 1]
