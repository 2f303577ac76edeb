"""`markertrace.enable` and `markertrace.loss_mask`: on real engines, and misused."""

import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

import markertrace
from markertrace.errors import MarkertraceError
from markertrace.rehearsal.model import write_model
from markertrace.rehearsal.server import CpuServer, free_port
from tests.conftest import ROOT
from tests.releases.environments import python_with

IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def run(scenario, folder, env, launcher=(sys.executable,)):
    """Runs a function of offline_engines.py, and returns all that it printed."""
    model = write_model(folder / "model")
    env = CpuServer(model, folder, env={"PYTHONPATH": str(ROOT), "MARKERTRACE_WAIVE": "sampling"} | env).environment()
    command = [*launcher, "-m", "tests.live.offline_engines", scenario, model]
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result.stdout + result.stderr


@pytest.mark.server
def test_the_in_process_llm_with_a_fault_in_each_hook(tmp_path):
    printed = run("in_process", tmp_path, IN_PROCESS)
    assert "MARKERTRACE/" not in printed and "MARKERTRACE-API/" not in printed
    assert "The engine, while passing on the live notes, failed (RuntimeError at" in printed
    assert "enable() came too late" in printed
    assert not (tmp_path / "too-late").exists()


@pytest.mark.server
def test_async_llm_with_drafts_and_a_trace(tmp_path):
    assert "failed (" not in run("asynchronous", tmp_path, {})


@pytest.mark.server
@pytest.mark.slow
def test_every_rank_of_an_external_launcher_has_verdicts(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    assert run("external_launcher", tmp_path, IN_PROCESS, torchrun).count("this rank has its verdicts") == 2


@pytest.mark.server
@pytest.mark.slow
@pytest.mark.parametrize(("scenario", "env"), [("in_process", IN_PROCESS), ("asynchronous", {})])
def test_the_oldest_release(tmp_path, scenario, env):
    assert "Live verdicts are on." in run(scenario, tmp_path, env, [python_with("0.30.0")])


def test_importing_and_enabling_load_no_library():
    code = "import sys, markertrace; markertrace.enable(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert not {"numpy", "torch", "vllm", "markertrace.analyzers"} & set(loaded)


@pytest.fixture
def environment(monkeypatch):
    """Empty, in a process where vLLM has loaded no plugin."""
    monkeypatch.setitem(sys.modules, "vllm.plugins", SimpleNamespace(plugins_loaded=False))
    with mock.patch.dict(os.environ, clear=True):
        yield os.environ


def test_enabling_again_is_harmless_unless_it_asks_for_more(environment, tmp_path):
    markertrace.enable(tmp_path / "a")
    sys.modules["vllm.plugins"].plugins_loaded = True
    markertrace.enable(tmp_path / "a")
    markertrace.enable()
    with pytest.raises(MarkertraceError, match="too late"):
        markertrace.enable(tmp_path / "b")
    assert (environment["MARKERTRACE"], environment["MARKERTRACE_DIR"]) == ("1", str(tmp_path / "a"))


@pytest.mark.parametrize(("name", "value"), [("MARKERTRACE", "0"), ("VLLM_PLUGINS", "other")])
def test_a_setting_that_keeps_the_plugin_off_is_named(environment, name, value):
    environment[name] = value
    with pytest.raises(MarkertraceError, match=f"{name}={value}"):
        markertrace.enable()


def test_a_log_dir_that_is_a_file_enables_nothing(environment, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(MarkertraceError, match="Cannot keep a trace in"):
        markertrace.enable(tmp_path / "file")
    assert "MARKERTRACE_LIVE" not in environment


@pytest.mark.parametrize(
    ("output", "advice"),
    [
        ([], "and not a list"),
        ({"status": "observed"}, "and not a dict"),
        (SimpleNamespace(outputs=[]), r"\.outputs\[0\]"),
        (SimpleNamespace(token_ids=[1], finish_reason="stop"), r"Call markertrace\.enable\(\)"),
        (SimpleNamespace(token_ids=[1], finish_reason=None, markertrace=None), "has not finished"),
    ],
)
def test_the_wrong_object_gets_an_error_and_no_mask(output, advice):
    with pytest.raises(MarkertraceError, match=advice):
        markertrace.loss_mask(output)
