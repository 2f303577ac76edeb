"""vLLM's offline LLM, judged from the log alone."""

import json
import re
import subprocess
import sys

import pytest

from markertrace.analyzers.analysis import analyze
from markertrace.analyzers.logs import trace_lines
from markertrace.format import records
from markertrace.rehearsal.model import write_model
from markertrace.rehearsal.server import CpuServer
from tests.conftest import ROOT
from tests.patches.trees import markertrace, whole_copy
from tests.releases.environments import site_packages
from tests.server.client import END

pytestmark = pytest.mark.server
B = 33  # the model says <think>a</think>ABCD here
IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def generate(model, trace, env, **options):
    """The last output's length and finish reason, and the stop ids that each rank logged for it."""
    env = {"MARKERTRACE": "1", "MARKERTRACE_DIR": str(trace), "MARKERTRACE_WAIVE": "sampling"} | env
    command = [sys.executable, "-m", "tests.server.offline", model, json.dumps(options)]
    done = subprocess.run(command, env=CpuServer(model, trace, env=env).environment(), cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    name, tokens, finish_reason = json.loads(re.search(rb"RESULT (.*)", done.stdout)[1])

    logged = [record for record in map(records.parse, trace_lines(trace)) if record.request == name]
    stop_ids = [json.loads(record.body)["stop"] for record in logged if record.kind == "request"]
    entries = {entry["id"]: entry for entry in analyze(logs=[trace]).entries()}
    found = {name: (entry["status"], entry["forced_indices"]) for name, entry in entries.items()}
    assert found == {"aborted": ("reconciled", [1]), name: ("reconciled", [2])}, entries
    assert entries[name]["tokens"] == len(tokens)
    return len(tokens), finish_reason, stop_ids


def test_an_in_process_engine_honours_the_eos_override_and_logs_its_last_request(tiny, tmp_path):
    site = whole_copy(site_packages(sys.executable), tmp_path / "site")
    markertrace("patch", "apply", "eos-override", "--site-packages", site)
    env = IN_PROCESS | {"PYTHONPATH": str(site)}
    ended = generate(tiny, tmp_path / "trace", env, override_generation_config={"stop_token_ids": [B]})
    assert ended == (5, "stop", [[B, END]])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "ranks", "ended"),
    [
        (IN_PROCESS, 1, (7, "length", [[END]])),
        (IN_PROCESS | {"MARKERTRACE_TOKENS": "markers"}, 2, (7, "length", [[END]] * 2)),
        ({}, 1, (5, "stop", [[B, END]])),
    ],
    ids=["in-process", "in-process with two workers", "in a process of its own"],
)
def test_the_traced_stop_ids_are_those_that_stock_vllm_stops_on(tmp_path, env, ranks, ended):
    model = write_model(tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [END, B]}))
    assert generate(model, tmp_path / "trace", env, tensor_parallel_size=ranks) == ended
