"""The gates on each release's own sampler files, in Triton's interpreter."""

import json

import pytest

from markertrace.runtime_patches.builds.releases import BUDGET
from scripts.wheels import unpacked
from tests.patches.trees import change_the_kernel, edit, markertrace, whole_copy

BOTH = {"marker": "passed", "sampling": "passed"}


def selftest(site, exit):
    said = markertrace("selftest", "--device", "cpu", "--vllm-source", site, "--json", exit=exit)
    [device] = json.loads(said)["devices"]
    return device


def slow(*versions):
    return [pytest.param(version, marks=pytest.mark.slow) for version in versions]


@pytest.mark.parametrize("version", [*slow("0.28.0", "0.29.0", "0.34.0"), "0.33.0", "0.35.0"])
def test_both_gates_pass_on_a_stock_release(version):
    assert selftest(unpacked(version), exit=0)["gates"] == BOTH


@pytest.mark.parametrize("version", ["0.30.0", *slow("0.31.0"), "0.32.0"])
def test_the_sampling_gate_fails_until_split_top_p_is_applied(version, tmp_path):
    site = whole_copy(unpacked(version), tmp_path)
    before = selftest(site, exit=1)
    assert before["gates"] == {"marker": "passed", "sampling": "failed"}
    assert "split-top-p" in before["failure"]
    markertrace("patch", "apply", "split-top-p", "--site-packages", site)
    after = selftest(site, exit=0)
    assert (after["gates"], after["build"]["patches"]) == (BOTH, ["split-top-p"])


def test_an_accepted_kernel_that_stores_elsewhere_fails_the_marker_gate(tmp_path):
    site = whole_copy(unpacked("0.35.0"), tmp_path)
    edit(site / BUDGET, "token_idx * logits_stride + force_token_id", "force_token_id")
    markertrace("patch", "check", site, "--accept")
    assert selftest(site, exit=1)["gates"]["marker"] == "failed"


def test_an_unknown_kernel_is_refused_by_name(tmp_path):
    change_the_kernel(whole_copy(unpacked("0.35.0"), tmp_path))
    assert "_thinking_budget_kernel" in markertrace("selftest", "--device", "cpu", "--vllm-source", tmp_path, exit=1)
