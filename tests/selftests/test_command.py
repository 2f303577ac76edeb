import json
import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from markertrace.selftests import interpreter
from scripts.wheels import unpacked
from tests.conftest import ROOT
from tests.selftests.builds import BUILD

PLAIN_ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in interpreter.ENVIRONMENT}
HERE = "cpu" if interpreter.is_active() else "cuda"


def selftest(folder, *flags, start=("-m", "markertrace.selftests"), **env):
    command = [
        sys.executable,
        *start,
        *map(str, flags),
        "--output",
        folder / "receipt.json",
        "--junit",
        folder / "junit.xml",
    ]
    result = subprocess.run(command, env=PLAIN_ENVIRONMENT | env, cwd=ROOT, capture_output=True, text=True)
    assert "Traceback" not in result.stderr
    return result, json.loads((folder / "receipt.json").read_text()), ElementTree.parse(folder / "junit.xml").getroot()


def test_the_installed_release_passes_and_the_receipt_names_its_device(tmp_path):
    result, receipt, junit = selftest(tmp_path, "--device", HERE, "--json", start=("-m", "markertrace", "selftest"))
    assert (result.returncode, json.loads(result.stdout)) == (0, receipt)
    assert (receipt["device"], receipt["devices"][0]["device"]["type"], receipt["vllm_from"]) == (
        HERE,
        HERE,
        "installed package",
    )
    assert receipt["devices"][0]["gates"] == {"marker": "passed", "sampling": "passed"}
    assert (int(junit.get("tests")) >= 37, junit.get("failures")) == (True, "0")


def test_the_released_0_32_0_fails_for_its_split_top_p_fault(tmp_path):
    result, receipt, junit = selftest(tmp_path, "--device", HERE, "--vllm-source", unpacked("0.32.0"))
    assert (result.returncode, receipt["devices"][0]["gates"]) == (1, {"marker": "passed", "sampling": "failed"})
    assert "unpacked wheel" in receipt["vllm_from"]
    assert "the forced one was masked" in junit.find(".//failure").get("message")
    assert junit.find(".//failure").text == junit.find(".//failure").get("message")
    assert "skipped" not in junit.attrib and all(case.get("time") for case in junit.iter("testcase"))
    assert "split-top-p" in result.stdout


def test_a_hang_is_ended_and_its_case_named(tmp_path):
    hang = (
        "import sys, threading; from markertrace.selftests import command, gates, rig;"
        "gates.MARKER_LIMITS = (8, 1 << 30);"
        "rig.Rig.step = lambda *args: threading.Event().wait(); sys.exit(command.main())"
    )
    flags = "--device", "cpu", "--vllm-source", unpacked("0.35.0")
    result, receipt, junit = selftest(tmp_path, *flags, start=("-c", hang), **interpreter.ENVIRONMENT)
    assert (result.returncode, receipt["status"], junit.get("failures")) == (1, "failed", "1")
    assert "did not finish in 8 s" in result.stdout


@pytest.mark.parametrize(
    ("flags", "start", "env", "said"),
    [
        ([], ["-m"], {"CUDA_VISIBLE_DEVICES": ""}, "no CUDA device"),
        ([], ["-m"], {"TRITON_INTERPRET": "1"}, "no kernel would run on CUDA"),
        ([], ["-S", "-m"], {}, "Not installed: torch, triton, numpy, vllm"),
        (["--device", "cpu", "--vllm-source", "docs"], ["-m"], {}, "holds no vllm/"),
    ],
    ids=["no cuda", "interpreter", "nothing installed", "not a wheel"],
)
def test_what_cannot_run_exits_2_and_still_writes_junit(tmp_path, flags, start, env, said):
    result, receipt, junit = selftest(tmp_path, *flags, start=(*start, "markertrace.selftests"), **env)
    assert (result.returncode, receipt["status"], junit.get("errors")) == (2, "not_run", "1")
    assert said in result.stderr
    assert said in junit.find(".//error").get("message")


def test_requiring_cupy_without_it_cannot_run(device, monkeypatch):
    from markertrace.errors import MarkertraceError
    from markertrace.selftests import gates

    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(MarkertraceError, match="CuPy is required"):
        gates.run(device, BUILD, gates.GateOptions(require_cupy=True), timed_out=None)


def test_on_0_32_0_a_kept_forced_row_yields_token_0_and_the_finding_names_the_patch(tmp_path):
    command = [sys.executable, "-m", "tests.selftests.lost_force", unpacked("0.32.0"), tmp_path]
    entry = json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | interpreter.ENVIRONMENT))
    (finding,) = (finding for finding in entry["findings"] if finding["code"] == "force_lost")
    assert (entry["output"]["token_ids"], entry["output"]["seen"], entry["forced_indices"]) == ([20, 20, 0], "LLF", [])
    assert (finding["index"], "split-top-p" in finding["next_step"]) == (2, True)
