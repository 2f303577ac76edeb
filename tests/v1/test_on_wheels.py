"""Runs the tests in on_a_wheel/ on releases that have the V1 runner, as the installed vLLM has none."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.wheels import unpacked
from tests.conftest import ROOT

FILES = sorted(map(str, Path(__file__).with_name("on_a_wheel").glob("check_*.py")))


@pytest.mark.parametrize("version", ["0.33.0"])
def test_the_tracer_and_its_gate(version):
    environment = os.environ | {"MARKERTRACE_TEST_VLLM_SOURCE": str(unpacked(version))}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *FILES]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
