"""Against a copy of the source in a repository of its own, so that the test decides what is dirty."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.plans.rig import PLAN
from tests.plans.standin import ROOT


class Checkout:
    def __init__(self, folder):
        self.folder = folder
        for name in ("markertrace", "analyzers", "plans", "runtime_patches", "selftests"):
            shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
        (folder / "mine.toml").write_text(PLAN.replace("tp = 2", 'patches = ["split-top-p"]'))
        (folder / ".gitignore").write_text("__pycache__\n")
        self.git("init")
        self.commit()

    def git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=self.folder, text=True).strip()

    def commit(self):
        self.git("add", ".")
        self.git("commit", "-m", "A change")

    def append(self, name, text="\n# changed\n"):
        with (self.folder / name).open("a") as file:
            file.write(text)

    def markertrace(self, *arguments):
        done = subprocess.run(
            [sys.executable, "-m", "markertrace", *arguments], cwd=self.folder, capture_output=True, text=True
        )
        return done.returncode, done.stdout + done.stderr

    def run(self, rig):
        return self.markertrace(
            "run", "mine.toml", "--endpoint", rig.candidate.url, "--logs", rig.candidate.log, "--out", rig.out
        )


@pytest.fixture
def checkout(tmp_path_factory):
    return Checkout(tmp_path_factory.mktemp("checkout"))


def test_a_dirty_tree_is_not_frozen(checkout):
    checkout.append("plans/run/probe.py")
    code, printed = checkout.markertrace("freeze", "mine.toml")
    assert code == 1 and "dirty (plans/run/probe.py)" in printed
    assert not (checkout.folder / "mine.lock").exists()


def test_a_lock_that_was_committed_for_review_still_runs(checkout, rig):
    assert checkout.markertrace("freeze", "mine.toml")[0] == 0
    lock = (checkout.folder / "mine.lock").read_bytes()
    assert json.loads(lock)["source"]["revision"] == checkout.git("rev-parse", "HEAD")
    assert list(json.loads(lock)["patches"]) == ["split-top-p"]
    checkout.commit()
    assert checkout.run(rig)[0] == 0
    assert (rig.out / "plan.lock").read_bytes() == lock


def test_each_kind_of_drift_is_refused_by_name(checkout, rig):
    checkout.markertrace("freeze", "mine.toml")
    patch = checkout.folder / "runtime_patches/patches/split-top-p.json"
    changes = {
        "the source revision": lambda: (checkout.append("NOTES"), checkout.commit()),
        "markertrace's source": lambda: checkout.append("plans/run/probe.py"),
        "the plan": lambda: checkout.append("mine.toml"),
        "the analyzer": lambda: checkout.append("analyzers/verdicts/comparison.py"),
        "the patch split-top-p": lambda: patch.write_text(patch.read_text().replace('"summary": "', '"summary": "x')),
    }
    for name, change in changes.items():
        change()
        code, printed = checkout.run(rig)
        assert code == 1 and name in printed, printed
    assert not rig.candidate.probes and not rig.out.exists()


def test_a_copy_without_a_repository_freezes_against_its_hashes(checkout):
    shutil.rmtree(checkout.folder / ".git")
    assert checkout.markertrace("freeze", "marker-probe")[0] == 0
    source = json.loads((checkout.folder / "marker-probe.lock").read_bytes())["source"]
    assert source["revision"] is None and len(source["files_sha256"]) == 64
