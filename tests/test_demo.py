import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from markertrace.cli.demo import unused_folder
from tests.plans.rig import markertrace, outcome_in, run_readme_commands
from tests.plans.standin import DEMO


def assert_shows_the_three_closes(folder):
    closes = [request["judged"][0]["closes"][0] for request in outcome_in(folder)["requests"]]
    assert [(close["verdict"], close["was_argmax"]) for close in closes] == [
        ("forced", False),
        ("sampled", None),
        ("forced", True),
    ]
    assert {"rehearsal", "no-promotion"} <= {*outcome_in(folder)["labels"]}
    assert outcome_in(folder)["candidate"]["topology"].items() >= {"tp": 2, "dcp": 2, "drafts": 3}.items()


def start_demo(folder):
    return subprocess.Popen(
        [sys.executable, "-m", "markertrace", "demo"],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def processes_left(bundle):
    events = map(json.loads, (bundle / "journal.jsonl").read_text().splitlines())
    (group,) = (event["pid"] for event in events if event["event"] == "started")
    states = subprocess.check_output(["ps", "-eo", "pgid=,stat="], text=True).split()
    return [
        state for pgid, state in zip(states[::2], states[1::2], strict=True) if int(pgid) == group and state[0] != "Z"
    ]


def test_the_recorded_run_replays():
    assert_shows_the_three_closes(DEMO)
    assert markertrace("bundle", "replay", DEMO)[0] == 0
    assert list(run_readme_commands(DEMO)) == [(0, 0)]


def test_a_second_demo_gets_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("markertrace-demo", "markertrace-demo-2"):
        assert unused_folder() == Path(name)
        os.mkdir(name)
    assert markertrace("demo", "--out", "markertrace-demo")[0] == 2


@pytest.mark.server
def test_the_demo_shows_three_closes_and_stops_its_server(tmp_path):
    with start_demo(tmp_path) as demo:
        printed = demo.communicate()[0]
    assert demo.returncode == 0 and "not a CUDA run" in printed, printed
    assert_shows_the_three_closes(tmp_path / "markertrace-demo")
    assert not processes_left(tmp_path / "markertrace-demo")


@pytest.mark.server
@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)])
def test_nothing_is_left_of_a_demo_that_is_cut_short(tmp_path, number):
    bundle = tmp_path / "markertrace-demo"
    with start_demo(tmp_path) as demo:
        next(line for line in demo.stdout if "still starting" in line)
        assert processes_left(bundle)
        demo.send_signal(number)
        assert "Traceback" not in demo.stdout.read()
    assert markertrace("restore", bundle)[0] == 0
    assert not processes_left(bundle)
    assert outcome_in(bundle)["stopped"][0]["code"] == ("interrupted" if number == signal.SIGINT else "killed")
