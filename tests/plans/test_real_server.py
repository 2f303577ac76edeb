"""Real vLLM on the CPU, swapped with the plain-process example's own script."""

import json
import subprocess
import sys

import httpx
import pytest

from markertrace.rehearsal.model import write_model
from markertrace.rehearsal.server import ENVIRONMENT, CpuServer
from tests.plans.rig import everything_in, markertrace, outcome_in, run_readme_commands
from tests.plans.standin import ROOT

pytestmark = pytest.mark.server
BACKGROUND = [sys.executable, str(ROOT / "examples/swap/background.py")]


def side(name, server):
    start = [*BACKGROUND, "start", name, "env", *(f"{k}={v}" for k, v in ENVIRONMENT.items()), *server.command()]
    keys = {"endpoint": server.url, "start": start, "stop": [*BACKGROUND, "stop", name]}
    show = [*BACKGROUND, "show", name]
    return keys | ({"logs": "candidate.log", "alive": show} if name == "candidate" else {"identity": show})


def swap_probe_and_publish(rig, incumbent):
    """`incumbent` is None to keep the rig's stand-in for that side."""
    candidate = side("candidate", CpuServer(write_model(rig.folder / "tiny"), None, drafts=1))
    tables = {"candidate": candidate} | ({"incumbent": incumbent} if incumbent else {})
    kept = "" if incumbent else (rig.folder / "swap.toml").read_text().partition("[candidate]")[0]
    written = (
        f"[{name}]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in keys.items()) for name, keys in tables.items()
    )
    (rig.folder / "swap.toml").write_text(kept + "".join(written))
    rig.edit("plan.toml", "tp = 2", "tp = 1\ndrafts = 1")
    rig.edit("plan.toml", "request_s = 30", "request_s = 200\nwindow_s = 400")
    rig.edit("plan.toml", "max_tokens = 64", "max_tokens = 64\ntemperature = 0")
    try:
        code, printed = rig.swap()
        left_running = subprocess.run([*BACKGROUND, "show", "candidate"], capture_output=True).returncode == 0
    finally:
        subprocess.run(candidate["stop"], check=True)
    assert code == 0 and not left_running, printed
    assert rig.outcome["answer"] == "1 forced, 1 sampled" and rig.outcome["restoration"]["operational"] == "restored"
    assert rig.check("idle") == rig.check("drafts") == rig.check("same afterwards") == "passed"
    assert markertrace("bundle", "publish", "out")[0] == 0
    assert list(run_readme_commands("out-public")) == [(0, 0)]
    assert str(rig.folder).encode() not in everything_in("out-public")


def test_one_command_swaps_probes_restores_and_seals(rig):
    swap_probe_and_publish(rig, None)
    assert rig.incumbent.switch.exists()


@pytest.mark.slow
def test_the_same_with_real_vllm_as_the_incumbent_too(rig):
    server = CpuServer(write_model(rig.folder / "stock"), None, traced=False)
    incumbent = side("incumbent", server)
    subprocess.run(incumbent["start"], check=True)
    try:
        with httpx.Client(transport=httpx.HTTPTransport(retries=10), trust_env=False, timeout=300) as client:
            assert client.get(f"{server.url}/health").is_success
            swap_probe_and_publish(rig, incumbent)
            assert client.get(f"{server.url}/health").is_success
    finally:
        subprocess.run(incumbent["stop"], check=True)
    assert rig.outcome["restoration"]["functional"] == "failed_before_and_after"


@pytest.mark.slow
def test_the_marker_probe_can_be_rehearsed(rig):
    code, printed = rig.attach("--rehearse", plan="marker-probe")
    assert code == 0 and "not CUDA" in printed, printed
    assert "rehearsal" in outcome_in("out")["labels"] and rig.check("selftest") == "waived"
    assert not rig.candidate.keys  # the endpoint that was given was never asked anything
