import os
import subprocess
import sys

import pytest

from markertrace.analyzers.logs import server_starts
from markertrace.errors import Refused
from markertrace.rehearsal.server import CpuServer
from tests.conftest import ROOT
from tests.server.client import Client


@pytest.mark.server
def test_one_ranks_failed_gate_stops_both_with_no_weights_loaded(tiny, tmp_path):
    flags = ["--worker-cls", "tests.server.workers.FaultyOnRankOne"]
    with pytest.raises(Refused, match=r'sampling gate failed at "forced token 13.*waive'):
        CpuServer(tiny, tmp_path / "log", ranks=2, flags=flags, env={"PYTHONPATH": str(ROOT)}).start()
    assert "Loading model" not in (tmp_path / "log").read_text()
    assert [reason.code for reason in server_starts([tmp_path / "log"])[0].reasons] == ["selftest_failed"]


@pytest.mark.server
def test_synthetic_acceptance_is_refused_before_weights_load(tiny, tmp_path):
    config = '{"method":"mtp","num_speculative_tokens":1,"rejection_sample_method":"synthetic",'
    config += '"synthetic_acceptance_rates":[1.0]}'
    with pytest.raises(Refused, match="Synthetic acceptance"):
        CpuServer(tiny, tmp_path / "log", flags=["--speculative-config", config]).start()
    assert "Loading model" not in (tmp_path / "log").read_text()


@pytest.mark.server
@pytest.mark.slow
def test_a_server_keeps_to_the_plain_path_where_the_quicker_ones_are_unsafe(tiny, tmp_path):
    flags = ["--worker-cls", "tests.server.workers.DirectLaunchesDiffer"]
    env = {"PYTHONPATH": str(ROOT), "MARKERTRACE_RING": "mapped", "MARKERTRACE_WAIVE": "sampling"}
    with CpuServer(tiny, tmp_path / "log", flags=flags, env=env) as server:
        client = Client(server)
        entry = client.entry(client.ask(2, max_tokens=5))
    assert (client.paths(), entry["forced_indices"]) == ([("plain", "copied")], [3])
    assert "using plain launches, which are as exact and slower, as direct launches observed" in server.log.read_text()
    assert "MARKERTRACE_RING=mapped is not used: vLLM finds no unified" in server.log.read_text()


@pytest.mark.server
@pytest.mark.slow
def test_a_tracer_that_faults_in_warm_up_stops_the_server(tiny, tmp_path):
    flags = ["--worker-cls", "tests.server.workers.TracerFailsOnRealSteps"]
    env = {"PYTHONPATH": str(ROOT), "MARKERTRACE_WAIVE": "sampling"}
    stops = pytest.raises(Refused, match=r"failed during vLLM's warm-up.*at the commit: ZeroDivisionError")
    with stops, CpuServer(tiny, tmp_path / "log", flags=flags, env=env):
        pass


@pytest.mark.parametrize(
    ("env", "code", "said"),
    [
        ({"VLLM_PLUGINS": "other"}, 1, "Add markertrace"),
        ({"MARKERTRACE_DETAIL": "all"}, 2, "default or steps"),
        ({"MARKERTRACE_WAIVE": "marker"}, 2, "Set it to sampling"),
        ({"MARKERTRACE_DIR": ".", "MARKERTRACE_MAX_BYTES": "lots"}, 2, "500M"),
        ({"MARKERTRACE_LAUNCHES": "fast"}, 2, "direct or plain"),
        ({"MARKERTRACE_LIVE": "true"}, 2, "to metrics for /metrics alone"),
        ({"MARKERTRACE_RING": "1"}, 2, "copied or mapped"),
        ({"MARKERTRACE_TOKENS": "none"}, 2, "all or markers"),
        ({"MARKERTRACE_TOKENS": "markers", "MARKERTRACE_DETAIL": "steps"}, 2, "Unset one of them"),
        ({"MARKERTRACE_MAX_AGE": "24h"}, 2, "MARKERTRACE_DIR. Set that too"),
        ({"MARKERTRACE_DIR": ".", "MARKERTRACE_MAX_AGE": "24"}, 2, "such as 30m or 24h"),
        ({"MARKERTRACE_DIR": ".", "MARKERTRACE_MAX_AGE": "0h"}, 2, "above 0"),
    ],
)
def test_serve_refuses_what_would_not_trace(env, code, said):
    command = [sys.executable, "-m", "markertrace", "serve", "model"]
    result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert (result.returncode, said in result.stderr, "Traceback" in result.stderr) == (code, True, False)


def test_with_tracing_off_the_plugin_imports_and_hooks_nothing():
    code = (
        "import sys, markertrace.runtime_patches.plugin as p; p.register(); print({'vllm', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"MARKERTRACE": "0"}) == b"set()\n"
