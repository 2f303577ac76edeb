"""V1's gate, and the tests in on_a_wheel/, on releases that have that runner. The installed vLLM has none."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from markertrace.format.header import V1
from markertrace.runtime_patches.builds.releases import V1_BUDGET, listed
from scripts.wheels import unpacked
from tests.conftest import ROOT
from tests.patches.trees import edit, markertrace, whole_copy

FILES = sorted(map(str, Path(__file__).with_name("on_a_wheel").glob("check_*.py")))
WITH_V1 = [
    pytest.param(release.version, marks=() if release.version == "0.33.0" else pytest.mark.slow)
    for release in listed()
    if V1 in release.runners
]


@pytest.mark.parametrize("version", ["0.24.0", pytest.param("0.33.0", marks=pytest.mark.slow)])
def test_the_tracer_and_its_gate(version):
    environment = os.environ | {"MARKERTRACE_TEST_VLLM_SOURCE": str(unpacked(version))}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *FILES]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def selftest(site, *flags, exit):
    return markertrace("selftest", "--device", "cpu", "--vllm-source", site, "--waive", "sampling", *flags, exit=exit)


@pytest.mark.parametrize("version", WITH_V1)
def test_the_marker_gate_passes_on_a_stock_release(version):
    [device] = json.loads(selftest(unpacked(version), "--runner", V1, "--json", exit=0))["devices"]
    assert (device["runner"], device["gates"]["marker"], device["launches"]["path"]) == (V1, "passed", "direct")
    assert V1_BUDGET in device["build"]["sources"]


@pytest.mark.slow
def test_an_accepted_budget_that_stores_elsewhere_fails_the_gate_that_runs_by_default(tmp_path):
    site = whole_copy(unpacked("0.24.0"), tmp_path)
    edit(site / V1_BUDGET, "self.cu_num_tokens[seq_idx] + force_idx", "force_idx")
    markertrace("patch", "check", site, "--accept")
    assert "marker gate failed, sampling gate waived on the CPU interpreter, not CUDA, for the V1" in selftest(
        site, exit=1
    )


@pytest.mark.parametrize(("version", "runner", "other"), [("0.24.0", "v2", "v1"), ("0.35.0", "v1", "v2")])
def test_a_runner_with_no_budget_is_named(version, runner, other):
    assert f"Use --runner {other}." in selftest(unpacked(version), "--runner", runner, exit=2)
