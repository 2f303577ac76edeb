"""A folder with a plan, a swap file and two stand-in servers, and the command line to run in it."""

import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from markertrace import cli
from markertrace.bundles.verify import verify
from tests.plans.standin import ROOT, StandIn

PLAN = """
name = "two-cases"
question = "Forced or sampled?"

[constants]
max_tokens = 64

[candidate]
tp = 2

[gates]
selftest = "any"

[limits]
requests = 2
request_s = 30
trace_s = 10

[[cases]]
name = "first"
prompt = "Think."
answer = "ABCDEFGH"
settings = { thinking_token_budget = 40 }

[[cases]]
name = "second"
prompt = "Think again."
only_if = "previous_closed_itself"
settings = { thinking_token_budget = 5 }
"""
SWAP = """
[incumbent]
endpoint = "{incumbent}"
stop = ["rm", "-f", "incumbent.up"]
start = ["touch", "incumbent.up"]
identity = ["cat", "identity.txt"]
admission = ["test", "-e", "incumbent.up"]
resources = ["echo", "gpu-box-17 has 3 MiB free"]
config_files = ["router.conf"]

[candidate]
endpoint = "{candidate}/v1"
start = [["cp", "started.log", "candidate.log"], ["touch", "candidate.up"]]
stop = ["rm", "-f", "candidate.up"]
logs = "candidate.log"
"""


def markertrace(*arguments):
    """In this process, which is quicker. Returns the exit code and all that was printed."""
    printed = io.TextIOWrapper(io.BytesIO(), write_through=True)
    argv = mock.patch.object(sys, "argv", ["markertrace", *map(str, arguments)])
    with (
        argv,
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(printed),
        pytest.raises(SystemExit) as end,
    ):
        cli.main()
    return end.value.code, printed.buffer.getvalue().decode()


def outcome_in(folder):
    verify(Path(folder))
    return json.loads(Path(folder, "run.json").read_bytes())


def restoration(rig, name="restoration.json"):
    document = json.loads((rig.out / name).read_bytes())
    return document["operational"], document["functional"]


def everything_in(folder):
    return b"\n".join(path.name.encode() + path.read_bytes() for path in Path(folder).rglob("*") if path.is_file())


def run_readme_commands(folder):
    """Each analyzer command of a README, on a Python with no packages. Yields expected and actual exit codes."""
    python = f"{sys.executable} -S -E"
    for block in Path(folder, "README.md").read_text().split("```sh\n")[1:]:
        command, _, after = block.partition("```")
        environment = {"BUNDLE": str(Path(folder).absolute()), "PATH": os.defpath}
        done = subprocess.run(
            command.replace("python3", python), shell=True, cwd=ROOT, env=environment, capture_output=True
        )
        assert b"Traceback" not in done.stderr and b" under " in done.stdout, done.stderr
        yield int(after.partition("Expected exit code: ")[2][0]), done.returncode


class Rig:
    def __init__(self, folder):
        self.folder, self.out = folder, folder / "out"
        self.candidate, self.incumbent = StandIn(folder, "candidate"), StandIn(folder, "incumbent")
        (folder / "plan.toml").write_text(PLAN)
        (folder / "swap.toml").write_text(SWAP.format(incumbent=self.incumbent.url, candidate=self.candidate.url))
        for name in ("identity.txt", "router.conf"):
            (folder / name).write_text("one")

    def edit(self, name, old, new):
        text = (self.folder / name).read_text()
        assert old in text
        (self.folder / name).write_text(text.replace(old, new))

    def attach(self, *more, plan="plan.toml"):
        return markertrace(
            "run", plan, "--endpoint", self.candidate.url, "--logs", "candidate.log", "--out", "out", *more
        )

    def swap(self, sabotage=None, earlier_log=None):
        self.candidate.switch.unlink()
        self.candidate.log.rename(self.folder / "started.log")
        if earlier_log:
            self.candidate.log.write_bytes(earlier_log)
        arguments = ["run", "plan.toml", "--swap", "swap.toml", "--out", "out"]
        if sabotage is None:
            return markertrace(*arguments)
        script = Path(__file__).with_name("sabotage.py")
        done = subprocess.run(
            [sys.executable, script, *sabotage, *arguments], capture_output=True, text=True, timeout=120
        )
        assert "Traceback" not in done.stderr
        return done.returncode, done.stdout + done.stderr

    @property
    def outcome(self):
        return outcome_in(self.out)

    @property
    def stops(self):
        return [each["code"] for each in self.outcome["stopped"]]

    def check(self, name):
        return next(check["status"] for check in self.outcome["checks"] if check["name"] == name)

    @property
    def as_before(self):
        return self.incumbent.switch.exists() and not self.candidate.switch.exists()


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("markertrace.plans.capture.follower.AFTER_FAILURE_S", 0.3)
    monkeypatch.setattr("markertrace.plans.servers.inspection.SETTLE_S", 0.1)
    monkeypatch.setattr("markertrace.plans.servers.swapping.SILENCE_S", 0.3)
    for name in ("MARKERTRACE_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    made = Rig(tmp_path)
    yield made
    made.candidate.close()
    made.incumbent.close()
