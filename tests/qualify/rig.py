"""Runs the shipped plans as a user would, with a few lines changed."""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from markertrace.plans.spec.plan import shipped_plans
from tests.plans.rig import markertrace, outcome_in
from tests.qualify.scripted import Scripted

IMAGE, REVISION = "sha256:" + "c" * 64, "9f1e7ab"
SAYS_WHAT_SERVES = ("--image-command", json.dumps(["echo", IMAGE, "--revision", REVISION]))
SMALL = {
    "needle_tokens = 16384": "needle_tokens = 512",
    "shared_prefix_tokens = 4096": "shared_prefix_tokens = 256",
    "prompt_tokens = 8192": "prompt_tokens = 384",
    "[1024, 8192, 24576]": "[256, 512]",
}
NO_THINKING = {'reasoning = "any"': 'reasoning = "forbidden"\nenable_thinking = false'}
_numbers = itertools.count(1)


@dataclass
class Result:
    code: int
    printed: str
    folder: Path

    @property
    def outcome(self):
        return outcome_in(self.folder)

    @property
    def checks(self):
        return {check["name"]: check for gate in self.outcome["qualification"]["gates"] for check in gate["checks"]}

    @property
    def failed(self):
        """Each failed check's codes."""
        return {
            name: {each["failure"]["code"] for each in (check, *check["attempts"]) if each["failure"]}
            for name, check in self.checks.items()
            if check["status"] == "failed"
        }

    def requests(self, name):
        return [json.loads(path.read_text()) for path in sorted(self.folder.glob(f"requests/*-{name}-[0-9]*.json"))]


def plan_like(name, folder, changes=None, more=""):
    text = shipped_plans()[name].read_text()
    for old, new in (changes or {}).items():
        assert old in text or old in SMALL, old
        text = text.replace(old, new)
    path = folder / f"plan-{next(_numbers)}.toml"
    path.write_text(text + more)
    return path


def run(plan, url, folder, *flags):
    out = folder / f"bundle-{next(_numbers)}"
    return Result(*markertrace("run", plan, "--endpoint", url, "--out", out, *flags), out)


@pytest.fixture
def scripted(monkeypatch):
    for name in ("MARKERTRACE_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    with Scripted() as server:
        yield server
