"""A real, weak model: the gates must fail it for what it does."""

import pytest

from markertrace.plans.qualification.failures import NO_REPLY
from markertrace.rehearsal.server import CpuServer
from tests.qualify.rig import plan_like, run

pytestmark = [pytest.mark.server, pytest.mark.slow]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {
    "answer_tokens = 512": "answer_tokens = 24",
    "headroom_tokens = 4096": "headroom_tokens = 0",
    "needle_tokens = 16384": "needle_tokens = 256",
    "shared_prefix_tokens = 4096": "shared_prefix_tokens = 128",
    "concurrent_calls = 20": "concurrent_calls = 2",
    "repeats = 10": "repeats = 1",
    '    { reasoning_effort = "low", reasoning = "required" },\n': "",
    '    { budget = 16, reasoning = "required" },\n': "",
    "prompt_tokens = 8192": "prompt_tokens = 128",
    "output_tokens = 64": "output_tokens = 4",
    "requests = 10,": "requests = 2,",
    "requests = 40, concurrency = 8": "requests = 4, concurrency = 2",
    "attempts = 3": "attempts = 1",
    "[1024, 8192, 24576]": "[128, 384]",
    "request_s = 300": "request_s = 900",
}


def test_smollm2_is_failed_for_its_own_answers(tmp_path):
    flags = ["--reasoning-parser", "", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with CpuServer(MODEL, tmp_path / "server.log", name="smol", flags=flags) as server:
        result = run(plan_like("qualify", tmp_path, SIZES), server.url, tmp_path, "--logs", server.log)
    print(result.printed)
    gates = {gate["name"]: gate["status"] for gate in result.outcome["qualification"]["gates"]}
    assert (result.code, gates) == (1, {"preflight": "failed", "capacity": "passed", "quality": "failed"})
    assert not {"health", "identity"} & {*result.failed} and {"tools", "thinking-default", "diff"} <= {*result.failed}
    assert set().union(*result.failed.values()).isdisjoint({*NO_REPLY, "wrong_length"})
