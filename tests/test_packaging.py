"""The project as others install it, used from outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from markertrace import source
from tests.conftest import ROOT
from tests.plans.rig import rig
from tests.test_imports import libraries

__all__ = ["rig"]

UV = Path(sys.executable).with_name("uv")
PACKAGES = ("markertrace", "analyzers", "plans", "runtime_patches", "selftests")
GOLDEN = ROOT / "tests" / "golden" / "tp2"


def project_files():
    listed = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT, text=True).splitlines()
    return [name for name in listed if os.path.lexists(ROOT / name)]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, so that nothing left by an earlier build can fill a gap."""
    copy = tmp_path_factory.mktemp("source")
    for name in project_files():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    subprocess.run([UV, "build", "--quiet", "--wheel", "--python", sys.executable, copy], check=True)
    return next((copy / "dist").glob("*.whl"))


def installed(folder, *requirements):
    subprocess.run([UV, "venv", "--quiet", "--python", sys.executable, folder / "venv"], check=True)
    subprocess.run(
        [UV, "pip", "install", "--quiet", "--compile-bytecode", "--python", folder / "venv", *requirements], check=True
    )
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return lambda *words: subprocess.run(
        [folder / "venv/bin/markertrace", *words], cwd=folder, env=environment, capture_output=True, text=True
    )


def test_the_wheel_holds_every_source_file_and_no_generic_name(wheel):
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    own = [name for name in project_files() if name.split("/")[0] in PACKAGES and not (ROOT / name).is_symlink()]
    assert held == {name if name.startswith("markertrace/") else f"markertrace/{name}" for name in own}


def test_the_listing_of_our_source_misses_no_kind_of_file(wheel):
    held = {
        name.removeprefix("markertrace/") for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name
    }
    plans = {name for name in held if name.startswith("plans/") and name.endswith(".toml")}
    assert set(source.all_files()) == held - plans - {"py.typed"}


def test_a_plain_install_analyzes_and_says_what_the_demo_lacks(wheel, tmp_path):
    markertrace = installed(tmp_path, wheel)
    result = markertrace("analyze", "--logs", GOLDEN / "worker.log", "--response", GOLDEN / "responses", "--json")
    assert json.loads(result.stdout)["status"] == "reconciled"
    assert markertrace("--help").returncode == 0
    assert markertrace("budget", ROOT / "examples/demo", "--output", "budget.html").returncode == 0
    demo = markertrace("demo")
    assert (demo.returncode, "vLLM is not installed" in demo.stderr) == (2, True)


DECLARED = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]


def test_each_dependency_is_imported():
    modules = {"kingfisher-bin": "kingfisher", "pyahocorasick": "ahocorasick", "tomli-w": "tomli_w"}
    names = [requirement.partition(">=")[0] for requirement in DECLARED]
    assert {modules.get(name, name) for name in names} <= libraries(source.all_files())


def test_the_lowest_declared_versions_run_a_plan_and_read_its_bundle(wheel, rig):
    lowest = [re.sub(r">=([\d.]+).*", r"==\1", requirement) for requirement in DECLARED]
    assert all("==" in requirement for requirement in lowest)
    markertrace = installed(rig.folder, wheel, *lowest)
    for command in (
        "freeze plan.toml",
        f"run plan.toml --endpoint {rig.candidate.url} --logs candidate.log --out out",
        "bundle publish out --drop-prompts",
        "bundle replay out-public",
        "report out --output report.html",
        "compare out out --output compare.html",
        "budget out --output budget.html",
        "show anon-request-1 --logs out-public/logs",
        "--help",
    ):
        done = markertrace(*command.split())
        assert done.returncode == 0, done.stdout + done.stderr
    for incomplete in ("run", "report", "bundle verify", "image build"):
        done = markertrace(*incomplete.split())
        assert done.returncode == 2 and "Missing" in done.stderr, done.stderr


@pytest.mark.slow
@pytest.mark.server
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_install_with_vllm_runs_the_demo_and_the_analyzer(wheel, tmp_path, origin):
    markertrace = installed(
        tmp_path, f"markertrace[vllm] @ {wheel.as_uri() if origin == 'wheel' else 'git+' + ROOT.as_uri()}"
    )
    demo = markertrace("demo", "--out", "demo")
    assert demo.returncode == 0, demo.stdout + demo.stderr
    assert "2 forced, 1 sampled, 0 unknown" in demo.stdout
    assert markertrace("analyze", "--logs", GOLDEN / "worker.log", "--response", GOLDEN / "responses").returncode == 0
