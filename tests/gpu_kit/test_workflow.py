"""The GPU workflow, and the script by which it checks a real server."""

import os
import shutil
import subprocess
import sys

import pytest

from scripts.check_server import GREEDY_CLOSES, problems
from tests.conftest import ROOT


def test_the_workflow_passes_actionlint():
    if not shutil.which("actionlint") and not os.environ.get("CI"):
        pytest.skip("actionlint is not on PATH")
    subprocess.run(["actionlint", ".github/workflows/gpu.yml"], cwd=ROOT, check=True)


@pytest.mark.slow
@pytest.mark.server
def test_the_server_check_passes_on_the_cpu(tmp_path):
    command = [sys.executable, "-m", "scripts.check_server", "--device", "cpu", "--out", tmp_path / "out"]
    assert "Passed on the CPU interpreter, not CUDA" in subprocess.check_output(command, cwd=ROOT, text=True)


@pytest.mark.parametrize(
    ("tokens", "status", "device", "verdict", "said"),
    [
        ([2], "reconciled", "cuda", "forced", "Tracing changed the tokens"),
        ([1], "unknown", "cuda", "forced", "The trace is unknown"),
        ([1], "reconciled", "cpu", "forced", "and not on cuda"),
        ([1], "reconciled", "cuda", "sampled", "With a budget of 0"),
    ],
)
def test_each_of_the_server_checks_can_fail(tokens, status, device, verdict, said):
    entry = {"closes": [{"index": GREEDY_CLOSES[0][0], "verdict": verdict}]}
    receipt = {"status": status, "servers": [{"selftest_device": device}], "requests": [entry]}
    untraced, traced = ([{"choices": [{"token_ids": ids}]}] for ids in ([1], tokens))
    (problem,) = problems("cuda", untraced, traced, receipt)
    assert said in problem
