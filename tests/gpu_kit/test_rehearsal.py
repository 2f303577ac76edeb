"""The whole kit in Triton's interpreter, in an environment of torch, Triton and numpy alone."""

import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.gpu_kit.running import ENVIRONMENT, run_kit, statuses

UV = Path(sys.executable).with_name("uv")


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """The versions installed here, so that uv links them from its cache."""
    folder = tmp_path_factory.mktemp("bare")
    wanted = [f"{name}=={importlib.metadata.version(name)}" for name in ("torch", "triton", "numpy")]
    subprocess.run([UV, "venv", "--quiet", "--python", sys.executable, folder], check=True)
    subprocess.run([UV, "pip", "install", "--quiet", "--python", folder, *wanted], check=True)
    python = folder / "bin/python"
    for absent in ("vllm", "markertrace", "msgspec"):
        assert subprocess.run([python, "-I", "-c", f"import {absent}"], capture_output=True).returncode == 1
    return [python]


@pytest.mark.slow
def test_every_part_passes_and_nothing_calls_it_cuda(bare_python, kit, tmp_path):
    result, files = run_kit(bare_python, kit, tmp_path, "--rehearse", "--time-factor", "10")
    assert result.returncode == 0, result.stdout
    assert statuses(files) == {
        "machine": "passed",
        "gates": "passed",
        "faulty-release": "passed",
        "soak": "passed",
        "soak-mapped": "passed",
        "live": "passed",
        "steps": "passed",
        "v1-gate": "passed",
        "sanitizer": "skipped",
    }
    assert "not CUDA. This was a rehearsal, and says nothing about a GPU." in result.stdout
    assert json.loads(files["summary.json"])["device"] == "cpu"
    tested = [json.loads(files[name])["devices"][0]["build"]["vllm"] for name in ("gates.json", "faulty-release.json")]
    assert tested == ["0.35.0", "0.32.0"]
    assert json.loads(files["v1-gate.json"])["devices"][0]["runner"] == "v1"


def test_with_no_gpu_it_does_not_rehearse_unasked(bare_python, kit, tmp_path):
    result, files = run_kit(bare_python, kit, tmp_path, "--time-factor", "10", CUDA_VISIBLE_DEVICES="")
    assert (result.returncode, statuses(files)["gates"]) == (2, "not_run")
    assert "There is no GPU that torch can use" in result.stdout


def test_a_missing_library_is_named(kit, tmp_path):
    subprocess.run([UV, "venv", "--quiet", "--python", sys.executable, tmp_path / "empty"], check=True)
    result, files = run_kit([tmp_path / "empty/bin/python"], kit, tmp_path)
    assert (result.returncode, json.loads(files["summary.json"])["status"]) == (2, "not_run")
    assert "lacks torch, triton, numpy" in result.stdout


def test_the_kit_is_small_and_carries_vllms_licence(kit):
    assert sum(path.stat().st_size for path in kit.rglob("*")) < 16 << 20
    licences = list(kit.glob("releases/*/vllm-*.dist-info/licenses/LICENSE"))
    assert len(licences) == len(list(kit.glob("releases/*"))) == 2


def test_a_build_replaces_only_an_earlier_kits_own_files(tmp_path):
    def build():
        command = [sys.executable, "-m", "gpu_kit.build", tmp_path]
        return subprocess.run(command, cwd=ROOT, env=ENVIRONMENT, capture_output=True, text=True)

    (tmp_path / "receipts.tar.gz").write_text("mine")
    assert "is not a kit" in build().stderr
    (tmp_path / "kit.json").touch()
    (tmp_path / "markertrace").mkdir()
    (tmp_path / "markertrace/removed_since.py").touch()
    assert build().returncode == 0
    assert (tmp_path / "receipts.tar.gz").read_text() == "mine"
    assert not (tmp_path / "markertrace/removed_since.py").exists()
