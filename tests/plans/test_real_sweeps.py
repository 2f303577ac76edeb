"""Sweeps and saved requests on real vLLM, with the model that sometimes closes twice."""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest

from markertrace.plans.qualification.scaling import SERVER_FLAGS
from markertrace.rehearsal.model import write_model
from markertrace.rehearsal.practice import practice_chain
from markertrace.rehearsal.server import CpuServer
from markertrace.studies.sources import open_source
from tests.plans.rig import everything_in, markertrace, outcome_in, run_readme_commands

pytestmark = [pytest.mark.server, pytest.mark.slow]

CLOSE_ID = 259
PLAN = """
name = "ticket"
question = "Who wrote the second close?"
close = 2

[sweep]
{sweep}

[gates]
selftest = "any"
idle = false

[limits]
requests = 12
concurrency = {concurrency}
request_s = 600
window_s = 3000
trace_s = 60

[[cases]]
name = "ticket"
request = "ticket.json"
answer = "ABCDEFGH"
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(Path(__file__).with_name("ticket") / "request.json", tmp_path / "ticket.json")


def closes_of(request):
    return [[(close["index"], close["verdict"]) for close in choice["closes"]] for choice in request["judged"]]


def close_indices(studied):
    return [index for index, token in enumerate(studied.response().tokens) if token == CLOSE_ID]


def hit_in(bundle):
    outcome = outcome_in(bundle)
    assert outcome["requests"][-1]["name"] == outcome["sweep"]["hunt"]["hit"]
    return outcome["requests"][-1]


def publish_and_replay(bundle):
    for command in ("verify", "replay", "publish"):
        code, printed = markertrace("bundle", command, bundle)
        assert code == 0, printed
    assert markertrace("bundle", "replay", f"{bundle}-public")[0] == 0
    assert list(run_readme_commands(f"{bundle}-public")) == [(0, 0)]


@pytest.fixture(scope="class")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    model = write_model(folder / "tiny", practice_chain())
    with CpuServer(model, folder / "server.log", flags=SERVER_FLAGS) as started:
        yield started


def run_on(server, plan, out):
    return ["run", plan, "--endpoint", server.url, "--logs", str(server.log), "--out", out]


class TestOnOneServer:
    """A class, so that its server stops before a rehearsal starts another."""

    def test_a_saved_stream_with_tools_and_two_choices_is_hunted_published_and_shown_again(self, server):
        Path("plan.toml").write_text(PLAN.format(sweep='seeds = 12\nuntil = "repeated_close"', concurrency=1))
        code, printed = markertrace(*run_on(server, "plan.toml", "hunt"))
        assert code == 0 and "Reproduced: ticket.seed-" in printed, printed
        hit = hit_in("hunt")
        assert [choice["status"] for choice in hit["judged"]] == ["reconciled", "reconciled"]
        studied = list(open_source(Path("hunt")).requests())[-2:]
        indices = [close_indices(each) for each in studied]
        assert sorted(map(len, indices)) == [1, 2]
        # After the open marker and the budget's two tokens, a close is due at index 3.
        assert closes_of(hit) == [[(at, "forced" if at == 3 else "sampled") for at in each] for each in indices]
        assert [each.right_answer for each in studied] == [len(each) == 1 for each in indices]

        publish_and_replay("hunt")
        assert b"shop.example" not in everything_in("hunt-public")
        assert b"customer-4711" not in everything_in("hunt-public")
        for bundle in ("hunt", "hunt-public"):
            code, printed = markertrace(*run_on(server, f"{bundle}/reproduce.toml", f"{bundle}-again"))
            assert code == 0, printed
        assert closes_of(hit_in("hunt-again")) == closes_of(hit)
        # Its labels make the public prompt another one, on which the same seed draws other tokens.
        assert b"Mail anon-address-1." in everything_in("hunt-public-again")

    def test_a_killed_sweep_sends_nothing_more(self, server):
        Path("plan.toml").write_text(PLAN.format(sweep="seeds = 12\nmax_tokens = [5]", concurrency=2))
        arguments = run_on(server, "plan.toml", "out")
        before = requests_answered_by(server)
        with subprocess.Popen([sys.executable, "-m", "markertrace", *arguments]) as run:
            while run.poll() is None and len(list(Path("out").glob("responses/*"))) < 3:
                time.sleep(0.05)
            run.kill()
        assert run.returncode == -signal.SIGKILL

        assert markertrace(*arguments)[0] == 2
        assert markertrace("restore", "out")[0] == 0
        outcome = outcome_in("out")
        assert 3 <= requests_answered_by(server) - before <= outcome["sweep"]["sent"] < 12
        assert (outcome["status"], outcome["answer"]) == ("failed", "unknown")


def requests_answered_by(server):
    """By vLLM's own count."""
    lines = httpx.get(f"{server.url}/metrics", trust_env=False, timeout=60).text.splitlines()
    counts = [line for line in lines if line.startswith("http_requests_total") and "/v1/chat/completions" in line]
    return sum(float(line.rpartition(" ")[2]) for line in counts)


def test_one_command_hunts_down_a_double_close_and_its_plan_shows_it_again():
    code, printed = markertrace("run", "double-close-hunt", "--rehearse", "--out", "hunt")
    assert code == 0, printed
    *_, hit = open_source(Path("hunt")).requests()
    first_close, second_close = close_indices(hit)
    assert f"close 1, at index {first_close}, is sampled: the model wrote it" in printed
    assert f"close 2, at index {second_close}, is sampled: the model wrote it" in printed
    assert "markertrace run hunt/reproduce.toml --rehearse --out again" in printed

    code, printed = markertrace("run", "hunt/reproduce.toml", "--rehearse", "--out", "again")
    assert code == 0 and "Requests: 1 of at most 1" in printed, printed
    first, second = (json.loads(Path(each, hit_in(each)["file"]).read_bytes()) for each in ("hunt", "again"))
    assert first == second
    assert closes_of(hit_in("again")) == closes_of(hit_in("hunt"))
    publish_and_replay("hunt")
