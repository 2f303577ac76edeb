"""Real compiles for sm_90 inside a gate: whose clock they run on, and where they are cached."""

import json
import os
import subprocess
import sys
import threading

import pytest

from markertrace.selftests.results import GateResult
from markertrace.selftests.watchdog import Watchdog
from tests.conftest import ROOT
from tests.selftests.test_command import PLAIN_ENVIRONMENT


def compile_in_a_gate(folder, limit, compile_limit):
    environment = {name: value for name, value in PLAIN_ENVIRONMENT.items() if not name.startswith("TRITON")}
    command = [sys.executable, "-m", "tests.selftests.timed_compile", str(limit), str(compile_limit)]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment | {"VLLM_CACHE_ROOT": str(folder)}))


def test_compiling_has_its_own_clock_and_is_cached_under_vllms_root(tmp_path):
    gate, failure, setting_left_behind = compile_in_a_gate(tmp_path, 120, 600)
    assert (failure, setting_left_behind) == ("", None)
    assert gate["compile_seconds"] > gate["seconds"] / 2
    assert list(tmp_path.glob("markertrace/triton_cache/*/_thinking_budget_kernel.cubin"))


def test_a_compile_that_takes_too_long_is_ended_and_named(tmp_path):
    gate, failure, _ = compile_in_a_gate(tmp_path, 120, 0.2)
    assert gate["status"] == "failed"
    assert "compiling its kernels did not finish in 0.2 s. Give each rank a CPU core" in failure


def test_only_the_time_outside_the_compiler_counts_against_a_gate(monkeypatch):
    gate, expired, looks = GateResult("marker", 1.0, 0), threading.Event(), []

    def compiling_for_the_first_two_seconds(self):
        looks.append(gate.compile_seconds < 2)
        return looks[-1]

    monkeypatch.setattr(Watchdog, "_is_compiling", compiling_for_the_first_two_seconds)
    with Watchdog(gate, lambda compiling: expired.set()):
        assert expired.wait(60)
    assert (gate.compile_seconds >= 2, gate.running_seconds > 1, looks[-1]) == (True, True, False)


def test_native_code_that_hangs_with_the_gil_is_ended_too():
    code = """
import ctypes
from markertrace.selftests import results, watchdog
watchdog.LAST_RESORT_AFTER_S = 0
with watchdog.Watchdog(results.GateResult("marker", 0.5, 0, compile_limit_s=0.5), print):
    ctypes.PyDLL(None).pause()
"""
    ended = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stderr.startswith("Timeout")) == (1, True)


@pytest.mark.parametrize(
    ("name", "value", "inside"),
    [("TRITON_CACHE_DIR", "mine", "mine"), ("TRITON_HOME", "mine", None), ("VLLM_CACHE_ROOT", os.devnull, None)],
    ids=["the user's cache", "the user's home for Triton", "a root that cannot be written"],
)
def test_tritons_cache_is_left_where_it_is(device, monkeypatch, name, value, inside):
    from markertrace.selftests import devices

    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    monkeypatch.setenv(name, value)
    with devices.kernels_cached_beside_vllms():
        assert os.environ.get("TRITON_CACHE_DIR") == inside
    assert os.environ.get("TRITON_CACHE_DIR") == inside
