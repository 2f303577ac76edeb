import json
import re
import subprocess
import sys

import numpy as np
import pytest

from markertrace.runtime_patches.builds.releases import TOP_P
from markertrace.selftests import sampling_gate
from markertrace.selftests.results import GateResult
from scripts.wheels import unpacked
from tests.conftest import ROOT
from tests.patches.trees import edit, whole_copy
from tests.selftests.builds import BUILD


@pytest.fixture
def rows(device):
    """Logits, and their mask from vLLM's PyTorch path."""
    import torch
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    logits = torch.randn(2, 2000, generator=torch.Generator().manual_seed(3))
    return logits.numpy(), sampling_gate._masked(apply_top_k_top_p_pytorch, logits)


def test_vllms_own_pytorch_mask_passes(rows):
    logits, native = rows
    assert sampling_gate.ordinary_problem(logits, native, native) == ""


def test_a_healthy_kernel_that_rounds_one_token_short_passes(device):
    import torch
    from vllm.v1.sample.ops import topk_topp_sampler as vllm

    logits = torch.randn(1, 154856, generator=torch.Generator().manual_seed(505)).to(device)
    masks = (sampling_gate._masked(f, logits) for f in (vllm.apply_top_k_top_p, vllm.apply_top_k_top_p_pytorch))
    assert sampling_gate.ordinary_problem(logits.cpu().numpy(), *masks) == ""


def test_a_mask_that_keeps_too_much(rows):
    logits, native = rows
    assert "outside upstream-count-v1" in sampling_gate.ordinary_problem(logits, logits, native)


def test_a_hole_in_the_mask_however_close_its_count(rows):
    logits, native = rows
    masked = native.copy()
    masked[1, logits[1].argmax()] = -np.inf
    assert "row 1 lacks part of the float64 reference" in sampling_gate.ordinary_problem(logits, masked, native)


def test_a_kept_logit_that_changed(rows):
    logits, native = rows
    assert "changed a logit" in sampling_gate.ordinary_problem(logits, np.nextafter(native, -np.inf), native)


@pytest.mark.parametrize(
    ("after", "said"),
    [([-np.inf, -np.inf], "forced one was masked"), ([0, 1e9], "2 tokens survived"), ([-np.inf, 1], "changed")],
)
def test_exactly_the_forced_token_must_survive(after, said):
    assert said in sampling_gate.forced_problem(np.float32([[0, 1e9]]), np.float32([after]), 1)


def test_a_hole_in_a_whole_row_mask_however_close_its_count(rows):
    logits, native = rows
    masked = native.copy()
    masked[1, logits[1].argmax()] = -np.inf
    assert "row 1 lost a logit that is larger" in sampling_gate.ordinary_whole_row_problem(logits, masked, native)


@pytest.mark.parametrize(
    ("after", "said"),
    [
        ([0, 1e9], ""),
        ([-np.inf, 1e9], ""),
        ([0, -np.inf], "the forced token was masked on row 0"),
        ([1e9, 1e9], "the kernel changed a logit that it kept, on row 0"),
    ],
)
def test_the_whole_row_kernel_must_keep_the_forced_token_and_may_keep_others(after, said):
    assert sampling_gate.forced_whole_row_problem(np.float32([[0, 1e9]]), np.float32([after]), 1) == said


@pytest.mark.parametrize(
    ("sound", "faulty", "failing"),
    [
        # Without this guard, a cut that is not under the forced logit masks it, as in the split kernels of 0.32.
        (
            "if not (final_pivot < max_logit):",
            "if BATCH_SIZE < 0:",
            {"top-k, forced token", "65 rows, forced token"},
        ),
        (
            "keep_mask = (logits_blk > final_pivot) & mask_n",
            "keep_mask = (logits_blk > final_pivot + 0.1) & mask_n",
            {"top-k, ordinary rows", "65 rows, ordinary rows"},
        ),
    ],
    ids=["the forced token is masked", "the cut is too high"],
)
def test_a_fault_in_the_whole_row_kernel_fails_its_cases_alone(tmp_path, sound, faulty, failing):
    site = whole_copy(unpacked("0.35.0"), tmp_path)
    edit(site / TOP_P, sound, faulty)
    command = [sys.executable, "-m", "tests.selftests.sampling_gate_alone", site]
    failed = json.loads(subprocess.check_output(command, cwd=ROOT))
    assert {re.match(r"[^,]+, \w+ \w+", name)[0] for name in failed} == failing


def test_a_release_with_no_split_kernels_passes_on_a_batch_that_reaches_its_whole_row_kernel():
    """That kernel masks nothing beside a forced logit. On CUDA, the gate's batches of 64 rows reach it."""
    command = [sys.executable, "-m", "tests.selftests.sampling_gate_alone", unpacked("0.24.0"), "8"]
    assert json.loads(subprocess.check_output(command, cwd=ROOT)) == []


@pytest.mark.parametrize(("difference", "largest", "passes"), [(3, 10, True), (4, 800, False), (4, 801, True)])
def test_the_policys_edges(difference, largest, passes):
    assert sampling_gate.within_policy(difference, largest) is passes


def test_the_policy_and_shapes_match_the_real_gpu_receipts(evidence):
    lines = (evidence / "startup-receipts.log").read_text().splitlines()
    cases = [json.loads(line.split(" ", 1)[1]) for line in lines if line.startswith("ANVIL_SAMPLING_ORDINARY_CASE")]
    ours = [
        (seed, vocabulary, rows) for seed in sampling_gate.SEEDS for vocabulary, _, rows in sampling_gate.CUDA_SHAPES
    ]
    assert [(case["seed"], case["vocabulary"], case["rows"]) for case in cases] == ours
    for case in cases:
        masks = (
            np.where(np.arange(case["vocabulary"]) < np.c_[case[key]], 0, -np.inf)
            for key in ("patched_counts", "native_counts")
        )
        figures, theirs = sampling_gate.count_figures(*masks), case["native_count_tolerance"]["patched"]
        assert figures == (theirs["maximum_count_difference"], theirs["maximum_native_count"])
        assert sampling_gate.within_policy(*figures) == theirs["passed"]


@pytest.mark.slow
def test_the_cuda_shapes_pass(device):
    cases = list(sampling_gate.run(GateResult("sampling", 0, 0), device, BUILD, sampling_gate.CUDA_SHAPES))
    print(*((case.name, case.figures, case.problem) for case in cases), sep="\n")
    assert (len(cases), sum(case.figures.get("rows", 0) for case in cases)) == (22, 276)
    assert [case.problem for case in cases if case.problem] == []
